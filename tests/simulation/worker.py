"""The real `WorkerState`, with simulated processes that are checked against the machine's hardware."""

import math
from collections import Counter

from remote.protocol import messages as m
from remote.protocol.records import Ending, Place
from remote.resources import UNIT
from remote.worker.state import AdmitKeys, Exit, Start, Stop, TellToAttach, WorkerState
from tests.simulation.actor import Actor
from tests.simulation.network import Dialler, Violation


class Worker(Dialler):
    def __init__(self, world, spec):
        super().__init__(world)
        self.spec = spec
        self.state = WorkerState(spec, world.settings)
        self.processes = {}
        """The grant of each attempt that is really alive."""
        self.actors = {}
        self._watches = {}
        """The attempt that each client's connection watches, by job."""
        self._ended = set()
        self._held = {}
        """Launches that wait for low jobs to be gone."""
        self._heartbeat()

    def on_open(self):
        self._apply(self.state.connected)

    def on_message(self, end, ref, message):
        self._apply(self.state.handle, message)

    def on_close(self, end):
        super().on_close(end)
        self._apply(self.state.disconnected)

    def accept(self, end):
        """A client's connection, over which it hears of deaths and kills actors without the master."""
        end.on_frame = lambda frame: self._serve(end, m.decode(frame)[1])
        end.on_close = lambda: None

    def _serve(self, end, message):
        match message:
            case m.Watch(job, attempt):
                self._watches.setdefault(job, {})[end] = attempt
                self._tell_watchers((job, attempt))
            case m.Unwatch(job):
                self._watches.get(job, {}).pop(end, None)
            case m.Kill():
                self._apply(self.state.handle, message)

    def _tell_watchers(self, attempt):
        report = self.state.report_of(attempt)
        for end, watched in self._watches.get(attempt[0], {}).items():
            if report and report.ending and watched == attempt[1] and end in self.ends:
                end.send(m.Reported(report))

    def leave(self):
        self._apply(self.state.leave, "was stopped")

    def _heartbeat(self):
        self.later(self.state.settings.heartbeat_s, self._heartbeat)
        self.state.tick(self.state.settings.heartbeat_s)
        clients = {self.world.jobs[job].client for job, _ in self.processes}
        self._apply(self.state.heartbeat, sorted(client.id for client in clients if client.alive))

    def _apply(self, event, *args):
        event(*args)
        for action in self.state.take():
            match action:
                case Start(launch):
                    self._held[launch.spec.id, launch.attempt] = launch
                    self._start_unblocked()
                case Stop(attempt, ending):
                    self._stop(attempt, ending)
                case TellToAttach(attempt):
                    self._tell_to_attach(attempt)
                case Exit():
                    self.world.end_worker(self)
                case AdmitKeys():
                    pass
                case _:
                    self.send(action)

    def _tell_to_attach(self, attempt):
        raise Violation(f"told to attach, though nobody is blocked: {attempt}")

    def _start_unblocked(self):
        for attempt, launch in list(self._held.items()):
            if attempt not in self._ended and not any(job in launch.preempts for job, _ in self.processes):
                self._start(attempt, self._held.pop(attempt).grant)

    def _start(self, attempt, grant):
        job = attempt[0]
        starts = self.world.starts.setdefault(attempt, [])
        # A master that lost a committed grant cannot know where it went, but that worker still does.
        if self.spec.id in starts or (starts and job not in self.world.disk.forgotten_jobs):
            raise Violation(f"attempt started twice: {attempt} on {starts}, and now on {self.spec.id}")
        if any(other == job for other, _ in self.processes):
            raise Violation(f"attempts overlap: two of {job} on {self.spec.id}")
        command = self.world.jobs[job].spec.command
        if early := command and set(command.after) - self.world.finished:
            raise Violation(f"started too early: {job}, before {sorted(early)} had succeeded")
        self._check_name(job)
        starts.append(self.spec.id)
        self.processes[attempt] = grant
        self._check_hardware()
        self.later(self.clock.between(0, 0.1), self._listen, attempt)
        if (life_s := self.world.jobs[job].life_s) < math.inf:
            ending = Ending(self.clock.random.choice(["finished", "finished", "crashed"]), "ended by itself")
            self.later(self.clock.between(0, life_s), self._end, attempt, ending)

    def _check_name(self, job):
        """No two actors of one name run at once, unless the master has had to give up on one of them."""
        jobs, forgotten = self.world.jobs, self.world.disk.forgotten_jobs
        if not jobs[job].spec.name or self.troubled or job in forgotten:
            return
        for worker in self.world.workers.values():
            for other, _ in worker.processes if worker.alive and not worker.troubled else ():
                if jobs[other].spec.name == jobs[job].spec.name and other not in forgotten:
                    raise Violation(f"name held twice: by {other} on {worker.spec.id}, and by {job}")

    def _check_hardware(self):
        spec, grants = self.spec, self.processes.values()
        for gpu in spec.gpus:
            here = [(grant.priority, share) for grant in grants for share in grant.gpus if share.uuid == gpu.uuid]
            shares = [share for priority, share in here if priority != "low"]
            lows = [share for priority, share in here if priority == "low"]
            if lows and any(priority == "normal" for priority, _ in here):
                raise Violation(f"a low job beside a normal one: GPU {gpu.uuid}, among {self.processes}")
            if (
                max(sum(share.gpu for share in layer) for layer in (shares, lows)) > UNIT
                or sum(share.memory for share in shares) > gpu.memory
                or sum(share.expected for _, share in here) > gpu.memory
            ):
                raise Violation(f"granted twice: GPU {gpu.uuid}, among {self.processes}")
        cpu, memory = sum(grant.cpu for grant in grants), sum(grant.memory for grant in grants)
        if len(grants) > spec.slots or cpu > spec.cpu or memory > spec.memory:
            raise Violation(f"granted twice: CPUs, memory or slots, among {self.processes}")
        left = Counter(dict(spec.custom))
        for job, _ in self.processes:  # A process uses what its job asked for, whatever the grant says.
            left.subtract(dict(self.world.jobs[job].spec.resources.custom))
        if overbooked := -left:
            raise Violation(f"granted twice: {list(overbooked)}, among {self.processes}")

    def _stop(self, attempt, ending):
        job = self.world.jobs[attempt[0]]
        excused = self.troubled or job.client.troubled or job.unwanted or attempt[0] in self.world.disk.forgotten_jobs
        if successor := self.world.jobs.get(ending.text.partition("was replaced by actor ")[2]):
            may_replace = successor.spec.if_exists == "replace" or attempt in self._ended
            excused = excused or (may_replace and successor.spec.name == job.spec.name)
        if not (excused or (ending.cause == "preempted" and job.spec.resources.priority == "low")):
            raise Violation(f"healthy actor lost: {attempt} {ending.text}")
        self.later(self.clock.between(0, 0.1), self._end, attempt, ending)

    def _listen(self, attempt):
        if attempt not in self._ended:
            self.actors[attempt] = Actor(self, attempt, lambda: self._end(attempt, Ending("finished", "was stopped")))
            self._apply(self.state.listening, attempt, Place(1, silence_s=self.world.silence_s))

    def _end(self, attempt, ending):
        if attempt not in self._ended:
            self._ended.add(attempt)
            if ending.cause == "finished":
                self.world.finished.add(attempt[0])
            if attempt in self.actors:
                self.actors.pop(attempt).exit()
            self._apply(self.state.ended, attempt, ending)
            self._tell_watchers(attempt)
            self.later(self.clock.between(0, 0.3), self._gone, attempt)

    def _gone(self, attempt):
        if not self._held.pop(attempt, None):
            del self.processes[attempt]
        self._start_unblocked()
        self._apply(self.state.gone, attempt)
        self._tell_watchers(attempt)
