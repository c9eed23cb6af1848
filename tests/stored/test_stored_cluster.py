"""The release's master has crashed, and today's is started in its home. See release_80cd10b/make_samples.py."""

import json

import pytest

from tests.stored import release
from tests.support import batch
from tests.support.drop import Drop, record_of
from tests.support.machine import Machine
from tests.support.ports import free_port
from tests.support.web import Visitor

JOBS = release.listed()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    machine, port = Machine(tmp_path_factory.mktemp("stored")), free_port()
    release.move_cluster(machine.home, port)
    try:
        machine.start("--cpu_num", 4, "--worker_timeout", "10m", port=port, monitor=True)
        yield machine
    finally:
        machine.close()


def id_of(name):
    return JOBS[name]["id"]


def test_ended_and_running_jobs_are_listed_as_they_were(cluster):
    listed = batch.listed(cluster)
    for name in ("wrote", "failed", "cancelled", "Summer", "done.in"):
        release.assert_kept(JOBS[name], listed[id_of(name)], name)
    release.assert_kept(JOBS["on-card"] | {"reason": listed[id_of("on-card")]["reason"]}, listed[id_of("on-card")])


def test_queued_commands_run_with_their_files_and_variables(cluster):
    cluster.xparl("wait", id_of("after"))
    assert cluster.xparl("logs", id_of("queued")).stdout == "shipped\ngiven\n"
    assert cluster.xparl("logs", id_of("after")).stdout == "inherited\n/\n"


def test_a_jobs_log_and_files_are_served(cluster, tmp_path):
    ann = {"XPARL_TOKEN": release.read("ann/tokens/sample_9006").decode()}
    assert cluster.xparl("logs", id_of("wrote"), env=ann).stdout == "out\nerr\n"
    assert cluster.xparl("logs", id_of("failed")).stdout == "attempt 1\nattempt 2\n"
    cluster.xparl("fetch", id_of("wrote"), env=ann, cwd=tmp_path)
    assert batch.files_in(tmp_path) == {f"{id_of('wrote')}/deep/result.txt": b"SHIPPED\n"}


def test_tokens_hold_and_a_revoked_one_does_not(cluster):
    assert cluster.token() == release.read("home/tokens/sample_9006").decode().strip()
    holders = json.loads(cluster.xparl("token", "list", "--json").stdout)
    assert {holder["name"]: holder["role"] for holder in holders} == {"olga": "owner", "ann": "user", "node": "worker"}
    worker, revoked = (release.read(f"{name}.token").decode() for name in ("worker", "revoked"))
    assert cluster.xparl("token", env={"XPARL_TOKEN": worker}).stdout.strip() == worker
    assert "wrong token" in cluster.xparl("token", env={"XPARL_TOKEN": revoked}, check=False).stderr


def test_a_saved_login_finds_the_cluster(cluster, machine):
    port = cluster.address.rpartition(":")[2]
    token = release.copy("ann/tokens/sample_9006", machine.home / f"tokens/{release.HOST}_{port}")
    (machine.home / "login").write_bytes(release.read("ann/login").replace(b"9006", port.encode()))
    assert machine.xparl("token").stdout == token.read_text()


def test_the_monitor_takes_an_old_key_and_shows_its_history(cluster):
    visitor = Visitor(f"{Visitor.of(cluster).url.rpartition('key=')[0]}key={release.read('monitor.key').decode()}")
    assert visitor.get("/ui/whoami")["user"] == "ann"
    overview, stored = visitor.get("/ui/overview"), json.loads(release.read(f"{release.STATE}/history.json"))
    for old, shown in zip(stored["samples"], overview["history"]["samples"][:2], strict=True):
        assert all(shown[kind][:3] == old[kind] for kind in ("cpu", "gpu", "memory"))
    (dead,) = stored["dead"]
    (row,) = (row for row in overview["workers"] if row["id"] == dead["worker"]["id"])
    release.assert_kept(dead["worker"] | {"state": "dead", "reason": dead["cause"], "cards": []}, row)


