import select
from contextlib import closing
from types import SimpleNamespace

from remote.job_protocol import messages as job_messages
from remote.protocol.records import WorkerSpec
from remote.transport.event_loop import EventLoop
from remote.worker.value_ledger import ValueLedger
from remote.worker.values.job_requests import JobValueRequests
from remote.worker.values.store import ValueStore


def test_one_job_fetches_a_value_and_the_next_takes_over_if_it_dies(tmp_path):
    def ask(user):
        ours, theirs = job_messages.pair()
        requests.handle(SimpleNamespace(user=user), job_messages.OpenValue("value"), [theirs.detach()])
        return ours

    with closing(EventLoop()) as loop:
        store = ValueStore(loop, tmp_path, ValueLedger())
        requests = JobValueRequests(loop, store, WorkerSpec("worker", "host", 0, 0, 1, ()), str)
        with ask("ann") as first, ask("ann") as second, ask("bob") as stranger:
            assert job_messages.receive(first) == job_messages.receive(stranger) == job_messages.FetchValue()
            assert not select.select([second], [], [], 0)[0]
            first.close()
            loop.step(0)
            assert job_messages.receive(second) == job_messages.FetchValue()
        loop.step(0)
        assert not requests._fetching
