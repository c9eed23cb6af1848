"""Run the state machine of lending: show it what the threads do, and hold them back while the CPUs are lent."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from remote.client.cluster.client_state import ClientState
from remote.client.cluster.lending_state import Observation
from remote.client.output import notice
from remote.client.threads import activity, stuck, waiting
from remote.protocol import limits
from remote.resources import format_duration
from remote.transport.event_loop import EventLoop, Timer

_LOOK_S = 0.25
_SHARED_LOOK_S = 0.02
"""How soon a process that runs on shared CPUs is looked at again, if it has a wait but has not paused."""
_QUIET_SHARE = 0.1
_TURN_S = 0.05
"""After this long on shared CPUs, a process lets the others go first at its next call, or when it next polls."""
_NOTICE_S = 10.0
_SERVING_THREADS = "xparl-io", "xparl-pool"
"""These may poll a future, but must go on without a turn, since the work that has the CPUs needs them."""


class LendingDriver:
    """The state machine changes only on the I/O thread, and under the lock, so a thread that has resumed is seen.

    `send` carries out the state machine's actions.
    """

    def __init__(self, loop: EventLoop, client: ClientState, send: Callable[[], object]) -> None:
        self._loop, self._client, self._state, self._send = loop, client, client.lending, send
        self._lock = threading.RLock()
        self._claimants: set[int] = set()
        """The threads that wait for the process's CPUs, or have got them and not yet gone on."""
        self._has_just_stopped = True
        self._gives_way = self._is_due = self._has_told = self._was_quiet = self._is_leaving = False
        self._turn_began = 0.0
        self._noted = self._state.may_run, self._state.level
        self._sampled = time.monotonic(), time.process_time()
        self._timer: Timer | None = None
        self._timer_at = 0.0

    # For the user's threads

    def pause(self) -> None:
        self._has_just_stopped = True
        if self._state.level == "shared":
            self.look_soon()

    def resume(self, blocks: bool = True, gives_way: bool = False) -> None:
        state, thread = self._state, threading.get_ident()
        if self._is_leaving or threading.current_thread().name in _SERVING_THREADS:
            return
        try:
            with self._lock:
                self._has_just_stopped = False
                is_over = gives_way and state.level == "shared" and time.monotonic() > self._turn_began + _TURN_S
                if state.may_run and not is_over:
                    return
                self._gives_way |= state.may_run
                self._claimants.add(thread)
            self._loop.post(self._claim)
            if blocks and state.in_job:
                self._wait_for_turn()
        finally:
            self._claimants.discard(thread)

    def _wait_for_turn(self) -> None:
        def has_turn() -> bool:
            return self._state.may_run and not self._gives_way

        if waiting.wait_until((), has_turn, time.monotonic() + _NOTICE_S, lends=False):
            return
        if not self._has_told:
            self._has_told = True
            notice(
                f"this job has waited {format_duration(_NOTICE_S)} for its turn on CPUs that it shares, since there "
                f"was no room for all of its program. `xparl explain {os.environ.get('XPARL_JOB_ID')}` says with whom"
            )
        waiting.wait_until((), has_turn, lends=False)

    def leave(self) -> None:
        """The client disconnects. Its actors may need its CPUs to finish, and its timeouts must hold all the same."""
        self._is_leaving = True
        self.look_soon()

    def look_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.post(self.look)

    # On the I/O thread

    def note_change(self) -> None:
        """The client's state machine has had an event, which may let threads go on or may call for a new look."""
        state, (could_run, level) = self._state, self._noted
        self._noted = state.may_run, state.level
        if state.level != level:
            self.look_soon()
        if state.may_run and not could_run:
            self._sampled = time.monotonic(), time.process_time()
            self._turn_began = self._sampled[0]
            self._wake_claimants()
            self._look_later(_SHARED_LOOK_S if state.level == "shared" else _LOOK_S)

    def _claim(self) -> None:
        with self._lock:
            self._state.claim(self._gives_way)
            self._gives_way = False
            self._send()
        if self._state.may_run:
            self._wake_claimants()

    def _wake_claimants(self) -> None:
        for thread in list(self._claimants):
            waiting.wake(thread)

    def look(self) -> None:
        """Show the state machine what the process does now, if that can matter."""
        self._is_due, state = False, self._state
        if self._client.error or not (state.is_reporting or activity.waits or activity.listened):
            self._stop_watching()
            return
        with self._lock:
            was_watching = activity.watcher is self
            # This comes first, so that a thread which leaves its wait after being seen in it asks before it goes on.
            activity.watcher = self
            self._has_just_stopped |= not was_watching
            seen = self._observe()
            if not self._claimants and state.observe(seen):
                self._send()
        if not state.is_reporting:
            self._stop_watching()
            return
        is_undecided = state.level == "shared" and state.may_run and (seen.awaits or seen.has_waits or seen.is_idle)
        self._look_later(_SHARED_LOOK_S if is_undecided else _LOOK_S)

    def _stop_watching(self) -> None:
        if activity.watcher is self:
            activity.watcher = None

    def _look_later(self, delay_s: float) -> None:
        due_at = time.monotonic() + delay_s
        if self._timer and self._timer_at <= due_at:
            return
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = self._loop.later(delay_s, self._on_timer), due_at

    def _on_timer(self) -> None:
        self._timer = None
        self.look()

    def _observe(self) -> Observation:
        state, waits = self._state, list(activity.waits.values())
        calls = len(activity.calls) if state.report.is_actor else 1
        awaits = activity.awaited_jobs(waits, with_listened=bool(calls))
        queued = {job for job in awaits if job in self._client.actors and self._client.actors[job].location.queued}
        listed = tuple([*sorted(queued), *sorted(awaits - queued)][: limits.JOBS_PER_MESSAGE])
        has_stopped = len(waits) >= calls
        is_quiet = self._is_quiet()
        # Looking at every thread takes a while, so a short pause does without it.
        may_be_stuck = is_quiet and has_stopped and len(listed) == len(awaits) and not self._is_leaving
        return Observation(
            awaits=listed,
            awaits_queued=bool(queued),
            has_waits=bool(waits),
            is_idle=not calls or self._is_leaving,
            has_just_stopped=self._is_leaving or (has_stopped and self._has_just_stopped),
            is_quiet=is_quiet,
            is_stuck=may_be_stuck and stuck.is_stuck(waits, state.report.is_actor),
        )

    def _is_quiet(self) -> bool:
        """Whether the process has used next to no CPU time since it was last sampled, if that was long enough ago."""
        now, used_s = time.monotonic(), time.process_time()
        sampled_at, used_before_s = self._sampled
        if now - sampled_at < 0.9 * (_SHARED_LOOK_S if self._state.level == "shared" else _LOOK_S):
            return self._was_quiet and self._state.report.state in ("paused", "asleep")
        self._sampled = now, used_s
        is_recent = now - sampled_at < 4 * _LOOK_S
        self._was_quiet = is_recent and used_s - used_before_s < _QUIET_SHARE * (now - sampled_at)
        return self._was_quiet
