"""What the client's state machines ask the I/O thread to do."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Route

OnAnswer = Callable[[m.Message | ClusterError], object]


class ErrorSpec(Struct):
    """The exception that calls get. `text` completes the sentence "The actor ..."."""

    kind: type[Exception]
    text: str


class DialMaster(Struct):
    """Close the connection to the master, if any. After the delay make a new one, and report `connecting`."""

    delay_s: float


class TellMaster(Struct):
    """`on_answer` is an event of a state machine. It gets the answer, or the error that ended the connection."""

    message: m.Message
    on_answer: OnAnswer | None = None


class HangUpOnMaster(Struct):
    """Close the connection to the master for good."""


class LearnCluster(Struct):
    """The master has introduced itself, which decides how workers can be reached."""

    welcome: m.Welcome


ClientAction = DialMaster | TellMaster | HangUpOnMaster | LearnCluster


class Do(enum.Enum):
    """The actions on one actor that need no arguments."""

    SUBMIT = "send the actor's request to the master"
    NOTE_ACCEPTED = "wake those who wait for the master to accept the request"
    NOTE_LOCATED = "wake those who wait to know where the actor runs"
    NOTE_UNLOCATED = "have them wait again"
    NOTE_FREED = "wake those who wait for the actor's resources to be free"
    GREET = "connect to the actor even with no call to make, since it may have questions for its creator"
    READ_REPLIES = "read the connection from now on, even if no caller waits on it"
    HANG_UP = "take the replies that have come, and close the connection or stop making it"
    ABANDON_CONSTRUCTOR = "do not print the constructor's error if nobody reads it"


class UploadBlob(Struct):
    digest: str


class NoteExisting(Struct):
    """Tell the creator to use this actor, which has the name, in place of the one that it asked for."""

    actor: m.Actor


class WatchAttempt(Struct):
    """Ask the worker for the attempt's end and its output, unless that has been done."""

    route: Route


class ConnectToActor(Struct):
    """Report `connected` or `unreachable` in due course."""

    route: Route


class SendStop(Struct):
    """Queue the record that ends the actor, after the calls so far."""

    grace_s: float | None


class KillOnWorker(Struct):
    why: str


class CollectFiles(Struct):
    """An attempt has ended. With `lost`, its worker has gone too, and no more of its output will come."""

    lost: bool


class FailCalls(Struct):
    """There is no connection. "attempt" means the sent calls but for the constructor, and "all" includes later ones."""

    which: Literal["unsent", "sent", "attempt", "all"]
    error: ErrorSpec


class Notify(Struct):
    """Show the user a line."""

    text: str


ActorAction = (
    Do
    | UploadBlob
    | NoteExisting
    | WatchAttempt
    | ConnectToActor
    | SendStop
    | KillOnWorker
    | CollectFiles
    | FailCalls
    | Notify
)
