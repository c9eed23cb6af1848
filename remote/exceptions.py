"""The errors that xparl raises."""

from __future__ import annotations

from typing import Any

__all__ = [
    "ActorDiedError",
    "ClusterError",
    "FutureFunctionError",
    "FutureGetRepeatedlyError",
    "FutureObjectEmpty",
    "RemoteAttributeError",
    "RemoteDeserializeError",
    "RemoteError",
    "RemoteSerializeError",
    "ResourceError",
    "ValueLostError",
]


class RemoteError(Exception):
    """Code in an actor raised. The text has the remote traceback; `cause` is the original, if it could be rebuilt."""

    cause: BaseException | None = None
    _text: str | None = None

    @classmethod
    def caused_by(cls, text: str, cause: BaseException | None) -> RemoteError:
        return _remote_error(cls, text, cause)

    def __str__(self) -> str:
        return Exception.__str__(self) if self._text is None else self._text

    def __reduce__(self) -> tuple[Any, ...]:
        kind = next(base for base in type(self).__mro__ if "_blended" not in vars(base))
        return _remote_error, (kind, str(self), self.cause)


class RemoteAttributeError(RemoteError, AttributeError):
    """The actor has no such attribute."""


class RemoteSerializeError(RemoteError):
    """An argument or a result could not be pickled. Only that call fails."""


class RemoteDeserializeError(RemoteError):
    """An argument or a result could not be loaded on the other side. Only that call fails."""


class ActorDiedError(RemoteError):
    """The actor's process ended before it answered."""


class ValueLostError(RemoteError):
    """A shared value was lost with the worker that held it, and cannot be computed again."""


class ResourceError(Exception):
    """The cluster has no room for the actor."""


class ClusterError(Exception):
    """The cluster cannot be reached or refused the request, or a connection broke in the middle of a call."""


class FutureObjectEmpty(TimeoutError):
    """The result did not come in time. The call goes on."""


class FutureGetRepeatedlyError(Exception):
    """Never raised, since `get` can be repeated. It is here for programs that come from PARL."""


FutureFunctionError = RemoteError

# A remote error that passed for one of these would silently end a loop, or seem to come from the called actor itself.
_NEVER_BLENDED = (StopIteration, StopAsyncIteration, RemoteError, ResourceError, ClusterError, FutureObjectEmpty)


def _remote_error(kind: type[RemoteError], text: str, cause: BaseException | None) -> RemoteError:
    """Make an error of `kind`. A plain `RemoteError` is also an instance of its cause's type, where that is safe.

    Users' pickles of errors name this function, so it must keep its name and its module.
    """
    origin = cause
    while origin is not None and "_blended" in vars(type(origin)):
        origin = vars(origin)["cause"]
    error = None
    if kind is RemoteError and isinstance(origin, Exception) and not isinstance(origin, _NEVER_BLENDED):
        error = _blend(origin)
    if error is None:
        error = kind(text)
    vars(error).update(_text=text, cause=cause)
    if isinstance(error, SyntaxError):  # a traceback shows this field in place of `str(error)`
        error.msg = text
    return error


def _blend(origin: Exception) -> RemoteError | None:
    base = type(origin)
    try:
        namespace = {"_blended": True, "__module__": __name__}
        blended = type(f"RemoteError({base.__name__})", (RemoteError, base), namespace)
        error: RemoteError = _copy_as(blended, origin)
    except Exception:  # the type is final, or its metaclass or layout allows no second base
        return None
    return error


def _copy_as(kind: Any, origin: BaseException) -> Any:
    """Copy an exception without running its constructor, whose arguments need not match `args`."""
    builtin: Any = next(base for base in type(origin).__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(kind, *origin.args)
    error.args = origin.args
    vars(error).update(vars(origin))
    for name, value in slot_values(origin).items():
        try:
            setattr(error, name, value)
        except AttributeError:  # read-only, and set by __new__
            pass
    return error


def slot_values(error: BaseException) -> dict[str, Any]:
    """The attributes that live outside `__dict__`, such as `errno` and `filename`."""
    names = (
        name
        for base in type(error).__mro__
        for name, member in vars(base).items()
        if type(member).__name__ == "member_descriptor" and not name.startswith("__")
    )
    # AttributeError.obj is the whole object that lacked the attribute.
    return {name: value for name in names if name != "obj" and (value := getattr(error, name, None)) is not None}
