"""The special methods through which a handle forwards operators and `with` to its actor.

They wait even with `wait=False`, since Python needs their results at once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from remote.calls import stream as s
from remote.calls.pickling import errors
from remote.calls.pickling.values import Payload
from remote.client.futures import SELF, FutureObject, abandon, error_of
from remote.client.io.call_queue import CallQueue
from remote.client.io.iterators import RemoteIterator
from remote.client.payloads import NOTHING, pickle_arguments
from remote.exceptions import RemoteError, RemoteSerializeError

_BINARY = (
    "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "xor", "or",
)  # fmt: skip
_OTHERS = (
    "divmod", "rdivmod", "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "enter", "exit", "aenter", "aexit",
)  # fmt: skip
_CONVERSIONS = ("int", "float", "complex", "index", "round", "trunc", "floor", "ceil", "reversed")
NAMES = frozenset(
    [f"__{prefix}{name}__" for name in _BINARY for prefix in ("", "r", "i")]
    + [f"__{name}__" for name in (*_OTHERS, *_CONVERSIONS)]
)


def forwarder(name: str, queue_of: Callable[[Any], CallQueue]) -> Callable[..., Any]:
    """Make a handle's method for one of `NAMES`. `queue_of` gives a handle's call queue."""

    def operate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _returned(self, queue_of(self).call(s.OPERATE, name, _operands(self, name, args, kwargs)))

    def enter(self: Any) -> Any:
        try:
            with _entering(self, queue_of(self), name, "__exit__") as entered:
                return _returned(self, entered.get())
        except RemoteSerializeError as error:  # the actor has entered, and only its result could not be sent
            if hasattr(type(self), "__exit__"):
                self.__exit__(type(error), error, None)
            raise

    async def enter_async(self: Any) -> Any:
        try:
            with _entering(self, queue_of(self), name, "__aexit__") as entered:
                return _returned(self, await entered)
        except RemoteSerializeError as error:
            if hasattr(type(self), "__aexit__"):
                await self.__aexit__(type(error), error, None)
            raise

    def leave(self: Any, kind: object, error: BaseException | None, traceback: object) -> Any:
        return queue_of(self).call(s.OPERATE, name, _exception(name, error))

    async def leave_async(self: Any, kind: object, error: BaseException | None, traceback: object) -> Any:
        return await queue_of(self).submit(s.OPERATE, name, _exception(name, error))

    contexts: dict[str, Callable[..., Any]] = {
        "__enter__": enter,
        "__aenter__": enter_async,
        "__exit__": leave,
        "__aexit__": leave_async,
    }
    return contexts.get(name, operate)


@contextlib.contextmanager
def _entering(handle: Any, queue: CallQueue, name: str, exit_name: str) -> Iterator[FutureObject[Any]]:
    """Call `__enter__` or `__aenter__`. It runs on if the caller is interrupted, so the actor must then leave again."""
    entered = queue.submit(s.OPERATE, name, NOTHING)
    try:
        yield entered
    except RemoteError:
        raise
    except BaseException as error:
        reason = _exception(exit_name, error)

        def leave(_: object) -> None:
            if hasattr(type(handle), exit_name) and not (error_of(entered) or entered.cancelled()):
                abandon(queue.submit(s.OPERATE, exit_name, reason))

        abandon(entered)
        entered.add_done_callback(leave)
        raise


def _operands(handle: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    """In `a + a` the operand must be the actor's own object, since an actor cannot call itself through a handle."""
    own = [position for position, operand in enumerate(args) if handle.__eq__(operand)]
    others = [None if position in own else operand for position, operand in enumerate(args)]
    return pickle_arguments(name, (own, *others), kwargs)


def _returned(handle: Any, result: Any) -> Any:
    if type(result) is RemoteIterator:
        result.handle = handle
    return handle if result is SELF else result


def _exception(name: str, error: BaseException | None) -> Payload:
    """Pickle the exception that ends a `with` block, or as much of it as can be, since `__exit__` must run anyway."""
    if error is None:
        return NOTHING
    if isinstance(error, RemoteError) and error.cause is not None and isinstance(error, type(error.cause)):
        error = error.cause  # without xparl, the block would have ended with the original
    try:
        return pickle_arguments(name, (error,), {})
    except RemoteSerializeError:
        text = errors.summary(error).partition(": ")[2]
    for kind in type(error).__mro__:
        try:
            if issubclass(kind, BaseException):
                return pickle_arguments(name, (kind.__new__(kind, text),), {})
        except Exception:  # the class cannot be made or pickled in this way, but one of its bases can
            pass
    raise AssertionError("a BaseException with a text can be pickled")
