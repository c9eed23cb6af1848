"""Run the rounds of `remote.iterate`, and resume them from a checkpoint."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from remote.client.decorator import options_of, plain_class
from remote.client.output import notice
from remote.options import actor_options as opts
from remote.parallel.iteration import parquet
from remote.parallel.iteration.checkpoint import Checkpoint, Result
from remote.parallel.iteration.coordinator import Coordinator
from remote.parallel.iteration.fingerprint import fingerprint
from remote.parallel.iteration.shards import Cutter, cutter_of, divide

if TYPE_CHECKING:
    from typing_extensions import Unpack

S = TypeVar("S")
T = TypeVar("T")


def iterate(
    shard_class: type,
    /,
    data: Any,
    state: S,
    *,
    combine: Callable[[T, T], T],
    update: Callable[[S, T], tuple[S, Any]],
    shards: int = 4,
    max_rounds: int = 100,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Unpack[opts.Options],
) -> Result[S, T]:
    """Split `data` by rows, build `shard_class(part)` in an actor for each part, and run rounds over them.

    A round calls `step(state)` on every shard, folds the answers in shard order with `combine(a, b)`, and then calls
    `update(state, total)`, which gives `(state, done)`. The result has `state`, `total`, `rounds` and `converged`.

    `data` is a NumPy array, an Arrow table, a sequence, or Parquet files, which the workers read: a path, a folder, a
    glob, or a list of paths that end in ".parquet". With `checkpoint`, each round is stored in that file, and a later
    call on the same data goes on from there. `options` are those of `remote_class`, for each actor.
    """
    step = getattr(shard_class, "step", None)
    if not (isinstance(shard_class, type) and callable(step)):
        raise TypeError(f"iterate takes a class with a step method, not {shard_class!r}")
    if inspect.iscoroutinefunction(step) or inspect.isgeneratorfunction(step) or inspect.isasyncgenfunction(step):
        raise TypeError(f"{shard_class.__name__}.step must return its answer: it cannot be async, or a generator")
    for name, function in (("combine", combine), ("update", update)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
    shards, max_rounds = opts.whole_number(shards, "shards"), opts.whole_number(max_rounds, "max_rounds")
    merged = opts.merge(options_of(shard_class), opts.check(options))
    if "name" in merged or merged.get("detached"):
        raise ValueError("the actors of iterate end with it, so they cannot have a name or be detached")
    # This program itself splits the data and updates the state, so it needs their values.
    data, state = (each.result() if isinstance(each, Future) else each for each in (data, state))
    store = None if checkpoint is None else Checkpoint(checkpoint)
    if store:
        store.open()

    with Coordinator(plain_class(shard_class), merged, shards) as coordinator:
        rows, cut, identify = _source(data, coordinator, home=os.getcwd() if merged.get("private_folder") else "")
        spans = divide(range(rows), shards)
        coordinator.parts = lambda shard: cut(spans[shard])
        identity, rounds = identify() if store else "", 0
        stored = store.resume(identity) if store else None
        if store and stored:
            if stored.converged or stored.rounds >= max_rounds:
                notice(f"iterate gives the result of round {stored.rounds} from {store.path}; delete it to run again")
                return stored
            notice(f"iterate goes on after round {stored.rounds}, from {store.path}")
            state, rounds = stored.state, stored.rounds
        if store:
            store.prepare()
        while True:
            total = functools.reduce(combine, coordinator.step(state))
            outcome = update(state, total)
            if not (isinstance(outcome, tuple) and len(outcome) == 2):  # an array of two rows would unpack
                raise TypeError(f"update must return a pair, (state, done), not {type(outcome).__name__}")
            state, rounds = outcome[0], rounds + 1
            result = Result(state, total, rounds, bool(outcome[1]))
            if store:
                store.save(identity, result)
            if result.converged or rounds == max_rounds:
                return result


def _source(data: Any, coordinator: Coordinator, home: str) -> tuple[int, Cutter, Callable[[], str]]:
    """Return the number of rows, the function that cuts them into pieces, and one that gives their fingerprint."""
    paths = parquet.paths_in(data)
    if paths is None:
        cut = cutter_of(data)
        return len(data), cut, lambda: fingerprint(data)
    (listing,) = coordinator.run(parquet.survey, [(paths, home)])

    def identify() -> str:
        digests = coordinator.run(parquet.digest, [(file.name, home) for file in listing.files])
        return fingerprint([(digest, file.partition) for digest, file in zip(digests, listing.files, strict=True)])

    return listing.rows, listing.pieces, identify
