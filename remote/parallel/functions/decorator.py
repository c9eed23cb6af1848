"""`remote_function`, and the function that it puts in the plain one's place.

That is an ordinary Python function, so pickle finds it by name, and it travels to actors as any function does.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, overload

from remote.options import actor_options as opts
from remote.parallel.functions.future import FunctionFuture
from remote.parallel.functions.launcher import Launcher
from remote.parallel.functions.streams import GeneratorFuture

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
F_co = TypeVar("F_co", covariant=True)
_Input = Future[Any] | Sequence[Future[Any]] | Mapping[Any, Future[Any]]

_FOR_ACTORS = {
    "wait": "a call always gives a future",
    "name": "its processes come and go",
    "if_exists": "its processes have no names",
    "detached": "its processes end with the program",
    "max_restarts": "use retries",
}


class FunctionOptions(opts.Options, total=False):
    retries: int


class _TakingInputs(Protocol[P, F_co]):
    """No type can say that any parameter may be a future, so the arguments of a call that has one are not checked."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> F_co: ...
    @overload
    def __call__(self, first: _Input, /, *args: Any, **kwargs: Any) -> F_co: ...
    @overload
    def __call__(self, first: Any, second: _Input, /, *args: Any, **kwargs: Any) -> F_co: ...
    @overload
    def __call__(self, first: Any, second: Any, third: _Input, /, *args: Any, **kwargs: Any) -> F_co: ...


class RemoteFunction(_TakingInputs[P, FunctionFuture[T]], Protocol[P, R_co, T]):
    """What a type checker sees of a remote function. The plain function returns `R_co`, and its future gives `T`."""

    __name__: str

    @property
    def _original(self) -> Callable[P, R_co]: ...
    def options(self, **options: Unpack[FunctionOptions]) -> Self: ...
    @overload
    def map(
        self, *iterables: Iterable[Any], return_exceptions: Literal[False] = False, progress: bool = False
    ) -> list[T]: ...
    @overload
    def map(
        self, *iterables: Iterable[Any], return_exceptions: bool, progress: bool = False
    ) -> list[T | Exception]: ...
    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: RemoteFunction[Concatenate[Any, Q], Any, T], instance: object, owner: type, /
    ) -> Callable[Q, FunctionFuture[T]]: ...


class RemoteGenerator(_TakingInputs[P, GeneratorFuture[T]], Protocol[P, R_co, T]):
    """What a type checker sees of a remote generator function, which yields `T`."""

    __name__: str

    @property
    def _original(self) -> Callable[P, R_co]: ...
    def options(self, **options: Unpack[FunctionOptions]) -> Self: ...


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> RemoteFunction[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def __call__(self, function: Callable[P, Iterator[T]], /) -> RemoteGenerator[P, Iterator[T], T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, AsyncIterator[T]], /) -> RemoteGenerator[P, AsyncIterator[T], T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, T], /) -> RemoteFunction[P, T, T]: ...


@overload
def remote_function(
    function: Callable[P, Coroutine[Any, Any, T]], /, **options: Unpack[FunctionOptions]
) -> RemoteFunction[P, Coroutine[Any, Any, T], T]: ...
@overload
def remote_function(  # type: ignore[overload-overlap]
    function: Callable[P, Iterator[T]], /, **options: Unpack[FunctionOptions]
) -> RemoteGenerator[P, Iterator[T], T]: ...
@overload
def remote_function(  # type: ignore[overload-overlap]
    function: Callable[P, AsyncIterator[T]], /, **options: Unpack[FunctionOptions]
) -> RemoteGenerator[P, AsyncIterator[T], T]: ...
@overload
def remote_function(function: Callable[P, T], /, **options: Unpack[FunctionOptions]) -> RemoteFunction[P, T, T]: ...
@overload
def remote_function(**options: Unpack[FunctionOptions]) -> _Decorator: ...
def remote_function(function: Any = None, /, **options: Any) -> Any:
    """Make each call of the function run somewhere in the cluster, and give a future.

    Use it bare, or with `retries` and the resource options of `remote_class`, such as `n_gpu`. `f.map(items)` gives
    a list of results, `f.options(**options)` is `f` with other options, and `f._original` is the plain function.
    """
    checked, retries = _check(options)

    def decorate(function: Any) -> Any:
        if isinstance(function, type):
            raise TypeError(f"remote_function goes on a function. For the class {function.__name__}, use remote_class")
        if not callable(function):
            raise TypeError(f"remote_function goes on a function, not on {function!r}. Options are given by name")
        earlier: Launcher | None = getattr(function, "__xparl_launcher__", None)
        # Another decorator's wrapper has a copy of the attribute, but is a function of its own.
        if earlier is None or function not in earlier.decorated:
            return _wrap(Launcher(function, opts.merge({}, checked), retries or 0))
        merged = opts.merge(earlier.options, checked)
        kept_retries = earlier.retries if retries is None else retries
        return _wrap(Launcher(earlier.function, merged, kept_retries, [*earlier.decorated]))

    return decorate if function is None else decorate(function)


def _check(given: Mapping[str, Any]) -> tuple[opts.Checked, int | None]:
    options = dict(given)
    retries = opts.whole_number(options.pop("retries"), "retries", least=0) if "retries" in options else None
    if "max_retries" in options:
        raise TypeError("unknown option 'max_retries'. Did you mean 'retries'?")
    for name, reason in _FOR_ACTORS.items():
        if name in options:
            raise ValueError(f"a remote function does not take the option {name}: {reason}")
    return opts.check(options), retries


def _wrap(launcher: Launcher) -> Any:
    @functools.wraps(launcher.function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return launcher.submit(args, kwargs)

    launcher.decorated.append(call)
    vars(call).update(
        __xparl_launcher__=launcher,
        _original=launcher.function,
        map=launcher.map,
        options=functools.partial(remote_function, call),
    )
    return call
