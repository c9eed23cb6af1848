"""A worker that holds values, and the processes that read them. Only the files, and their bytes, are left out."""

from types import SimpleNamespace

from remote.calls.value_files import Whereabouts
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Principal, WorkerLoad
from remote.worker.value_ledger import ValueEntry
from remote.worker.values.peer_requests import AboutValues
from remote.worker.values.service import ValueService
from tests.simulation.client_io import Loop
from tests.simulation.network import Violation
from tests.simulation.worker import Worker

SIZE = 1 << 20
_USER = Principal("owner", "owner")


class Store:
    """Stands for `ValueStore`, on a disk that takes no time."""

    def __init__(self, loop, folder, ledger):
        self._worker, self.ledger = loop.node, ledger

    def add(self, entry):
        if entry.id not in self.ledger.entries:
            self.ledger.add(entry)
        while spilled := self.ledger.next_to_spill():
            self.ledger.note_spilled(spilled)

    def free(self, value_ids):
        for value_id in filter(self.ledger.entries.get, value_ids):
            self._worker.check_unneeded(self.ledger.entries[value_id], "freed too soon")
            self.ledger.remove(value_id)


class HoldingWorker(Worker):
    def __init__(self, world, spec):
        self.values, self.is_dismissed = None, False
        self.functions = set()
        """The names of the function calls that run here. The master knows nothing of them."""
        super().__init__(world, spec)
        loop, listener = Loop(self), SimpleNamespace(send=lambda end, message: end.send(message))
        loop.soon = loop.post
        on_moved = lambda: self._apply(self.state.stop_awaiting_values)  # noqa: E731
        self.values = ValueService(loop, listener, None, self.state, None, 3 * SIZE, on_moved)
        self.entries = self.state.values.entries

    def check_waits(self):
        pass

    def hold(self, value_id, client, job=""):
        """Say whether the worker takes the value."""
        if not self.state.why_closed:
            self.values.store.add(ValueEntry(value_id, _USER.user, client.id, SIZE, job))
        return not self.state.why_closed

    def check_unneeded(self, entry, symptom):
        """Only a fault excuses the end of a value's last copy while its owner counts on that."""
        client = self.world.owners[entry.client]
        value = client.state.on_worker.get(self.spec.id, {}).get(entry.id)
        is_last = value and len(value.holders) == 1 and not value.is_here
        if is_last and client.alive and not (client.troubled or self.troubled):
            raise Violation(f"{symptom}: {entry.id} of client {client.id} on {self.spec.id}")

    def accept(self, end):
        end.on_frame = lambda frame: self._answer(end, *m.decode(frame))
        end.on_close = lambda: self.values.peers.on_disconnect(end)

    def _answer(self, end, ref, message):
        if isinstance(message, AboutValues):
            end.send(self.values.peers.answer(end, ref, _USER, message), ref)
        else:
            self._serve(end, message)

    def on_message(self, end, ref, message):
        if isinstance(message, m.UnknownClients):
            self.values.peers.free_those_of(message.clients)
        else:
            super().on_message(end, ref, message)

    def _stop(self, attempt, ending):
        was_troubled, self.troubled = self.troubled, self.troubled or self.is_dismissed  # Its actors do end.
        super()._stop(attempt, ending)
        self.troubled = was_troubled

    def _heartbeat(self):
        if self.values:
            self.values.tick(self.state.settings.heartbeat_s, self.functions)
            self.state.sampled(WorkerLoad(values=self.state.values.totals()))
        super()._heartbeat()

    def _apply(self, event, *args):
        super()._apply(event, *args)
        if self.values and self.alive:
            self.values.follow_state()


class Transfer:
    """Stands for `ValueTransfer`. A transfer takes no time, and fails unless both ends are awake and connected."""

    def __init__(self, node):
        self._node = node

    def read(self, spec, value_id, *_):
        worker = self._reach(spec)
        if value_id not in worker.entries:
            raise Refusal("not_found", "the worker no longer has the value")
        worker.values.peers.chunks_read += 1

    def store(self, spec, value_id, *_):
        if not self._reach(spec).hold(value_id, self._node):
            raise Refusal("unavailable", "the worker takes no value")

    def _reach(self, spec):
        worker = self._node.world.worker_with_id(spec.id)
        if not self._node.can_reach(worker) or worker.paused_until > worker.clock.now:
            raise Refusal("unavailable", "the worker does not answer")
        return worker


def reading(worker, job, client, value):
    """The steps of `SharedValues.read`, as a generator that yields wherever other things can happen meanwhile.

    It returns the id of the computation that it has read, or None if the value is being computed again.
    """

    def ask(question, *args):
        yield
        answer = client.cluster.values.answer(question, args)
        yield
        return answer

    found = (yield from ask("value_locate", value.key)) if value.may_change else Whereabouts(value.key, value.size, [])
    if found and found.id not in worker.entries:
        now = yield from ask("value_locate", value.key)
        while now and now.id == found.id and not client.try_to_copy(value.key, found.id):
            now = yield from ask("value_locate", value.key)
        if not (now and now.id == found.id):
            return None
        yield
        if worker.hold(found.id, client, job):
            yield from ask("value_copied", value.key, found.id, worker.spec)
    if found and (not value.may_change or (yield from ask("value_read", value.key, found.id))):
        return found.id
    return None
