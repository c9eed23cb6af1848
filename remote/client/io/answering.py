"""Answering one actor's questions, and collecting its files when it ends."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from remote.calls.pickling import errors, shared_files, values
from remote.calls.stream import CallRecord
from remote.client.output import notice
from remote.protocol.records import Route

if TYPE_CHECKING:
    from remote.client.io.actor_ref import ActorRef
    from remote.client.io.control import Control


class Answering:
    def __init__(self, control: Control, ref: ActorRef) -> None:
        self._control, self._ref = control, ref
        self.lingers_until = 0.0
        """It has been told to end, and waits for its threads until then."""
        self.mirrored: Route | None = None
        """The attempt that runs in a mirror, until its last files have been asked for."""

    def on_question(self, record: CallRecord, connection: object) -> None:
        """From any thread. A transfer may take long, and must not hold up other actors' small questions."""
        task_thread = self._control.downloader.task_thread if record.name.startswith("take ") else self._control.answers
        task_thread.add(self._answer, record, connection)

    def _answer(self, record: CallRecord, connection: object) -> None:
        answer: tuple[Any, Exception | None]
        try:
            answer = self._find(record.name.partition(" ")[0], values.load(record.body, record.buffers)), None
        except Exception as error:
            answer = None, error if isinstance(error, OSError) else RuntimeError(errors.summary(error))
        self._ref.call_queue.answer(record.name, values.dump(answer), connection)

    def _find(self, question: str, args: tuple[Any, ...]) -> Any:
        ref = self._ref
        creator = ref.creation and ref.creation.creator
        if question == "say":
            return notice(f"{ref.call_queue.title} {args[0]}")
        if question == "linger":
            self.lingers_until = time.monotonic() + args[0]
            return None
        if question == "read_mapped":
            return shared_files.read_mapped(*args)
        if creator and ref.last_route and question == "take":
            return self._control.downloader.take(
                ref.job, ref.call_queue.title, ref.last_route.worker, args[0], ref.call_queue.oldest_call_ns
            )
        if creator and question == "arrived":
            ref.call_queue.sender.sent.is_near, is_mirrored = args
            self.mirrored = ref.last_route if is_mirrored else None
            ref.call_queue.expects_questions = is_mirrored
            return creator.variables(args[0])
        if creator and question in creator.QUESTIONS:
            return getattr(creator, question)(*args)
        raise ValueError(f"an actor cannot ask {question!r} of this process")

    def on_ended(self, lost: bool) -> None:
        """`lost` says that the actor's worker has gone, or that the client has given up on hearing from it."""
        route, self.mirrored = self.mirrored, None
        if route:
            downloader, ref = self._control.downloader, self._ref
            downloader.collect_later(ref.job, ref.call_queue.title, route.worker, lost)
