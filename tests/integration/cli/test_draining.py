from tests.support import batch
from tests.support.waiting import until_gone


def test_draining_and_an_idle_timeout_from_the_command_line(machine):
    machine.start("--cpu_num", 0)
    (held,) = batch.submit(machine, "--", "sh", "-c", batch.HELD, machine.project / "go")
    machine.xparl("connect", "--cpu_num", 2, "--idle_timeout", "1s")
    (worker,) = machine.daemons("worker")
    name = machine.status()["workers"][0]["id"]
    assert "is draining; 1 job(s) still run there" in machine.xparl("drain", name).stdout
    (waiting,) = batch.submit(machine, "--", "true")
    assert "is draining" in machine.xparl("explain", waiting).stdout
    assert "takes jobs" in machine.xparl("resume", name).stdout
    (machine.project / "go").touch()
    machine.xparl("wait", held, waiting)
    until_gone([worker])
    assert "left after 1 s without a job" in machine.status()["events"][-1]["text"]
