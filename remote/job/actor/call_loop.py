"""The actor's call loop, in its three forms: one call at a time, on threads, and on an asyncio event loop."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from types import AsyncGeneratorType, CoroutineType
from typing import Any

import msgspec

from remote.calls import stream as s
from remote.calls.times import Outcome
from remote.client.futures import CALL_TASK
from remote.client.threads import activity
from remote.job.actor import attaching, coroutines, interruption, shutdown, stacks
from remote.job.actor.call_server import Call, CallServer
from remote.job.actor.caller import Caller
from remote.job.actor.instance import ActorInstance
from remote.job.actor.interruption import CallCancelled, CallRunner, TaskRunner
from remote.job.actor.program import decode_update
from remote.job_protocol import messages as job_messages
from remote.job_protocol import steps
from remote.job_protocol.startup import xparl_steps
from remote.shipping.state.updates import ALL_CALLS
from remote.system.linux import trim_heap

_QUICK_S = 0.0002
_HELD_BACK_NOTICE_S = 10.0
_REFUSING_S = 2.0
"""How long an actor whose constructor failed stays alive to tell its callers why."""


def serve(actor: ActorInstance, call_server: CallServer, spawn: job_messages.Spawn) -> Call | None:
    """Build the actor and run its calls. Return the STOP record's call, once the running calls have finished."""
    if xparl_steps.VARIABLE in os.environ:
        _count_steps(actor)
    interruption.handle_signal()
    if spawn.concurrency > 1:  # This comes before the user's code is loaded, which may say `from time import sleep`.
        interruption.make_sleep_interruptible()
    activity.begin_call()  # An actor is not idle until it has been built.
    creation = None if spawn.constructor else call_server.next_call()
    actor.gauge.begin("__init__", monotonic())
    if creation:
        constructor = actor.load_constructor(creation[1].body, creation[1].buffers, creation[1].name)
        creation[1].body, creation[1].buffers = b"", ()
    else:
        constructor = actor.load_constructor(Path(os.fsdecode(spawn.constructor)).read_bytes(), (), "")
    attaching.note_loaded()
    on_loop = constructor is not None and _has_async_methods(constructor[0])

    def construct() -> bool:
        nonlocal constructor
        if constructor:
            actor.construct(*constructor)
            constructor = None  # Free the arguments, which may be large.
        actor.gauge.end()
        activity.end_call()
        trim_heap()
        if creation:
            caller, record = creation
            del caller.running[record.seq]
            reply = actor.refusal(record) if actor.error else actor.succeeded(caller, record, None)
            call_server.reply(caller, reply, now=on_loop)
        return not actor.error

    stop = None
    if on_loop:
        stop = _serve_on_loop(actor, call_server, spawn.concurrency, construct)
    elif construct():
        threads = spawn.concurrency
        stop = _serve_on_threads(actor, call_server, threads) if threads > 1 else _serve_in_turn(actor, call_server)
    if actor.error:
        deadline = monotonic() + _REFUSING_S
        while (call := call_server.next_call(deadline)) and call[1].kind != s.STOP:
            call_server.reply(call[0], actor.refusal(call[1]))
    return stop


def _count_steps(actor: ActorInstance) -> None:
    """Count a high-priority job's calls and optimizer steps, and those of any Python program that it starts."""
    page = xparl_steps.page()
    actor.gauge.spans = None if page is None else steps.Spans(page)
    xparl_steps.watch_optimizers()
    os.environb[b"PYTHONPATH"] = steps.python_path(os.environb)


def _has_async_methods(cls: type) -> bool:
    members = (getattr(member, "__func__", member) for base in cls.__mro__ for member in vars(base).values())
    functions = filter(inspect.isfunction, members)
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in functions)


def _note_time(caller: Caller, record: s.CallRecord, started: float, outcome: Outcome) -> None:
    """Only methods and the steps of generators are timed here. A batch times its own items."""
    if record.kind in (s.CALL, s.OPERATE, s.NEXT) and (method := caller.method_of(record)):
        caller.times.note(method, started, outcome)


def _perform(
    actor: ActorInstance, caller: Caller, record: s.CallRecord, runner: CallRunner, started: float
) -> s.Outgoing:
    caller.running[record.seq] = runner
    try:
        result = actor.begin(caller, record)
        if type(result) is CoroutineType:  # The method is a remote function, or an `async def` behind a plain wrapper.
            import asyncio

            result = interruption.run_as_task(asyncio.run, result)
        elif type(result) is AsyncGeneratorType and record.kind == s.CALL:
            result = coroutines.step_through(result)
        if record.kind == s.CALL:  # This is the path of nearly all calls, so it does without `_note_time`.
            caller.times.note(record.name, started, "done")
        else:
            _note_time(caller, record, started, "done")
        return actor.succeeded(caller, record, result)
    except CallCancelled:
        _note_time(caller, record, started, "cancelled")
        return actor.cancelled(record)
    except BaseException as error:
        _note_time(caller, record, started, "failed")
        return actor.failed(record, error)
    finally:
        caller.running.pop(record.seq, None)