def test_a_watcher_takes_over_a_drop_folder(cluster):
    drop = Drop(cluster)
    release.copy("drop", drop.root)
    (log,) = cluster.home.glob(f"hosts/*/*/jobs/{id_of('late.in')}/log.0")
    log.write_bytes(log.read_bytes().replace(b"early", b"wrong"))  # so that only the watcher's own copy has it
    (spool,) = drop.root.glob(".xparl/output/*")
    spool.write_bytes(release.moved(spool.read_bytes(), log.parents[2]))
    drop.put("ann/done.in", "changed")
    drop.watch("--", "sh", "{}")
    result = drop.result("ann/late.out")
    assert (result["stdout.txt"], result["table.txt"], result["exitstatus"]) == ("early\nlate\n", "late\n", "0\n")
    assert record_of(result)["job"]["id"] == id_of("late.in")
    drop.until_said("done.in has changed since its result was made")
    drop.kill()
    assert len(drop.jobs("done.in")) == len(drop.jobs("late.in")) == 1


def test_a_detached_actor_restarts_with_its_class_and_arguments(cluster):
    if not release.IS_ITS_PYTHON:
        cluster.xparl("wait", id_of("keeper"), check=False)
        assert "version mismatch: the client runs Python 3.11" in batch.listed(cluster)[id_of("keeper")]["reason"]
        return
    release.run_program(
        cluster,
        f"""
        remote.connect("{cluster.address}")
        keeper = remote.get_actor("keeper")
        assert keeper.greet() == "base 6" and list(keeper.stream()) == [0, 1, 2]
        assert remote.info(keeper).restarts == 1
        check_arrays(keeper.arrays)
        check_given(*keeper.evaluate("error, info, result, names"))
        assert keeper.evaluate("tables") == tables()
        for expression, value in [
            ("__import__('os').environ['SEED']", "1"),
            ("function(2), closure(1), by_chance()", (6, 6, ("remote", 10))),
            ("function.__code__.co_filename", "/tmp/xparl-sample/project/main.py"),
            ("repr(point), colour.name", ("Point(x=1, y=2)", "RED")),
            ("instances[0].predict(4), instances[1].right, instances[2].add(1), instances[3].add(1)", (8, 2, 4, 6)),
            ("isinstance(instances[0], Model), isinstance(instances[3], Doubler)", (True, True)),
            ("Model(5).predict(2), Counter(1).add(1), Doubler(1).add(1)", (10, 2, 3)),
            ("counter.add(0), length('abc')", (10, 3)),
        ]:
            assert (found := keeper.evaluate(expression)) == value, (expression, found)
        """,
    )


def test_saved_handles_reach_their_restarted_actor(cluster):
    release.run_program(
        cluster,
        f"""
        remote.connect("{cluster.address}")
        for handles in load("handles.pickle"), load("handles.cloudpickle"), run("handles").state:
            counter, length = handles["counter"], handles["length"]
            assert "{id_of("counter")}" in repr(counter) and isinstance(counter, library.Counter)
            try:
                assert (counter.add(0), length("abc")) == (10, 3)
                assert {release.IS_ITS_PYTHON}
            except (remote.exceptions.RemoteError, remote.exceptions.ClusterError) as error:
                assert not {release.IS_ITS_PYTHON} and "version mismatch" in str(error), error
        """,
    )


def test_iterate_knows_its_data_and_goes_on(cluster):
    release.run_program(
        cluster,
        f"""
        remote.connect("{cluster.address}")
        for kind in ("array", "objects", "table", "parquet"):
            result = run(kind, kind, rounds=3, state=100)
            assert (result.state, result.rounds) == (12, 3), kind
        """,
    )


def test_iterate_knows_its_tensors(cluster):
    pytest.importorskip("torch")
    source = f"remote.connect('{cluster.address}'); assert run('tensors', 'tensors', state=100).state == 8"
    release.run_program(cluster, source)


def test_a_checkpoints_state_loads_whole_and_its_code_only_on_its_python(cluster):
    release.run_program(
        cluster,
        f"""
        remote.connect("{cluster.address}")
        state = run("state").state
        check_arrays(state["arrays"])
        check_instances(state["instances"])
        check_given(**state)
        assert (state["tables"], state["point"], state["colour"]) == (tables(), Point(1, 2), Colour.RED)
        assert (state["function"], state["classes"]) == (triple, [Model, library.Counter])
        try:
            assert run("code").state(1) == 4 and {release.IS_ITS_PYTHON}
        except ValueError as error:
            assert not {release.IS_ITS_PYTHON} and "holds code for Python 3.11" in str(error), error
        """,
    )
