"""The reruns, by `xparl rerun` or from the monitor, that may be those of a drop folder's jobs."""

from __future__ import annotations

import os
from pathlib import Path

from remote.access.master_client import MasterClient
from remote.protocol import messages as m


class RerunSeries:
    """A job, its reruns and theirs make a series, which goes by the id of its first job."""

    def __init__(self, master: MasterClient, root: Path) -> None:
        self._master, self._root = master, root
        self._heard_up_to = 0
        self._first_runs: dict[str, str] = {}
        self.unseen: dict[Path, dict[str, str]] = {}
        """By the input that they would be for: each series' latest job. The watcher removes what it has dealt with."""

    def refresh(self) -> None:
        while True:
            answer = self._master.ask(m.ListReruns(self._heard_up_to), m.Reruns)
            self._heard_up_to = answer.up_to
            if not answer.copies:
                return
            for copy in answer.copies:
                self._first_runs[copy.job] = copy.first_run
                self.unseen.setdefault(self._root / copy.user / os.fsdecode(copy.item), {})[copy.first_run] = copy.job

    def successor(self, path: Path, job: str) -> str | None:
        """The latest of the job's series, unless that is the job itself."""
        latest = self.unseen.get(path, {}).get(self._first_runs.get(job, job))
        return None if latest == job else latest
