import contextlib
import io
from types import SimpleNamespace as Fake

from remote.batch.drop.fetcher import ResultFetcher
from remote.protocol import messages as m
from remote.protocol.records import Settings
from remote.transport.connection import TransportError


def test_output_comes_from_every_machine_that_the_job_ran_on_and_a_silent_one_is_passed_over():
    logs = {"first": b"1a 1b ", "idle": b"", "last": b"3a 3b"}

    def session(name):
        if name not in logs:
            raise TransportError("no answer")
        return Fake(ask=lambda read, _: m.Log("job", [(1, logs[name][read.offset :])], len(logs[name]), final=True))

    workers = [Fake(id=name, storage=name) for name in ("last", "silent", "idle", "first")]
    master = Fake(
        ask=lambda *_: Fake(workers=workers),
        worker=lambda worker, _: contextlib.nullcontext(session(worker.id)),
        welcome=Fake(settings=Settings()),
    )
    stored = [
        (name, m.Log("job", [(1, data)], 3)) for name, data in (("first", b"1a "), ("gone", b"2a "), ("last", b"3a "))
    ]
    fetcher, output = ResultFetcher(master, Fake(stored=lambda _: stored)), io.BytesIO()
    fetcher.write_earlier_logs("job", "last", output)
    assert fetcher.write_log("job", "last", session("last"), output)
    assert (output.getvalue(), fetcher.unreachable) == (b"1a 1b 2a 3a 3b", {"silent"})
