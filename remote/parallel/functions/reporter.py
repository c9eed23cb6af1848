"""Tell the master the totals of a program's functions, for the monitor: once a second, if they have changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from remote.client.core import ClientCore
from remote.exceptions import ClusterError
from remote.parallel.functions.calls import FunctionCalls
from remote.parallel.functions.dispatcher import FunctionDispatcher
from remote.parallel.functions.function_map import FunctionMap
from remote.parallel.functions.streams import SentStream
from remote.parallel.functions.totals import ProgramTotals, Totals, totals_of
from remote.protocol import messages as m
from remote.protocol.status import FunctionView

_PERIOD_S = 1.0
_MOST_WAITING = 1 << 48
"""A map's input may claim any length, and a message holds no larger number."""

Dispatchers = Callable[[], Iterable[FunctionDispatcher]]


def start_reporting(client: ClientCore, dispatchers: Dispatchers) -> None:
    """Report from now on, unless that is being done already. `dispatchers` gives those of all clients."""
    totals = totals_of(client)
    if not totals.is_reported:
        totals.is_reported = True
        client.cluster.post(client.io_thread.loop.every, _PERIOD_S, _Reporter(client, totals, dispatchers).report)


class _Reporter:
    """It runs on the I/O thread."""

    def __init__(self, client: ClientCore, totals: ProgramTotals, dispatchers: Dispatchers) -> None:
        self._cluster, self._totals, self._dispatchers = client.cluster, totals, dispatchers
        self._reported: list[FunctionView] = []
        self._welcome: m.Welcome | None = None
        """Stands for the connection that was reported on. A new one may lead to a master that knows nothing."""
        self._awaits_answer = False
        """Reports would pile up for a frozen master, so each waits for the answer to the one before."""

    def report(self) -> None:
        state = self._cluster.state
        if self._awaits_answer or not state.master.attached:
            return
        functions = _views(self._totals, [each for each in self._dispatchers() if each.totals is self._totals])
        if functions != self._reported or state.master.welcome is not self._welcome:
            self._reported, self._welcome, self._awaits_answer = functions, state.master.welcome, True
            self._cluster.apply(state.ask, m.ReportFunctions(functions), self._on_answer)

    def _on_answer(self, _: m.Message | ClusterError) -> None:
        self._awaits_answer = False


def _views(program: ProgramTotals, dispatchers: list[FunctionDispatcher]) -> list[FunctionView]:
    """The dispatchers go on meanwhile, so a call that changes its state just now may be counted twice or not at all."""
    waiting: Counter[Totals] = Counter()
    running: Counter[Totals] = Counter()
    for dispatcher in dispatchers:
        works, sent_works = dispatcher.open_work()
        queues: list[FunctionCalls | FunctionMap] = list(dispatcher.calls.values())
        for work in queues + [each for each in works if isinstance(each, FunctionMap)]:
            waiting[program.of(work.method)] += work.unfinished
        for sent in sent_works:  # a batch runs one call at a time, and its other calls wait
            totals = program.of(sent.work.method)
            running[totals] += 1
            if not isinstance(sent, SentStream):  # an open stream is no longer among its queue's calls
                waiting[totals] -= 1
    return [
        FunctionView(
            name=totals.name,
            waiting=min(max(waiting[totals], 0), _MOST_WAITING),
            running=running[totals],
            done=totals.done,
            failed=totals.failed,
            cancelled=totals.cancelled,
            total_s=totals.total_s,
            mean_s=totals.total_s / totals.timed if totals.timed else None,
            longest_s=totals.longest_s if totals.timed else None,
        )
        for totals in program.listed()
    ]
