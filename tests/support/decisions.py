"""Drives the master's decisions with no socket and no clock."""

import itertools

from remote.credentials.tokens import public_key
from remote.master.cluster import Cluster
from remote.master.state.accounts import owner_token
from remote.master.state.cluster_state import Identity, StoredState
from remote.protocol import messages as m
from remote.protocol.records import Ending, Gpu, JobSpec, Place, Report, Settings, WorkerSpec
from remote.resources import GIB, UNIT, Resources, parse_custom
from remote.transport.listener import Peer


def worker_spec(name, cpu=8, gpus=0, gpu_gib=16, model="A100", slots=256, first_index=0, custom=None):
    specs = tuple(Gpu(n, f"{name}/{n}", model, gpu_gib * GIB) for n in range(first_index, first_index + gpus))
    return WorkerSpec(name, name, cpu * UNIT, 64 * GIB, slots, specs, custom=parse_custom(custom or {}, "custom"))


def needs(cpu=0, gpu=0, gpu_gib=0, gib=0, custom=None, **rest):
    rest["custom"] = parse_custom(custom or {}, "custom")
    return Resources(round(cpu * UNIT), round(gpu * UNIT), gpu_gib * GIB, gib * GIB, **rest)


class Rig:
    """A `Cluster`, validated after every step. All that it sends goes through the real encoding."""

    def __init__(self, store=None, blobs=()):
        secret = store.secret() if store else bytes(32)
        stored = store.load() if store else StoredState([], [], [])
        self.wall = 1000.0
        self.cluster = Cluster(Identity(secret, "root"), Settings(), stored, blobs, self.wall)
        self.commit = store.commit if store else lambda writes: None
        self._refs = itertools.count(1)
        self._connections = {}
        self.between_steps = lambda: None
        self.owner = self.connect(owner_token(secret).secret)
        self.settle()

    def connect(self, secret):
        peer = Peer(b"%d" % len(self._connections), public_key(secret))
        self._connections[peer] = connection = Connection(self, peer, secret)
        return connection

    def member(self, user, role="user"):
        return self.connect(self.owner.ask(m.AddToken(user, role)).secret)

    def worker(self, name="w", reports=(), **offer):
        return self.owner.again().register(worker_spec(name, **offer), reports)

    def job(self, job):
        return self.cluster.jobs.get(job)

    def tell(self, peer, message):
        ref = next(self._refs)
        self.cluster.handle(peer, *m.decode(m.encode(message, ref)), self.wall)
        return self.settle().get(ref)

    def settle(self):
        answers, parts = {}, {}
        while self.cluster.long_tasks:
            self.between_steps()
            self.cluster.long_tasks.advance()
        for peer, sent, ref in self.cluster.settle(self.commit):
            ref, message = m.decode(m.encode(sent, ref))
            if isinstance(message, m.StatusPart):
                parts.setdefault(ref, []).append(message)
            elif ref:
                if ref in parts and isinstance(message, m.Status):
                    message.prepend(parts[ref])
                answers[ref] = message
            else:
                self._connections[peer].inbox.append(message)
        self.cluster.validate()
        return answers

    def wait(self, duration_s, *beating):
        for _ in range(round(duration_s * 10)):
            self.stall(0.1)
            for worker in beating:
                worker.ask(m.Heartbeat())

    def stall(self, duration_s, noticed=True):
        self.wall += duration_s
        self.cluster.tick(duration_s if noticed else 0.1, self.wall)
        self.settle()


class Connection:
    def __init__(self, rig, peer, secret):
        self._rig, self.peer, self.secret = rig, peer, secret
        self.inbox = []

    def again(self):
        """Another connection with the same secret."""
        return self._rig.connect(self.secret)

    def ask(self, message):
        return self._rig.tell(self.peer, message)

    def close(self):
        self._rig.cluster.disconnect(self.peer)

    def got(self, kind):
        return [message for message in self.inbox if isinstance(message, kind)]

    def attach(self, client="c", epoch=1):
        assert isinstance(self.ask(m.Attach(client, epoch)), m.Welcome)
        return self

    def submit(self, job, resources=None, **options):
        return self.ask(m.Submit(JobSpec(job, "Actor", resources or needs(cpu=1), **options)))

    def register(self, spec, reports=(), epoch=1):
        self.spec = spec
        assert self.ask(m.Register(spec, epoch, list(reports))) == m.Done()
        return self

    def listen(self, job, attempt=1):
        self.ask(m.Reported(Report(job, attempt, Place(4321, 7000))))

    def end(self, job, attempt=1, cause="finished"):
        self.ask(m.Reported(Report(job, attempt, ending=Ending(cause, "ended"), gone=True)))
