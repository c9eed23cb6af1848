"""Answer the questions that one actor puts to this client, and collect the actor's files when it ends."""

from __future__ import annotations

import linecache
import os
import sys
import time
from typing import Any

from remote.calls.debugging import POST_MORTEM_VARIABLE, Prompt, Reply
from remote.calls.pickling import errors, shared_files, values
from remote.calls.stream import CallRecord
from remote.client.cluster.location import Location
from remote.client.io.call_queue import CallQueue
from remote.client.io.cluster_driver import ClusterDriver
from remote.client.output import notice
from remote.client.project_server import ProjectServer
from remote.client.terminal import terminal
from remote.exceptions import ValueLostError
from remote.protocol.records import Route


class QuestionHandler:
    def __init__(self, cluster: ClusterDriver, job: str, call_queue: CallQueue, location: Location) -> None:
        self._cluster, self._job, self._call_queue, self._location = cluster, job, call_queue, location
        self.project: ProjectServer | None = None
        """Only the actor's creator has one, and answers questions about files and variables."""
        self.lingers_until = 0.0
        """The time until which the actor, having been told to end, waits for its own threads."""
        self.mirrored: Route | None = None
        """The attempt that runs in a mirror, until its last files have been asked for."""
        self.is_leaving = False
        """The client is disconnecting, and the actor will end with it."""

    def on_question(self, record: CallRecord, connection: object) -> None:
        """Any thread may call this, under the queue's lock. Downloads can take long, so they have their own thread."""
        is_slow = record.name.startswith(("take ", "value_bytes "))
        task_thread = self._cluster.downloader.task_thread if is_slow else self._cluster.answers
        task_thread.add(self._answer, record, connection)

    def _answer(self, record: CallRecord, connection: object) -> None:
        answer: tuple[Any, Exception | None]
        try:
            answer = self._find(record.name.partition(" ")[0], values.load(record.body, record.buffers)), None
        except Exception as error:
            answer = None, error if isinstance(error, OSError | ValueLostError) else RuntimeError(errors.summary(error))
        self._call_queue.answer(record.name, values.dump(answer), connection)

    def _find(self, question: str, args: tuple[Any, ...]) -> Any:
        project, call_queue, route = self.project, self._call_queue, self._location.last_route
        if question == "say":
            return notice(f"{call_queue.title} {args[0]}")
        if question == "linger":
            self.lingers_until = time.monotonic() + args[0]
            return None
        if question == "read_mapped":
            return shared_files.read_mapped(*args)
        if question.startswith("value_"):
            return self._cluster.values.answer(question, args)
        if question == "debug_prompt":
            return self._prompt(*args)
        if question == "debug_leave":
            return terminal.leave(*args)
        if project and question == "source":
            return _source_of(args[0])
        if project and route and question == "take":
            downloader = self._cluster.downloader
            return downloader.take(self._job, call_queue.title, route.worker, args[0], call_queue.oldest_call_ns)
        if project and question == "arrived":
            call_queue.sender.sent.is_near, is_mirrored = args
            self.mirrored = route if is_mirrored else None
            call_queue.expects_questions = is_mirrored
            given, withheld = project.variables(args[0])
            return given | _debugging_variables(), withheld
        if project and question in project.QUESTIONS:
            return getattr(project, question)(*args)
        raise ValueError(f"an actor cannot ask {question!r} of this process")

    def _prompt(self, prompt: Prompt) -> Reply:
        self._call_queue.expects_questions = True  # One of the actor's own threads can stop between calls.
        if self.is_leaving:
            notice(f"quitting the debugger, since the program is ending: {prompt.title}")
            return Reply("leaving")
        reply = terminal.prompt(prompt)
        if reply.state == "no_terminal" and self.project and self.project.is_embedded:
            return Reply("unreachable")
        return reply

    def on_ended(self, lost: bool) -> None:
        """`lost` says that the actor's worker has gone, or that the client has given up on hearing from it."""
        route, self.mirrored = self.mirrored, None
        if route:
            self._cluster.downloader.collect_later(self._job, self._call_queue.title, route.worker, lost)


def _debugging_variables() -> dict[bytes, bytes | None]:
    """Return the variables that decide where an actor stops. The program's values hold, and never the worker's."""
    return {name: os.environb.get(name) for name in (b"PYTHONBREAKPOINT", POST_MORTEM_VARIABLE.encode())}


def _source_of(file: str) -> list[str]:
    """Return the lines of the main script or of a notebook's cell. The actor cannot have any other file read."""
    is_known = file in linecache.cache or file == getattr(sys.modules["__main__"], "__file__", None)
    return linecache.getlines(file) if is_known else []
