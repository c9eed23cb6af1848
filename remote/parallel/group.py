"""Actors that start together or not at all, and know how to find each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from remote.calls import stream as s
from remote.calls.ranks import Membership
from remote.client.actor_definition import ActorDefinition
from remote.client.futures import FutureObject
from remote.client.io.actor_ref import ActorRef
from remote.client.io.call_queue import NOTHING
from remote.client.io.waiting import wait_until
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
    size = opts.whole_number(1)(size, "size")
    if size > _MOST_RANKS:
        raise ValueError(f"a group has at most {_MOST_RANKS} ranks, not {size}")
    share = 0 if per_worker is None else opts.whole_number(1)(per_worker, "per_worker")
    checked = arguments.options_for("remote.group", cls, options)
    definition = arguments.definition_for(cls, checked, args, kwargs)
    name, ranks = tokens.new_id(), []
    try:
        for rank in range(size):
            # The constructors must wait for the port. To cancel no call does nothing, but shows that the rank is up.
            first = s.CANCEL if rank else s.CLAIM_PORT, "", NOTHING
            ranks.append(definition.request(checked, Group(name, size, rank, share), quiet=rank > 0, first=first))
        _construct([rank.__xparl_lease__.ref for rank in ranks], definition, name)
    except BaseException:
        # Ctrl-C may have struck after a rank was requested, and before its handle was in the list.
        groups = {ref: ref.creation and ref.creation.spec.group for ref in definition.client._refs()}
        refs = [ref for ref, joined in groups.items() if joined and joined.id == name]
        end_all(definition.client, refs, [], "was ended because its group did not start")
        raise
    return ranks


def _construct(refs: list[ActorRef], definition: ActorDefinition, name: str) -> None:
    greetings = [ref.construction for ref in refs if ref.construction]
    _until_all_succeed(refs, greetings)
    workers = [ref.last_route.worker for ref in refs if ref.last_route]
    answer = greetings[0]._outcome
    assert isinstance(answer, s.CallRecord)
    if not answer.name:
        raise ResourceError(
            f"the group of {definition.label} found no free port for MASTER_PORT on {workers[0].hostname}. "
            "If that worker has a --port_range, widen it"
        )
    spans_hosts = len({worker.machine for worker in workers}) > 1
    sizes, placed = Counter(worker.id for worker in workers), Counter[str]()
    worker_ranks = {worker: place for place, worker in enumerate(sizes)}
    constructions = []
    for rank, (ref, worker) in enumerate(zip(refs, workers, strict=True)):
        member = Membership(
            rank=rank,
            size=len(refs),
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
        ref.call_queue.submit(s.JOIN, "", (msgspec.msgpack.encode(member), ()))._abandon()
        ref.construction = ref.call_queue.submit(*definition.construction())
        ref.call_queue.flush()
        constructions.append(ref.construction)
    _until_all_succeed(refs, constructions)


def _until_all_succeed(refs: list[ActorRef], futures: list[FutureObject[Any]]) -> None:
    """Raises the first failure in time. A rank that dies after its own part is done still leaves the others hanging."""

    def is_decided() -> bool:
        failed = any(future._error for future in futures) or any(ref.call_queue.error for ref in refs)
        return failed or all(future._is_settled() for future in futures)

    wait_until([ref.call_queue for ref in refs], is_decided)
    failed_futures = sorted((future for future in futures if future._error), key=attrgetter("_order"))
    for error in (*(future._error for future in failed_futures), *(ref.call_queue.error for ref in refs)):
        if error:
            raise error.make()