def _serve_in_turn(actor: ActorInstance, call_server: CallServer) -> Call | None:
    gauge, quick, runner = actor.gauge, call_server.quick, CallRunner()
    forks: list[None] = []
    os.register_at_fork(after_in_child=lambda: forks.append(None))
    running = activity.calls
    while (call := call_server.next_call()) and call[1].kind != s.STOP:
        caller, record = call
        if record.kind == s.UPDATE:
            _update(actor, call)
            continue
        running.append(None)  # This is `activity.begin_call`, written out to spare each call a function's cost.
        if activity.watcher:
            activity.give_way()
        started = monotonic()
        gauge.begin(record.name if record.kind == s.CALL else caller.method_of(record), started)
        reply = _perform(actor, caller, record, runner, started)
        if forks:  # The method forked, and its child came back here, as it does through `sys.exit`.
            os._exit(0)
        gauge.end()
        running.pop()
        if watcher := activity.watcher:
            watcher.pause()
        if record.kind == s.CALL:
            quick[record.name] = monotonic() - started < _QUICK_S
        call_server.reply(caller, reply)
        del call, record, reply  # The arguments and the result would otherwise live until the next call.
    return call


def _update(actor: ActorInstance, call: Call, await_calls: Callable[[list[str]], None] | None = None) -> None:
    caller, record = call
    try:
        update = decode_update(record.body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        caller.update_error = error
        return
    if update.waits_for and await_calls:
        await_calls(update.waits_for)
    actor.program.update(caller, update, record)


def _feed(
    actor: ActorInstance, call_server: CallServer, concurrency: int, start: Callable[[Call, Callable[[], None]], object]
) -> Call | None:
    """Start calls in order, at most `concurrency` at a time. `start` gets the call and a callback for its end."""
    running: list[str] = []
    ended = threading.Condition()

    def release(method: str) -> None:
        activity.end_call()
        with ended:
            running.remove(method)
            ended.notify()

    def await_calls(methods: list[str]) -> None:
        """Delay an update, since all calls share one namespace and running calls must keep seeing their old values."""

        def are_over() -> bool:
            return not running if ALL_CALLS in methods else set(methods).isdisjoint(running)

        with ended:
            if not ended.wait_for(are_over, _HELD_BACK_NOTICE_S) and ALL_CALLS not in methods:
                actor.program.questions.say(
                    f"holds a call back until {', '.join(sorted(set(methods) & set(running)))} returns, since both use "
                    "a global that the script has changed in between. Pass that value as an argument instead"
                )
            ended.wait_for(are_over)

    while True:
        with ended:
            ended.wait_for(lambda: len(running) < concurrency)
        call = call_server.next_call()
        if call is None or call[1].kind == s.STOP:
            break
        if call[1].kind == s.UPDATE:
            _update(actor, call, await_calls)
        else:
            method = call[0].method_of(call[1])
            activity.begin_call()
            running.append(method)
            start(call, functools.partial(release, method))
        del call
    await_calls([ALL_CALLS])
    return call


def _serve_on_threads(actor: ActorInstance, call_server: CallServer, concurrency: int) -> Call | None:
    work: SimpleQueue[tuple[Call, Callable[[], None]]] = SimpleQueue()
    idle, begun = threading.Semaphore(0), threading.Semaphore(0)

    def run_one(runner: CallRunner) -> None:
        (caller, record), release = work.get()
        shown = actor.gauge.enter(caller.method_of(record))
        begun.release()
        call_server.reply(caller, _perform(actor, caller, record, runner, monotonic()), now=True)
        actor.gauge.leave(shown)
        idle.release()
        release()

    def run() -> None:
        runner = CallRunner()
        while True:
            run_one(runner)

    def start(call: Call, release: Callable[[], None]) -> None:
        if not idle.acquire(blocking=False):
            # A thread that a method starts inherits `daemon` from this one, and must be waited for at the actor's end.
            threading.Thread(target=run, name=shutdown.CALL_THREAD, daemon=False).start()
        work.put((call, release))
        begun.acquire()

    return _feed(actor, call_server, concurrency, start)


def _serve_on_loop(
    actor: ActorInstance, call_server: CallServer, concurrency: int, construct: Callable[[], bool]
) -> Call | None:
    import asyncio

    tasks: set[asyncio.Task[None]] = set()

    async def perform(call: Call, release: Callable[[], None]) -> None:
        caller, record = call
        shown = actor.gauge.enter(caller.method_of(record))
        task = asyncio.current_task()
        assert task
        caller.running[record.seq] = runner = TaskRunner(task)
        started = monotonic()
        try:
            result: Any = actor.begin(caller, record)
            if type(result) is CoroutineType:
                result = await interruption.await_method(result)
            _note_time(caller, record, started, "done")
            reply = actor.succeeded(caller, record, result)
        except BaseException as error:
            is_cancelled = isinstance(error, asyncio.CancelledError) and runner.interrupted
            _note_time(caller, record, started, "cancelled" if is_cancelled else "failed")
            reply = actor.cancelled(record) if is_cancelled else actor.failed(record, error)
        caller.running.pop(record.seq, None)
        actor.gauge.leave(shown)
        call_server.reply(caller, reply, now=True)
        release()

    async def main() -> Call | None:
        loop = asyncio.get_running_loop()
        stacks.include_tasks(loop)

        def begin(call: Call, release: Callable[[], None]) -> None:
            task = loop.create_task(perform(call, release), name=CALL_TASK)
            tasks.add(task)
            task.add_done_callback(tasks.discard)

        def feed() -> None:
            stop = _feed(actor, call_server, concurrency, lambda *work: loop.call_soon_threadsafe(begin, *work))
            loop.call_soon_threadsafe(fed.set_result, stop)

        fed: asyncio.Future[Call | None] = loop.create_future()
        if not construct():
            return None
        threading.Thread(target=feed, name="xparl-feed", daemon=True).start()
        return await fed

    return asyncio.run(main())
