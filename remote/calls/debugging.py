"""What a stopped actor's debugger and a caller's terminal say to each other, as questions on the call connection.

The actor repeats its `Prompt` until a line has been typed, and each is answered at once. So neither side waits for a
person while it holds a thread of the other's, and a terminal whose actor has fallen silent simply serves the next one.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

POST_MORTEM_VARIABLE = "XPARL_POST_MORTEM"


class Prompt(NamedTuple):
    session: str
    """Tells apart the threads that are stopped, in all actors."""
    title: str
    """Names the actor and the place where it is stopped."""
    output: str
    """What the debugger has written and no terminal has shown yet."""
    prompt: str
    """The debugger's last unfinished line, which a terminal shows again if it has served another session since."""


class Reply(NamedTuple):
    """With `typed` or `shown`, the terminal has shown the output. `line` is empty at the end of the input.

    `busy` means that another session has its turn, and `no_terminal` that the caller cannot serve any. `unreachable`
    adds that nobody else can attach either, and `leaving` says that the actor is about to end with its program.
    """

    state: Literal["typed", "shown", "busy", "no_terminal", "unreachable", "leaving"]
    line: str = ""
