"""The failed and cancelled commands that their names still stand for, and which of them a new submission replaces."""

from __future__ import annotations

from collections.abc import Hashable

from remote.master.state.job import Job

_REPORTED = "reported"


class FailedCommands:
    def __init__(self) -> None:
        self._groups: dict[Hashable, dict[str, Job]] = {}

    def add(self, job: Job) -> None:
        """For any ended job, and again once it is reported."""
        if job.spec.command and job.state != "succeeded" and job.bears_its_name:
            for key in _keys(job)[: 1 + job.reported]:
                self._groups.setdefault(key, {})[job.spec.id] = job

    def remove(self, job: Job) -> None:
        for key in _keys(job) if job.spec.command else ():
            if (group := self._groups.get(key)) and group.pop(job.spec.id, None) and not group:
                del self._groups[key]

    def replaced_by(self, new: Job) -> list[Job]:
        """Takes out the failures of the same command, and all under that name that `wait` has reported."""
        found = {job: old for key in _keys(new) for job, old in self._groups.get(key, {}).items()}
        for old in found.values():
            self.remove(old)
        return list(found.values())


def _keys(job: Job) -> tuple[Hashable, Hashable]:
    """Files, resources and limits are left out, since changing them is how a failure is mended."""
    spec, command = job.spec, job.spec.command
    assert command
    name = job.user, spec.label
    same = command.argv, command.item, spec.cwd, spec.env, command.variables, command.image, command.data_image
    return (name, same), (name, _REPORTED)
