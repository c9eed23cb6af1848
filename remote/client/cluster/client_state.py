"""The state of one client: its attachment to the master, and the actors that it knows. It hands events on to them."""

from __future__ import annotations

from remote.client.cluster import actions as a
from remote.client.cluster import phases
from remote.client.cluster.actor_state import ActorState
from remote.client.cluster.attachment import Attachment
from remote.client.cluster.lending_state import LendingState
from remote.exceptions import ClusterError
from remote.protocol import messages as m


class ClientState:
    """`master_can_return` is false for an embedded cluster, whose master is never started again."""

    def __init__(self, master: Attachment, master_can_return: bool, lending: LendingState | None = None) -> None:
        self.lending = lending or LendingState(master, in_job=False, is_actor=False)
        self.master, self._master_can_return = master, master_can_return
        self.actors: dict[str, ActorState] = {}
        self._sent_blobs: set[tuple[str, ...]] = set()
        self._with_new_blobs: dict[tuple[str, ...], list[ActorState]] = {}
        """The master turns requests back until it has their blobs. The first goes alone, so they keep their order."""
        self.error = ""
        """Why this client can never reach its master again."""

    def add(self, actor: ActorState) -> None:
        self.actors[actor.job] = actor
        if self.error:
            actor.cluster_gone(self.error)
            return
        if actor.blobs and actor.blobs not in self._sent_blobs:
            earlier = self._with_new_blobs.setdefault(actor.blobs, [])
            actor.is_held_back = bool(earlier)
            earlier.append(actor)
        actor.submit()

    def _submit_held_back(self) -> None:
        for blobs, (first, *later) in list(self._with_new_blobs.items()):
            if not isinstance(first.phase, phases.Submitting):
                del self._with_new_blobs[blobs]
                self._sent_blobs.add(blobs)
                for actor in later:
                    actor.is_held_back = False
                    actor.submit()

    def ask(self, question: m.Message, on_answer: a.OnAnswer) -> None:
        if self.error:
            on_answer(ClusterError(self.error))
        else:
            self.master.ask(question, on_answer)

    def connecting(self) -> None:
        """A connection to the master is being made. It delivers what is sent now once it is open."""
        self.master.greet(self._attach_answered)

    def _attach_answered(self, answer: m.Message | ClusterError) -> None:
        if isinstance(answer, m.Refused):
            self.give_up(answer.text)
        elif isinstance(answer, m.Welcome):
            self.master.welcomed(answer)
            for actor in self.actors.values():
                actor.attached()
            self.master.repeat_requests()
            self.lending.attached()

    def handle(self, message: m.Message) -> None:
        match message:
            case m.JobUpdate() | m.Declined() | m.NeedBlobs() | m.Existing() if message.job in self.actors:
                self.actors[message.job].handle(message)
                self._submit_held_back()
            case m.ReportActivity() | m.Resume():
                self.lending.handle(message)
            case m.Closing():
                self.give_up(f"the cluster at {self.master.address} was stopped")
            case m.Refused() if message.fatal:
                self.give_up(message.text)

    def disconnected(self, lasting_error: str) -> None:
        """`lasting_error` is empty unless connecting again would be of no use, as with a revoked token."""
        if not self._master_can_return:
            self.give_up("the embedded cluster has died")
        elif lasting_error:
            self.give_up(lasting_error)
        else:
            self.master.dial()

    def tick(self, elapsed_s: float) -> bool:
        """Returns whether some timeout is running. If none is, no tick is needed until after the next event."""
        self.master.warned_s += elapsed_s
        is_needed = self.lending.is_claiming or any(actor.needs_master for actor in self.actors.values())
        is_waiting = not self.error and self.master.count_silence(elapsed_s, is_needed)
        for actor in self.actors.values():
            actor.tick(elapsed_s)
        self._submit_held_back()
        self.lending.tick(elapsed_s)
        return is_waiting or any(actor.has_timeout for actor in self.actors.values())

    def give_up(self, why: str) -> None:
        self.error = self.error or why
        self.master.give_up(self.error)
        self.lending.give_up()
        for actor in self.actors.values():
            actor.cluster_gone(self.error)

    def close(self, why: str) -> None:
        """No event follows this one, so no call may be left to wait for its last replies."""
        self.give_up(why)
        for actor in self.actors.values():
            actor.connection_broke(why)
