"""What the master's listings say: what is free, who is next, who blocks whom, what happened, and to whom."""

from contextlib import closing

import pytest

from remote.master.state.event_file import EventFile
from remote.master.state.events import Events
from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Command, Ending, GpuLoad, Group, HeldValues, JobSpec, Report, WorkerLoad
from remote.protocol.status import Event, FunctionView, Total, ValuesView
from tests.support.decisions import Rig, needs


def status(connection):
    return connection.ask(m.FULL_STATUS).cluster


def submit(connection, job, resources=None, item=b"", **command):
    spec = JobSpec(job, "sweep", resources or needs(cpu=1), command=Command(**command))
    assert isinstance(connection.ask(m.SubmitCommands(spec, [m.Task(job, (b"run",), item)])), m.Queued)


def test_nothing_is_free_on_a_lost_gpu_or_on_a_worker_that_drains_or_is_away():
    rig = Rig()
    ready, _, away = (rig.worker(name, cpu=4, gpus=2) for name in ("ready", "draining", "away"))
    submit(rig.owner, "job", needs(cpu=1, host="draining"))
    ready.ask(m.Heartbeat(WorkerLoad(gpus=(GpuLoad("ready/1", silent=True),))))
    rig.owner.ask(m.Drain("draining", True))
    away.close()
    view = status(rig.owner)
    assert (view.cpu, view.gpu, view.memory.free * 3) == (Total(12, 4, 1), Total(6, 1, 0), view.memory.total)
    assert [worker.cpu for worker in view.workers] == [Total(4, 4, 0), Total(4, 0, 1), Total(4, 0, 0)]
    assert [gpu.lost for gpu in view.workers[0].gpus] == [False, True]


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"resources": needs(cpu=1, priority="low")}, "and jobs of higher priority go first"),
        ({"after": ("running",)}, "takes no turn"),
        ({"resources": needs(cpu=99)}, "takes no turn"),
        ({"resources": needs(cpu=1, host="draining")}, "takes no turn"),
        ({"resources": needs(gpu=1)}, "takes no turn"),
    ],
    ids=["low", "after", "too large", "draining", "lost GPU"],
)
def test_next_is_the_user_whose_job_does_start_next(options, place):
    rig = Rig()
    worker, ann, bob = rig.worker(cpu=1, gpus=1), rig.member("ann"), rig.member("bob")
    worker.ask(m.Heartbeat(WorkerLoad(gpus=(GpuLoad("w/0", silent=True),))))
    other = rig.worker("draining")
    rig.owner.ask(m.Drain("draining", True))
    submit(ann, "running")
    rig.wait(1, worker, other)
    submit(bob, "held", **options)
    submit(ann, "huge", needs(cpu=99))
    submit(ann, "next")
    assert [share.user for share in status(bob).shares if share.next] == ["ann"]
    assert ann.ask(m.Explain("next")).place == "is number 1 of ann's 2 waiting job(s), and ann goes next"
    assert place in bob.ask(m.Explain("held")).place
    worker.end("running", cause="crashed")
    assert list(rig.cluster.jobs.running) == ["next"]


@pytest.mark.parametrize(
    ("wanted", "size", "blamed"),
    [
        (needs(cpu=1, gib=40), 1, {"memory"}),
        (needs(cpu=7, gib=1), 1, {"cpu", "gpu"}),
        (needs(cpu=1, gpu=1, gpu_model="A100"), 1, {"gpu"}),
        (needs(cpu=1, gpu=1, gpu_model="A100"), 2, {"gpu"}),
        (needs(cpu=1, gib=20, host="w"), 2, {"memory"}),
    ],
)
def test_a_reason_names_only_the_jobs_that_hold_what_is_short(wanted, size, blamed):
    rig = Rig()
    worker, client = rig.worker(gpus=size + 1), rig.owner.again().attach()
    held = {"cpu": needs(cpu=2), "memory": needs(gib=40), "gpu": needs(cpu=1, gpu=size), "lost": needs(gpu=1)}
    for job, resources in held.items():
        submit(rig.owner, job, resources)
    worker.ask(m.Heartbeat(WorkerLoad(gpus=(GpuLoad(f"w/{size}", silent=True),))))
    for rank in range(size):
        client.submit(f"rank{rank}", wanted, group=Group("g", size, rank) if size > 1 else None)
    reason = rig.owner.ask(m.Explain("rank0")).job.reason
    assert {job for job in held if f"({job})" in reason} == blamed


