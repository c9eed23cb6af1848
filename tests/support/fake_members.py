"""Stand-in workers and clients, to fill a real master with more machines, GPUs and jobs than a test could run."""

import random
import threading

from remote.credentials.tokens import Token, new_id
from remote.protocol import messages as m
from remote.protocol.records import PREEMPTED, Ending, Gpu, GpuLoad, JobSpec, Place, Report, WorkerLoad, WorkerSpec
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
        self._loop, self._context, self._random = EventLoop(), new_context(), random.Random(1)
        self._thread = threading.Thread(target=self._loop.run)
        self._lines, self._workers, self._held = [], {}, {}
        self.gpus = {}
        """What a GPU reports, by uuid, in place of a load that follows its bookings."""
        self.values = ()
        """The `HeldValues` that each worker reports."""
        self.endings = {}
        """How jobs end as soon as they start, by id."""

    def __enter__(self):
        self._loop.every(1, self._beat)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.stop()
        self._thread.join()
        for connection in self._lines:
            connection.close()
        self._loop.close()
        self._context.term()

    def add_worker(self, hostname, cpus=64, gpus=0, model="NVIDIA H100 80GB HBM3", gpu_gib=80, **more):
        specs = tuple(Gpu(index, f"{hostname}/{index}", model, gpu_gib * GIB) for index in range(gpus))
        more = {"pid": 1, "port": 1, "key": bytes(32), **more}
        spec = WorkerSpec(new_id(), hostname, cpus * UNIT, 8 * cpus * GIB, 256, specs, **more)

        def join():
            self._held[hostname] = {}
            connection = self._dial(self._token, lambda message: self._obey(hostname, connection, message))
            self._workers[hostname] = spec, connection
            connection.send(m.Register(spec, 1))

        self._loop.post(join)

    def drop_worker(self, hostname):
        self._loop.post(lambda: self._workers.pop(hostname)[1].close())

    def submit(self, label, count=1, token=None, script="train.py", ending=None, **resources):
        """As a new client. Resources are in the wire's units. Gives the jobs' ids."""
        specs = [
            JobSpec(new_id(), label, Resources(**resources), start_timeout_s=3600, waits_if_unfit=True)
            for _ in range(count)
        ]
        self.endings.update({spec.id: ending for spec in specs if ending})

        def attach():
            connection = self._dial(token or self._token, lambda message: None)
            connection.send(m.Attach(new_id(), 1, "login-1", 1, script))
            for spec in specs:
                connection.send(m.Submit(spec))

        self._loop.post(attach)
        return [spec.id for spec in specs]

    def _dial(self, token, on_message):
        target = master_target(self._address, Token.parse(token, "the token"))
        self._lines.append(Connection(self._loop, self._context, target, "the master", on_message, lambda error: None))
        return self._lines[-1]

    def _obey(self, hostname, connection, message):
        if isinstance(message, m.Launch):
            job, gpus = message.spec.id, tuple(int(share.uuid.rpartition("/")[2]) for share in message.grant.gpus)
            if not (ending := self.endings.get(job)):
                self._held[hostname][job] = message.grant
            connection.send(m.Reported(Report(job, message.attempt, Place(1, gpus=gpus), ending, gone=bool(ending))))
        elif isinstance(message, m.Kill):
            self._held[hostname].pop(message.job, None)
            ending = PREEMPTED if message.preempted else Ending("cancelled", message.why)
            connection.send(m.Reported(Report(message.job, message.attempt, None, ending, True)))

    def _beat(self):
        for hostname, (spec, connection) in self._workers.items():
            grants = self._held[hostname].values()
            booked = {share.uuid for grant in grants for share in grant.gpus}
            gpus = tuple(self.gpus.get(gpu.uuid) or self._load(gpu, gpu.uuid in booked) for gpu in spec.gpus)
            share = sum(grant.cpu for grant in grants) / spec.cpu * self._random.uniform(0.7, 0.9)
            used = int(spec.memory * (0.05 + share / 2))
            connection.send(m.Heartbeat(WorkerLoad(100 * share, used, gpus, values=self.values)))

    def _load(self, gpu, booked):
        between = self._random.randint
        if booked:
            return GpuLoad(gpu.uuid, 0, gpu.memory * between(40, 90) // 100, between(70, 100), between(58, 79))
        return GpuLoad(gpu.uuid, 0, 0, 0, between(29, 35))
