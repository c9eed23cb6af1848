"""`remote.Pool`: equal actors that share a stream of items."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from operator import length_hint
from typing import TYPE_CHECKING, Any, NoReturn

from remote.client.futures import ErrorFactory, FutureObject, error_of
from remote.client.output import progress_bar
from remote.client.payloads import pickle_arguments, view_for, with_view
from remote.client.threads import activity
from remote.options import actor_options as opts
from remote.parallel import arguments
from remote.parallel.pools.broadcasts import Broadcast
from remote.parallel.pools.dispatcher import Dispatcher
from remote.parallel.pools.ordered_map import OrderedMap, result_of
from remote.shipping.state.pickling import needs_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Pool:
    """Up to `size` actors, each built as `cls(*args, **kwargs)`. An item goes to whichever is free.

    It starts with the actors that fit, grows whenever room appears, and replaces those that die. The options are
    `remote_class`'s, for each actor. Any thread may use it. As a context manager it closes at the end of the block.
    """

    def __init__(
        self,
        cls: type,
        size: int,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[opts.Options],
    ) -> None:
        self._size = opts.whole_number(size, "size")
        definition = arguments.define_actors("remote.Pool", cls, options, args, kwargs)
        self._label, self._generators = definition.label, definition.interface.generators
        self._dispatcher = Dispatcher(f"the pool of {self._label}", definition, self._size)
        self._dispatcher.open()

    def map(
        self,
        method: str,
        items: Iterable[Any],
        *,
        retries: int = 0,
        progress: bool = False,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Call the method on each item, and give the results in order. It raises the first error at once.

        With `return_exceptions`, an item's error takes the place of its result instead. An item whose actor dies runs
        again, up to `retries` times. One that raises never does.
        """
        total = length_hint(items) or None
        return self._start(method, items, retries).collect(self._label, total, progress, return_exceptions)

    def imap(
        self,
        method: str,
        items: Iterable[Any],
        *,
        ordered: bool = True,
        retries: int = 0,
        progress: bool = False,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        """Like `map`, but it yields the results, and reads `items` only a little ahead, so they may be endless.

        Another thread reads them. Closing or dropping the generator drops the items that have not started.
        """

        def generate() -> Generator[Any, None, None]:
            total, work = length_hint(items) or None, self._start(method, items, retries)
            try:
                work.feed_in_background()
                yield None
                with progress_bar(total, progress) as advance, closing(work.results(ordered)) as outcomes:
                    for position, outcome in outcomes:
                        advance()
                        yield result_of(position, outcome, self._label, return_exceptions)
            finally:
                work.stop()

        generator = generate()
        next(generator)  # a generator that has not begun would not run its `finally` when it is dropped
        return generator

    def set_state(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Call the method on every actor, and wait. A later actor first gets the latest such call of each method."""
        for future in self._call_all(method, args, kwargs, repeated=True):
            if error := error_of(future):
                raise error.make()

    def broadcast(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method on every actor, and give the results.

        It is never repeated. So until the next `set_state` a death is an error, and the pool does not grow.
        """
        return [future.get() for future in self._call_all(method, args, kwargs, repeated=False)]

    def close(self) -> None:
        """End the actors, and withdraw the requests that still wait. Returns when their resources are free."""
        self._dispatcher.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_dispatcher"):
            self._dispatcher.drain()

    def __repr__(self) -> str:
        return f"<Pool of up to {self._size} {self._label}{', closed' if self._dispatcher.error else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pool cannot be sent or copied: it belongs to the process that made it")

    def _check(self, method: object) -> None:
        if not isinstance(method, str):
            raise TypeError(f"a pool takes the method's name as text, not {method!r}. For functions, use an Executor")
        if method in self._generators:
            raise TypeError(f"{self._label}.{method} is a generator, which a pool cannot stream. Have it return a list")

    def _start(self, method: str, items: Iterable[Any], retries: int) -> OrderedMap:
        self._check(method)
        retries, dispatcher = opts.whole_number(retries, "retries", least=0), self._dispatcher
        work = OrderedMap(method, [items], retries, dispatcher.slots, dispatcher.wake, dispatcher.tracker)
        dispatcher.post(work)
        return work

    def _call_all(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: bool
    ) -> list[FutureObject[Any]]:
        self._check(method)
        payload = pickle_arguments(method, args, kwargs)
        view = view_for(self._dispatcher.tracker, method, needs_of(payload))
        broadcast = Broadcast(method, with_view(payload, view), repeated)
        self._dispatcher.post(broadcast)
        with activity.blocked((self._dispatcher,)):
            answer = broadcast.answer.get()
        if isinstance(answer, ErrorFactory):
            raise answer.make()
        return answer
