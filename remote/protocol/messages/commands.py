"""Between a submitter and the master, about batch commands."""

from typing import Annotated

import msgspec

from remote.protocol import limits
from remote.protocol.messages.common import Message
from remote.protocol.records import Id, JobSpec, Label, Variables
from remote.protocol.status import JobView
from remote.resources import Amount

_PIECE = msgspec.Meta(max_length=limits.JOBS_PER_MESSAGE)


class Task(msgspec.Struct, array_like=True):
    id: Id
    argv: tuple[bytes, ...]
    item: bytes = b""


class SubmitCommands(Message):
    """One job for each task, alike in all else. Answered by `Queued` once they are stored, or by `NeedBlobs`."""

    spec: JobSpec
    tasks: Annotated[list[Task], _PIECE]
    user: Annotated[str, msgspec.Meta(max_length=255)] = ""
    """The user whom the jobs belong to and are charged to. Only the owner may name another user."""
    secrets: Variables = ()
    """The submitter's variables that look like secrets, which are left out of `Command.environment`."""


class Rerun(Message):
    """Pairs of an ended command's id, and the id for its copy. Answered by `Queued`."""

    jobs: Annotated[list[tuple[Id, Id]], _PIECE]
    secrets: Variables = ()
    """The caller's values for `SecretNames`. Only the caller's own jobs get them."""


class ListReruns(Message):
    """Answered by `Reruns`. `after` is the last answer's `up_to`."""

    after: Amount = 0


class Copy(msgspec.Struct, array_like=True):
    job: str
    first_run: str
    user: str
    item: bytes


class Reruns(Message):
    """The next of the reruns that have shipped files and an item, and that the caller may touch."""

    copies: list[Copy]
    up_to: int


class GetSecretNames(Message):
    """Answered by `SecretNames`, for those of the jobs that are the caller's own."""

    ids: Annotated[list[Id], _PIECE]


class SecretNames(Message):
    names: list[bytes]


class NoteReported(Message):
    """The caller has been shown that these jobs failed. The master skips other users' jobs."""

    ids: Annotated[list[Id], _PIECE]


class Queued(Message):
    unfit: str = ""
    """If no present worker could ever run the jobs, the reason, completing "It ..."."""
    missing: list[str] = []
    """The secret variables that the originals had, and that their reruns go without."""


class FindJobs(Message):
    """Answered by `JobIds`. Each text is an id, the start of one, or a name; one that means no job is refused."""

    texts: Annotated[list[Label], _PIECE]
    classes: bool = False
    """A text may also be the name of a class, for all the caller's actors of it."""


class ListJobs(Message):
    """Answered by `JobIds`, in the order of submission."""

    ended: bool = False


class JobIds(Message):
    ids: list[str]


class GetJobs(Message):
    """Answered by `JobViews`, which leaves out those that the master does not know."""

    ids: Annotated[list[Id], _PIECE]


class JobViews(Message):
    jobs: list[JobView]


class FollowJobs(Message):
    """Ask for a `JobUpdate`, with only the state, whenever one of these jobs changes while this connection lasts.

    One is also sent at once, unless the job still waits for its first attempt. An unknown job is reported as failed.
    """

    ids: Annotated[list[Id], _PIECE]


class CancelJobs(Message):
    """Cancel all these jobs, or none if one of them is another user's."""

    ids: Annotated[list[Id], _PIECE]
