"""An answer that the master sends in parts, over a real connection."""

from concurrent.futures import ThreadPoolExecutor

from remote.master.server import Master
from remote.master.state.long_tasks import STEP
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec, Settings
from remote.resources import UNIT, Resources
from remote.transport.session import Session


def test_long_listings_that_are_asked_for_together_each_arrive_whole(tmp_path):
    master = Master(tmp_path, 0, Settings(host="127.0.0.1"), durable=False)
    ids, counts = [f"j{number}" for number in range(1000)], [1000, 3, STEP, 1000]
    spec = JobSpec("j0", "job", Resources(UNIT), command=Command())
    with ThreadPoolExecutor(1) as threads:
        threads.submit(master.run)
        try:
            with Session.with_master(master.address, master.token) as session:
                session.ask(m.SubmitCommands(spec, [m.Task(job, (b"true",)) for job in ids]), m.Queued)
                answers = list(session.ask_each((m.GetStatus(queued=count) for count in counts), m.Status))
        finally:
            master.stop()
    assert [[job.id for job in answer.cluster.jobs] for answer in answers] == [ids[:count] for count in counts]
