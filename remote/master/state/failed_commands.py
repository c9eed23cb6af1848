"""The failed and cancelled commands that still count under their names, until a new submission replaces them."""

from collections.abc import Hashable

from remote.master.state.job import Job

_REPORTED = "reported"


class FailedCommands:
    def __init__(self) -> None:
        self._groups: dict[Hashable, dict[str, Job]] = {}

    def add(self, job: Job) -> None:
        """Enter an ended job if it is such a command. Call this again once the job has been reported."""
        if job.spec.command and job.state != "succeeded" and job.bears_its_name:
            same_command, reported = _keys(job)
            for key in (same_command, reported) if job.reported else (same_command,):
                self._groups.setdefault(key, {})[job.spec.id] = job

    def remove(self, job: Job) -> None:
        for key in _keys(job) if job.spec.command else ():
            group = self._groups.get(key, {})
            if group.pop(job.spec.id, None) and not group:
                del self._groups[key]

    def replaced_by(self, new: Job) -> list[Job]:
        """Take out and return the same command's failed runs, and all under its name that `wait` has reported."""
        found = {job: old for key in _keys(new) for job, old in self._groups.get(key, {}).items()}
        for old in found.values():
            self.remove(old)
        return list(found.values())


def _keys(job: Job) -> tuple[Hashable, Hashable]:
    """Return the keys of the job's two groups. Keys ignore files, resources and limits, which a fix may change."""
    spec, command = job.spec, job.spec.command
    assert command
    name = job.user, spec.label
    same = command.argv, command.item, spec.cwd, spec.env, command.variables, command.image, command.data_image
    return (name, same), (name, _REPORTED)
