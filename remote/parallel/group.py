"""`remote.group`: actors that start together or not at all, and know how to find each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from remote.calls import stream as s
from remote.calls.ranks import Membership
from remote.client.actor_definition import ActorDefinition
from remote.client.futures import ErrorFactory, FutureObject, abandon, first_error, is_settled, reply_of
from remote.client.io.actor_driver import ActorDriver
from remote.client.payloads import NOTHING
from remote.client.threads import activity
from remote.client.threads.waiting import wait_until
from remote.credentials import tokens
from remote.exceptions import ResourceError
from remote.options import actor_options as opts
from remote.parallel import arguments
from remote.parallel.shutdown import end_all
from remote.protocol.records import Group

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
_MOST_RANKS = 10_000
_NOT_STARTED = "was ended because its group did not start"


def group(
    cls: type[T],
    size: int,
    *,
    per_worker: int | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[opts.Options],
) -> list[T]:
    """Start `size` actors, all at once or none, and give their handles by rank once every constructor has returned.

    Each finds torchrun's variables, such as `RANK`, `LOCAL_RANK` and `MASTER_ADDR`, in its environment. With
    `per_worker`, that many consecutive ranks share each worker. The options are `remote_class`'s, for each rank.
    """
    size = opts.whole_number(size, "size")
    if size > _MOST_RANKS:
        raise ValueError(f"a group has at most {_MOST_RANKS} ranks, not {size}")
    share = 0 if per_worker is None else opts.whole_number(per_worker, "per_worker")
    definition = arguments.define_actors("remote.group", cls, options, args, kwargs)
    name, ranks = tokens.new_id(), []
    try:
        for rank in range(size):
            # The constructors must wait for rank 0's port. The others get an empty CANCEL, whose reply shows they run.
            first = s.CANCEL if rank else s.CLAIM_PORT, "", NOTHING
            ranks.append(definition.request(Group(name, size, rank, share), quiet=rank > 0, first=first))
        started = [rank.__xparl_lease__.driver for rank in ranks]
        # This is one wait, since ranks that have borrowed the caller's CPUs keep them until they are built.
        with activity.blocked([driver.call_queue for driver in started]):
            try:
                _construct(started, definition, name)
            except BaseException:
                for driver in started:
                    driver.abandon_construction()
                    driver.kill(_NOT_STARTED)
                raise
    except BaseException:
        for handle in ranks:  # the client no longer lists a rank that has already ended
            handle.__xparl_lease__.driver.abandon_construction()
        # Ctrl-C may have struck after a rank was requested, and before its handle was in the list.
        drivers = [driver for driver in definition.client.drivers() if _is_in_group(driver, name)]
        end_all(definition.client, drivers, [], _NOT_STARTED)
        raise
    return ranks


def _is_in_group(driver: ActorDriver, name: str) -> bool:
    joined = driver.creation.spec.group if driver.creation else None
    return joined is not None and joined.id == name


def _construct(drivers: list[ActorDriver], definition: ActorDefinition, name: str) -> None:
    greetings = [driver.construction for driver in drivers if driver.construction]
    _until_all_succeed(drivers, greetings)
    workers = [driver.last_route.worker for driver in drivers if driver.last_route]
    answer = reply_of(greetings[0])
    assert answer
    if not answer.name:
        raise ResourceError(
            f"the group of {definition.label} found no free port for MASTER_PORT on {workers[0].hostname}. "
            "If that worker has a --port_range, widen it"
        )
    spans_hosts = len({worker.machine for worker in workers}) > 1
    sizes, placed = Counter(worker.id for worker in workers), Counter[str]()
    worker_ranks = {worker: place for place, worker in enumerate(sizes)}
    constructions = []
    for rank, (driver, worker) in enumerate(zip(drivers, workers, strict=True)):
        member = Membership(
            rank=rank,
            size=len(drivers),
            local_rank=placed[worker.id],
            local_size=sizes[worker.id],
            worker_rank=worker_ranks[worker.id],
            worker_count=len(sizes),
            group=name,
            first=workers[0],
            port=int(answer.name),
            spans_hosts=spans_hosts,
        )
        placed[worker.id] += 1
        abandon(driver.call_queue.submit(s.JOIN, "", (msgspec.msgpack.encode(member), ())))
        driver.construction = driver.call_queue.submit(*definition.construction())
        driver.call_queue.flush()
        constructions.append(driver.construction)
    _until_all_succeed(drivers, constructions)


def _until_all_succeed(drivers: list[ActorDriver], futures: list[FutureObject[Any]]) -> None:
    """Raise the earliest error. A rank that dies after its own call counts too, since the others would hang."""

    call_queues = [driver.call_queue for driver in drivers]

    def find_error() -> ErrorFactory | None:
        return first_error(futures) or next((queue.error for queue in call_queues if queue.error), None)

    wait_until(call_queues, lambda: find_error() or all(map(is_settled, futures)), lends=False)
    if error := find_error():
        raise error.make()
