"""Files that nobody has fetched stay, are shown, and go only on request."""

import contextlib
import os
from pathlib import Path

import pytest

import remote
from tests.support.batch import files_in
from tests.support.commands import Commands
from tests.support.machine import Machine
from tests.support.refusal import refusal
from tests.support.waiting import until, until_gone

WRITER = """
    import os, signal, sys, remote

    @remote.remote_class(private_folder=True)
    class Writer:
        def write(self):
            with open("weights", "w") as file:
                file.write("12345")

    remote.connect(cpu_num=1, gpu_num=0)
    writer = Writer()
    writer.write()
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
"""


@remote.remote_class(n_cpu=0, private_folder=True)
class Scribe:
    def write(self, name):
        Path(name).write_text(name)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("cluster"))) as machine:
        machine.start("--cpu_num", 2)
        yield machine


@pytest.fixture
def submit(cluster):
    with contextlib.closing(Commands(cluster)) as commands:

        def submit(script, wait=True, **options):
            job = commands.submit("sh", "-c", script, files=[cluster.write("input", "shipped")], **options)
            return commands.wait(job).id if wait else job

        yield submit


def until_unfetched(cluster, jobs, size):
    wanted = {"unfetched_jobs": jobs, "unfetched_bytes": size}
    until(lambda: wanted.items() <= cluster.status()["workers"][0].items(), f"status to show {wanted}")


def left_by_the_last_release(machine, job, user):
    (jobs,) = machine.home.glob("hosts/*/*/jobs")
    (jobs / job / "files").mkdir(parents=True)
    (jobs / job / "user").write_text(user)
    (jobs / job / "files/old").write_text("old")
    return jobs / job / "files/old"


def test_unfetched_files_are_shown_until_they_are_fetched_or_discarded(cluster, submit):
    running = submit("printf 1 > out; exec sleep 600", wait=False)
    first, second, _ = submit("printf 123 > out"), submit("printf 12345 > out"), submit("echo no files")
    until_unfetched(cluster, 2, 8)
    assert "Unfetched files" in cluster.xparl("status").stdout
    said = cluster.xparl("doctor").stdout
    assert f"job {second}: has 1 unfetched file(s), 5 B" in said and f"xparl discard {first}" in said
    assert running not in said and "cancel it first" in refusal(cluster, "discard", running)
    cluster.xparl("fetch", first)
    until_unfetched(cluster, 1, 5)
    cluster.xparl("cancel", running)
    said = cluster.xparl("discard", "--all").stdout
    assert second in said and running in said and first not in said
    assert [path.parts[-3] for path in cluster.home.glob("hosts/*/*/jobs/*/files/out")] == [first]


def test_the_files_of_all_retries_are_fetched_as_one_result(cluster, submit):
    job = submit("printf $XPARL_ATTEMPT >> out; [ $XPARL_ATTEMPT = 2 ]", retries=1)
    cluster.xparl("fetch", "--all")
    assert files_in(cluster.project / job) == {"out": b"12"}


def test_a_forgotten_job_is_found_on_its_worker_by_its_user_alone(cluster):
    mine, theirs = left_by_the_last_release(cluster, "0ld1", "ann"), left_by_the_last_release(cluster, "0ld2", "bob")
    as_ann = {"env": {"XPARL_TOKEN": cluster.add_user("ann")}}
    said = cluster.xparl("doctor", **as_ann).stdout
    assert "0ld1" in said and "0ld2" not in said
    cluster.xparl("fetch", "0ld", **as_ann)
    assert files_in(cluster.project / "0ld1") == {"old": b"old"}
    assert "no job '0ld2'" in cluster.xparl("discard", "0ld1", "0ld2", check=False, **as_ann).stderr
    cluster.xparl("discard", "--all")
    assert not mine.exists() and theirs.exists()
    cluster.xparl("discard", "0ld2")
    assert not theirs.exists()


def test_actors_are_fetched_by_their_class_which_cancels_none(cluster, tmp_path):
    with remote.connect(cluster.address, token=cluster.token()):
        ended, alive, idle = Scribe(), Scribe.options(name="named")(), Scribe()
        wanted = {f"{remote.info(ended).id}/a": b"a", f"{remote.info(alive).id}/b": b"b"}
        ended.write("a")
        alive.write("b")
        remote.destroy(ended)
        assert remote.info(idle).id not in cluster.xparl("fetch", "Scribe", "--to", tmp_path).stdout
        assert files_in(tmp_path) == wanted
        assert "no job 'Scribe'" in refusal(cluster, "cancel", "Scribe")


@pytest.mark.parametrize("end", ["exits", "killed"])
def test_an_embedded_cluster_leaves_its_jobs_files_in_the_home(machine, tmp_path, end):
    (tmp_path / "tmp").mkdir()
    said = machine.script(WRITER, end, check=False, env={"TMPDIR": str(tmp_path / "tmp")}).stderr
    until_gone(machine.processes())
    (kept,) = machine.home.glob("unfetched/*")
    assert files_in(kept) == {"weights": b"12345"} and said.count(str(kept)) == 1
    assert os.listdir(tmp_path / "tmp") == []


def test_doctor_shows_what_lies_in_the_home_even_without_a_cluster(machine):
    (machine.home / "hosts/node7/6006/jobs").mkdir(parents=True)
    left_by_the_last_release(machine, "0ld1", "ann")
    (machine.home / "unfetched/a").mkdir(parents=True)
    (machine.home / "unfetched/a/weights").write_text("12345")
    said = machine.xparl("doctor", check=False).stdout
    assert "holds 1 unfetched file(s), 5 B" in said and "3 B of unfetched files of 1 job(s): 0ld1" in said
