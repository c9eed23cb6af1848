"""Learning from the master which of a drop folder's jobs were rerun, by `xparl rerun` or from the monitor."""

from __future__ import annotations

import os
from pathlib import Path

from remote.access.master_client import MasterClient
from remote.protocol import messages as m


class RerunSeries:
    """A job and all the reruns that descend from it make a series, which is named by the first job's id."""

    def __init__(self, master: MasterClient, root: Path) -> None:
        self._master, self._root = master, root
        self._heard_up_to = 0
        self._first_runs: dict[str, str] = {}
        self.unseen: dict[Path, dict[str, str]] = {}
        """The latest job of each series, by input. The watcher removes the inputs that it has dealt with."""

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
        """Return the latest job of this job's series, unless that is the job itself."""
        latest = self.unseen.get(path, {}).get(self._first_runs.get(job, job))
        return None if latest == job else latest
