import msgspec
import pytest

from remote.monitor.history import SPAN_S, UsageHistory, sample_of
from remote.monitor.master_connection import CachedAnswer
from remote.monitor.summary import merged_events
from remote.protocol.status import ClusterView, Event, GpuView, Total, WorkerView


def gpu(utilisation, jobs=("job",)):
    return GpuView(0, "uuid", "model", 100, len(jobs), 0, 0, 0, utilisation, None, list(jobs))


def worker(name, *gpus):
    totals = Total(4, 1, 3), Total(len(gpus), 0), Total(100, 100), Total(8, 8)
    return WorkerView(
        name, "host", 1, "ready", "", "", 1, "", "", *totals, 50.0, 30, list(gpus), machine_cpus=64, machine_memory=120
    )


def cluster(*workers, events=()):
    return ClusterView(
        "", None, "", Total(8, 2, 6), Total(1, 0), Total(200, 200), list(workers), [], [], {}, list(events)
    )


def test_it_keeps_an_hour_at_one_step_however_often_it_looks():
    history = UsageHistory()
    for now in range(2 * SPAN_S + 1):
        history.observe(cluster(), now)
    assert [sample.time for sample in history.samples] == list(range(SPAN_S, 2 * SPAN_S + 1, 10))


def test_a_clock_that_is_set_back_leaves_the_samples_in_order():
    history = UsageHistory()
    for now in (100, 110, 120, 105, 115):
        history.observe(cluster(), now)
    assert [sample.time for sample in history.samples] == [100, 105, 115]


def test_a_machines_load_and_memory_count_once_however_many_workers_it_has():
    sample = sample_of(cluster(worker("a", gpu(25)), worker("b")), 0)
    assert (sample.cpu.booked, sample.cpu.used, sample.gpu.used, sample.memory.used) == (6, 32, 0.25, 30)
    assert (sample.cpu.free, sample.memory.free) == (2, 90)


@pytest.mark.parametrize(
    ("readings", "idle_s"),
    [
        ([gpu(0), gpu(1), gpu(0), gpu(0)], 90),
        ([gpu(0), gpu(0)], 0),
        ([gpu(0), gpu(0), gpu(80), gpu(0)], 0),
        ([gpu(0, jobs=())] * 3 + [gpu(0)], 0),
        ([gpu(None)] * 4, 0),
    ],
    ids=["quiet", "not for long", "busy in between", "only just booked", "unmeasured"],
)
def test_a_gpu_is_idle_once_it_has_been_booked_and_quiet_for_a_minute(readings, idle_s):
    history = UsageHistory()
    for step, reading in enumerate(readings):
        history.observe(cluster(worker("a", reading)), now := 30 * step)
    assert history.idle_s(worker("a"), reading, now) == idle_s


def test_a_worker_that_has_gone_is_dead_with_its_cause_until_it_returns_or_a_day_passes():
    history = UsageHistory()
    history.observe(cluster(worker("a"), worker("b")), 0)
    history.observe(cluster(events=[Event(5, "lost", "a", "was silent")]), 10)
    assert [(dead.worker.id, dead.time, dead.cause) for dead in history.dead] == [
        ("a", 5, "was silent"),
        ("b", 10, "the worker on host is gone"),
    ]
    history.observe(cluster(worker("b")), 20)
    assert [dead.worker.id for dead in history.dead] == ["a"]
    history.observe(cluster(worker("b")), 90_000)
    assert not history.dead


def test_a_history_from_before_free_amounts_and_planned_exits_opens_whole(tmp_path):
    total = {"total": 4, "free": 1}
    old = {"hostname": "h", "pid": 1, "state": "ready", "reason": "", "ip": "", "port": 1, "version": "", "python": ""}
    old |= dict.fromkeys(("cpu", "gpu", "memory", "slots"), total) | {"cpu_percent": 0, "memory_used": 0, "cards": []}
    causes = {"a": "the worker on h went away", "b": "the worker on h left after 5 min without a job"}
    stored = {
        "samples": [{"time": 10, "cpu": [4, 3, 2.5], "gpu": [0, 0, 0], "memory": [9, 1, 2]}],
        "dead": [{"worker": old | {"id": name}, "time": 5, "cause": cause} for name, cause in causes.items()],
    }
    (path := tmp_path / "history.json").write_bytes(msgspec.json.encode(stored))
    for _ in range(2):
        (history := UsageHistory()).load(path)
        assert [(sample.time, sample.cpu.booked, sample.cpu.used) for sample in history.samples] == [(10, 3, 2.5)]
        assert [[gone.worker.id for gone in some] for some in (history.dead, history.left)] == [["a"], ["b"]]
        history.save(path)


def test_a_damaged_history_file_costs_only_the_history(tmp_path):
    history, path = UsageHistory(), tmp_path / "history.json"
    history.observe(cluster(), 0)
    history.save(path)
    (whole := UsageHistory()).load(path)
    assert msgspec.to_builtins(whole.samples) == msgspec.to_builtins(history.samples)
    path.write_bytes(path.read_bytes()[:-5])
    (damaged := UsageHistory()).load(path)
    assert damaged.samples == []


def test_events_with_one_cause_fold_and_a_death_among_them_stays_apart():
    ended = [Event(n, "cancelled", f"j{n}", f"A{n} (j{n}) was ended by its client") for n in range(5)]
    runs = merged_events([*ended[:2], Event(2, "lost", "w", "the worker on host went away"), *ended[2:]])
    assert [(run.event.subject, run.count) for run in runs] == [("j4", 3), ("w", 1), ("j1", 2)]


def test_a_costly_answer_is_reused_for_ten_times_its_cost():
    now = 0.0

    def fetch():
        nonlocal now
        now += 0.125
        return now

    cached = CachedAnswer(fetch, lambda: now)
    assert cached.get() == 0.125
    now = 1.25
    assert cached.get() == 0.125
    now = 1.5
    assert cached.get() == 1.625
    cached.expire()
    assert cached.get() == 1.75


def test_the_kind_of_the_event_says_whether_a_worker_left_as_planned():
    history = UsageHistory()
    history.observe(cluster(worker("a"), worker("b")), 0)
    history.observe(cluster(events=[Event(5, "left", "a", "any words"), Event(5, "lost", "b", "any words")]), 10)
    assert [[gone.worker.id for gone in some] for some in (history.left, history.dead)] == [["a"], ["b"]]
