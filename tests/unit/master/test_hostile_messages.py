"""Well-typed messages in any order, from anyone, with any values."""

import random
from contextlib import closing

import pytest

from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Interface
from tests.support.decisions import Rig, needs
from tests.support.mutation import any_message

WORDS = ("a", "b", "c", "w", "ann", "root")
MEANINGFUL = [m.Submit] * 4 + [m.Register, m.Reported, m.Attach] * 2 + [m.Heartbeat, m.Cancel, m.Follow, m.Explain]


@pytest.mark.parametrize("seed", range(30))
def test_the_state_stays_valid_and_can_be_listed_stored_and_recovered(seed, tmp_path):
    rng = random.Random(seed)
    words = (*WORDS, *(f"j{n}" for n in range(seed)))
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store, blobs={"0" * 64})
        worker, ann = rig.worker(gpus=2), rig.member("ann").attach("ann")
        ann.submit("a", needs(gpu=1), interface=Interface(max_restarts=5))
        peers = [worker, ann, rig.owner.again().attach("root"), rig.member("node", "worker")]
        for _ in range(300):
            peer, roll = rng.choice(peers[-6:]), rng.random()
            if roll < 0.03:
                peers.append(rng.choice(peers).again())
            elif roll < 0.04 and (launches := peer.got(m.Launch)):
                peers.append(rig.connect(launches[-1].secret))
            elif roll < 0.05:
                peer.close()
            elif roll < 0.08:
                rig.wait(0.3)
            else:
                assert peer.ask(any_message(rng, rng.choice(MEANINGFUL) if roll < 0.7 else None, words))
        listed = rig.owner.ask(m.GetStatus()).cluster
        recovered = Rig(store).owner.ask(m.GetStatus()).cluster
        assert {job.id: job.state for job in recovered.jobs} == {job.id: job.state for job in listed.jobs}
        for after, before in ((recovered.cpu, listed.cpu), (recovered.gpu, listed.gpu)):
            assert (after.total, after.booked) == (before.total, before.booked)
        rig.cluster.close()
        rig.settle()
        assert store.load().workers == []
        assert all(job.spec.command and job.state == "queued" for job in rig.cluster.jobs.live())  # for the next master
