"""Commands that wait for other jobs to succeed. They enter the queue only after that."""

from collections.abc import Iterable


class Prerequisites:
    def __init__(self) -> None:
        self.awaited: dict[str, dict[str, None]] = {}
        """For each job that is held, the live jobs that it waits for."""
        self._dependants: dict[str, dict[str, None]] = {}

    def hold(self, job: str, awaited: Iterable[str]) -> bool:
        """Make `job` wait for the `awaited` jobs, and return whether there are any."""
        for other in awaited:
            self.awaited.setdefault(job, {})[other] = None
            self._dependants.setdefault(other, {})[job] = None
        return job in self.awaited

    def ended(self, job: str, succeeded: bool) -> list[str]:
        """Return, and stop holding, the jobs that may now start or, if `job` did not succeed, that never will."""
        self._release(job)
        decided = []
        for dependant in self._dependants.pop(job, ()):
            del self.awaited[dependant][job]
            if not (succeeded and self.awaited[dependant]):
                self._release(dependant)
                decided.append(dependant)
        return decided

    def _release(self, job: str) -> None:
        for other in self.awaited.pop(job, ()):
            del self._dependants[other][job]
            if not self._dependants[other]:
                del self._dependants[other]
