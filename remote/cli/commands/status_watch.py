"""`xparl status --watch`: the monitor's overview, for a terminal."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from remote.access import find_master
from remote.cli.output import console, plain, table
from remote.monitor import summary
from remote.monitor.cluster_cache import QUEUED_LISTED
from remote.monitor.history import Level, UsageHistory, has_outsider, sample_of
from remote.monitor.master_connection import CachedAnswer
from remote.protocol import messages as m
from remote.protocol.status import ClusterView
from remote.resources import format_duration, format_size
from remote.system.host import Address
from remote.transport.backoff import Backoff
from remote.transport.connection import TransportError
from remote.transport.session import Session

_PERIOD_S = 1.0
_BAR_WIDTH = 24
_ROWS = 6


def keep_showing(address: Address) -> None:
    """On a terminal, each overview replaces the last. In a pipe, each is printed after the last."""
    access, _ = find_master.sign_in(address)
    out = console()
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(_frames(access)) as frames:
        if out.is_terminal:
            with Live(console=out, screen=True, auto_refresh=False) as live:
                for frame in frames:
                    live.update(frame, refresh=True)
        else:
            for frame in frames:
                out.print(frame, "")


def _frames(access: find_master.Access) -> Generator[RenderableType, None, None]:
    query, history, backoff = m.GetStatus(queued=QUEUED_LISTED, ended=0), UsageHistory(), Backoff()
    while True:
        try:
            with Session.with_master(access.address, access.token, timeout_s=5) as master:
                status = CachedAnswer(functools.partial(master.ask, query, m.Status))
                while True:
                    view, now = status.get().cluster, time.time()
                    backoff.reset()
                    history.observe(view, now)
                    yield overview(view, history, now)
                    time.sleep(_PERIOD_S)
        except TransportError as error:
            if error.kind == "denied":
                raise
            yield Text(f"The master at {access.address} is down. Running actors go on. Trying again...", "bold red")
            time.sleep(backoff.next_delay_s())


def overview(view: ClusterView, history: UsageHistory, now: float) -> RenderableType:
    sample, counts = sample_of(view, now), view.job_counts
    holders = [
        (holder.user, f"{holder.cpu:g}", f"{holder.gpu:g}", format_size(holder.memory), holder.running, holder.queued)
        for holder in summary.holders(view)
    ]
    waiting = []
    for group in summary.waiting(view.jobs):
        job, waited = group.first, format_duration(round(group.first.duration_s(now)))
        waiting.append((job.id, _counted(job.name, group.count), job.user, waited, job.reason))
    events = [
        (time.strftime("%H:%M:%S", time.localtime(run.event.time)), _counted(run.event.text, run.count))
        for run in summary.merged_events(view.events)
    ]
    parts: list[RenderableType] = [
        Text.assemble(
            (plain(view.address), "bold"),
            f"  workers {len(view.workers)}, clients {len(view.clients)}, running {counts['running']}, "
            f"waiting {counts['queued']}  ",
            (time.strftime("%H:%M:%S", time.localtime(now)), "dim"),
        ),
        _gauge("CPUs", sample.cpu, "{:g}".format),
        _gauge("GPUs", sample.gpu, "{:g}".format),
        _gauge("Memory", sample.memory, format_size),
    ]
    for title, headers, rows in (
        ("Who holds what", ("USER", "CPUS", "GPUS", "MEMORY", "RUNNING", "WAITING"), holders),
        ("Waiting", ("ID", "NAME", "USER", "FOR", "REASON"), waiting),
        ("Needs a look", ("HOST", "WHAT"), list(_problems(view, history, now))),
        ("Events", ("TIME", "WHAT"), events),
    ):
        if rows:
            cut = f" ({_ROWS} of {len(rows)})" if len(rows) > _ROWS else ""
            parts += ["", table(title + cut, headers, rows[:_ROWS])]
    return Group(*parts)


def _problems(view: ClusterView, history: UsageHistory, now: float) -> Iterator[tuple[str, str]]:
    yield from ((dead.worker.hostname, f"dead: {dead.cause}") for dead in history.dead)
    yield from ((worker.hostname, worker.reason) for worker in view.workers if worker.reason)
    for worker in view.workers:
        for gpu in worker.gpus:
            if gpu.lost:
                yield worker.hostname, f"GPU {gpu.index} does not answer"
            if idle_s := history.idle_s(worker, gpu, now):
                yield worker.hostname, f"GPU {gpu.index} is booked but idle, for {format_duration(round(idle_s))}"
            if has_outsider(gpu):
                held = format_size(gpu.memory_outside)
                yield worker.hostname, f"a process outside the cluster holds {held} of GPU {gpu.index}"


def _counted(text: str, count: int) -> str:
    return text if count == 1 else f"{text} (+{count - 1} more)"


def _gauge(name: str, level: Level, show: Callable[[float], str]) -> Text:
    if not level.total:
        return Text(f"{name:7}none", "dim")
    taken = level.total - level.free
    filled = round(_BAR_WIDTH * taken / level.total)
    return Text.assemble(
        f"{name:7}",
        ("#" * filled, "blue"),
        ("." * (_BAR_WIDTH - filled), "dim"),
        (f" {show(round(level.total - taken, 4))} free", "bold"),
        f" of {show(level.total)}; measured use {show(round(level.used, 1))}",
    )
