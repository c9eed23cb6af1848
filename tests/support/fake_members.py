"""Stand-in workers and clients, to fill a real master with more machines, cards and jobs than a test could run."""

import random
import threading

from remote.credentials.tokens import Token, new_id
from remote.protocol import messages as m
from remote.protocol.records import MADE_ROOM, Ending, Gpu, GpuLoad, JobSpec, Place, Report, WorkerLoad, WorkerSpec
from remote.resources import GIB, UNIT, Resources
from remote.system.host import Address
from remote.transport.connection import Connection
from remote.transport.event_loop import EventLoop
from remote.transport.session import master_target
from remote.transport.sockets import new_context


class Crowd:
    """A context manager. Its workers report each job as started, and run nothing."""

    def __init__(self, address, token):
        self._address, self._token = Address.parse(address), token
        self._reactor, self._context, self._random = EventLoop(), new_context(), random.Random(1)
        self._thread = threading.Thread(target=self._reactor.run)
        self._lines, self._workers, self._held = [], {}, {}
        self.cards = {}
        """What a card reports, by uuid, in place of a load that follows its bookings."""
        self.endings = {}
        """How jobs end as soon as they start, by id."""

    def __enter__(self):
        self._reactor.every(1, self._beat)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._reactor.stop()
        self._thread.join()
        for line in self._lines:
            line.close()
        self._reactor.close()
        self._context.term()

    def add_worker(self, hostname, cpus=64, gpus=0, model="NVIDIA H100 80GB HBM3", card_gib=80, **more):
        cards = tuple(Gpu(index, f"{hostname}/{index}", model, card_gib * GIB) for index in range(gpus))
        more = {"pid": 1, "port": 1, "key": bytes(32), **more}
        spec = WorkerSpec(new_id(), hostname, cpus * UNIT, 8 * cpus * GIB, 256, cards, **more)

        def join():
            self._held[hostname] = {}
            line = self._dial(self._token, lambda message: self._obey(hostname, line, message))
            self._workers[hostname] = spec, line
            line.send(m.Register(spec, 1))

        self._reactor.post(join)

    def drop_worker(self, hostname):
        self._reactor.post(lambda: self._workers.pop(hostname)[1].close())

    def submit(self, label, count=1, token=None, script="train.py", ending=None, **resources):
        """As a new client. Resources are in the wire's units. Gives the jobs' ids."""
        specs = [
            JobSpec(new_id(), label, Resources(**resources), start_timeout_s=3600, patient=True) for _ in range(count)
        ]
        self.endings.update({spec.id: ending for spec in specs if ending})

        def attach():
            line = self._dial(token or self._token, lambda message: None)
            line.send(m.Attach(new_id(), 1, "login-1", 1, script))
            for spec in specs:
                line.send(m.Submit(spec))

        self._reactor.post(attach)
        return [spec.id for spec in specs]

    def _dial(self, token, on_message):
        target = master_target(self._address, Token.parse(token, "the token"))
        self._lines.append(
            Connection(self._reactor, self._context, target, "the master", on_message, lambda error: None)
        )
        return self._lines[-1]

    def _obey(self, hostname, line, message):
        if isinstance(message, m.Launch):
            job, gpus = message.spec.id, tuple(int(share.uuid.rpartition("/")[2]) for share in message.grant.cards)
            if not (ending := self.endings.get(job)):
                self._held[hostname][job] = message.grant
            line.send(m.Reported(Report(job, message.attempt, Place(1, gpus=gpus), ending, gone=bool(ending))))
        elif isinstance(message, m.Kill):
            self._held[hostname].pop(message.job, None)
            ending = MADE_ROOM if message.preempted else Ending("cancelled", message.why)
            line.send(m.Reported(Report(message.job, message.attempt, None, ending, True)))

    def _beat(self):
        for hostname, (spec, line) in self._workers.items():
            grants = self._held[hostname].values()
            booked = {share.uuid for grant in grants for share in grant.cards}
            cards = tuple(self.cards.get(card.uuid) or self._load(card, card.uuid in booked) for card in spec.cards)
            share = sum(grant.cpu for grant in grants) / spec.cpu * self._random.uniform(0.7, 0.9)
            line.send(m.Heartbeat(WorkerLoad(100 * share, int(spec.memory * (0.05 + share / 2)), cards)))

    def _load(self, card, booked):
        between = self._random.randint
        if booked:
            return GpuLoad(card.uuid, 0, card.memory * between(40, 90) // 100, between(70, 100), between(58, 79))
        return GpuLoad(card.uuid, 0, 0, 0, between(29, 35))
