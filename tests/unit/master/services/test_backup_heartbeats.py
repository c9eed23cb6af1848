from remote.protocol import messages as m
from remote.protocol.records import WorkerLoad
from tests.support.decisions import Rig

BEAT = m.Heartbeat(WorkerLoad(trouble="is held up"), backup_for="w")


def test_only_the_workers_own_token_can_send_its_backup_heartbeats_and_it_gets_no_job_meanwhile():
    rig = Rig()
    worker, client = rig.worker(), rig.owner.attach()
    client.submit("a")
    for stranger in (rig.member("ann"), rig.member("node", "worker"), rig.connect(worker.got(m.Launch)[0].secret)):
        assert isinstance(stranger.ask(BEAT), m.Refused)
    backup_heartbeat = worker.again()
    for _ in range(3):
        assert backup_heartbeat.ask(BEAT) == m.Done()
        rig.wait(5)
    client.submit("b")
    assert (rig.job("a").state, rig.job("b").state) == ("running", "queued")
    worker.ask(m.Heartbeat(WorkerLoad()))
    assert rig.job("b").state == "running"
