"""Which jobs a person means by an id, the start of one, or a name."""

from __future__ import annotations

from remote.master.state.accounts import Requester
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle
from remote.protocol.error_codes import Refusal


def find_all(jobs: JobLifecycle, text: str, caller: Requester, classes: bool = False) -> list[Job]:
    """A name means the caller's latest actor of that name, or else all their commands that still bear it.

    With `classes` it may, failing those, mean all their actors of that class.
    """
    if job := jobs.get(text) or jobs.named(caller.user, text):
        return [job]
    known = [*jobs.ended.values(), *jobs.live()]
    own = [job for job in known if job.user == caller.user]
    if commands := [job for job in own if job.spec.command and job.spec.label == text and job.bears_its_name]:
        return sorted(commands, key=lambda job: job.order)
    if actors := [job for job in own if job.spec.name == text]:
        return actors[-1:]
    if classes and (actors := [job for job in own if not job.spec.command and job.spec.label == text]):
        return actors
    matches = [job for job in known if len(text) >= 3 and job.spec.id.startswith(text)]
    if len(matches) == 1:
        return matches
    if matches:
        raise Refusal("invalid", f"{len(matches)} job ids start with {text!r}")
    raise Refusal("not_found", f"there is no job {text!r}")


def find_one(jobs: JobLifecycle, text: str, caller: Requester) -> Job:
    found = find_all(jobs, text, caller)
    if len(found) > 1:
        raise Refusal(
            "invalid", f"{len(found)} jobs are named {text!r}; give one's id, as `xparl queue --all` lists them"
        )
    return found[0]