@pytest.mark.parametrize(("failed", "kind"), [(False, "left"), (True, "lost")])
def test_a_planned_exit_is_no_death(failed, kind):
    rig = Rig()
    rig.worker().ask(m.Leave("went for a reason", failed))
    assert status(rig.owner).events[-1].kind == kind


@pytest.mark.parametrize("text", ["failed in its constructor", "could not be started on w", "could not be started"])
def test_only_its_user_and_the_owner_see_a_jobs_item_and_the_error_in_its_ending(text):
    rig = Rig()
    worker, ann, bob = rig.worker(), rig.member("ann"), rig.member("bob")
    submit(ann, "job", item=b"--key private", retries=1)
    for attempt in (1, 2):
        worker.ask(m.Reported(Report("job", attempt, ending=Ending("crashed", f"{text}: E: a\nsecret"), gone=True)))
    for question in (m.FULL_STATUS, m.Explain("job"), m.GetJobs(["job"])):
        for word in ("private", "secret"):
            assert [word in str(who.ask(question)) for who in (ann, rig.owner, bob)] == [True, True, False]
    assert [event.text for event in status(bob).events[1:]] == [f"sweep (job) {text}"] * 2
    assert "secret" in status(ann).events[-1].text


def test_a_rerun_names_its_original_over_a_restart(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        submit(rig.owner, "first")
        rig.owner.ask(m.Cancel("first"))
        rig.owner.ask(m.Rerun([("first", "copy")]))
        for master in (rig, Rig(store)):
            reruns = [(job.id, job.rerun_of, job.rerun_as) for job in status(master.owner).jobs]
            assert reruns == [("copy", "first", None), ("first", None, "copy")]


def test_a_sweep_pushes_out_no_other_event_and_is_counted_whole_over_a_restart(tmp_path):
    events, path = Events(), tmp_path / "events.json"
    file = EventFile(events, path)
    events.add(Event(0, "lost", "w", "the worker on w went away"))
    events.add(Event(0, "failed", "one", "Learner (one) exited with code 1"))
    for number in range(1000):
        events.add(Event(number, "failed", f"a{number}", f"sweep (a{number}) was killed for using {number} MiB"))
        events.add(Event(number, "cancelled", f"b{number}", f"name{number} (b{number}) was cancelled"))
    file.close()
    EventFile(restored := Events(), path)
    assert list(restored) == list(events) and len(list(events)) < 200
    assert [event.subject for event in restored][:2] == ["w", "one"]
    assert sum(event.count for event in restored if event.text.startswith("sweep")) == 1000
    path.write_bytes(path.read_bytes()[:-5])
    EventFile(damaged := Events(), path)
    assert not list(damaged)


def test_values_are_summed_for_each_program_and_for_each_worker():
    rig = Rig()
    first, second = rig.worker("first"), rig.worker("second")
    for name in ("one", "two", "none"):
        rig.owner.again().attach(name)
    first.ask(m.Heartbeat(WorkerLoad(values=(HeldValues("one", 1, 10, 0), HeldValues("two", 2, 20, 200)))))
    second.ask(m.Heartbeat(WorkerLoad(values=(HeldValues("one", 4, 40, 400),))))
    view = status(rig.member("bob"))
    assert [client.values for client in view.clients] == [ValuesView(5, 50, 400), ValuesView(2, 20, 200), ValuesView()]
    assert [worker.values for worker in view.workers] == [ValuesView(3, 30, 200), ValuesView(4, 40, 400)]


def test_only_its_user_and_the_owner_see_a_programs_functions_and_only_if_they_ask():
    rig = Rig()
    ann, bob, train = rig.member("ann"), rig.member("bob"), FunctionView("train", 1, 2, 3, 4, 5, 6.0, 0.5, 1.0)
    assert isinstance(ann.ask(m.ReportFunctions([train])), m.Refused)
    assert isinstance(ann.attach().ask(m.ReportFunctions([train])), m.Done)
    assert [status(who).clients[0].functions for who in (ann, rig.owner, bob)] == [[train], [train], []]
    assert ann.ask(m.GetStatus()).cluster.clients[0].functions == []
