"""`xparl watch`, on one machine."""

import contextlib
import itertools
import os
import shutil
import signal
import time
from datetime import datetime

import pytest

from remote.files import job_outputs
from remote.protocol import limits
from tests.support.drop import Drop, record_of
from tests.support.faults import QUICK, kill, until_workers
from tests.support.machine import Machine
from tests.support.waiting import until

COPY = ("--", "cp", "{}", "copy")
SHELL = ("--", "sh", "{}")
NEVER = ("--host", "nowhere")
OURS = {"stdout.txt", "host", "start", "duration", "exitstatus", "job.json"}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("head"))) as machine:
        machine.start("--cpu_num", 4)
        yield machine


@pytest.fixture
def drop(head, request):
    drop = Drop(head, request.node.name[:60])
    yield drop
    drop.kill()


def until_file(path):
    """A line of shell that waits for the test."""
    return f"until [ -e '{path}' ]; do sleep 0.05; done\n"


def test_a_file_runs_as_its_folders_user_in_a_private_folder_and_gets_its_result(drop):
    began = time.time()
    drop.put("ann/first.in", 'echo out; echo err >&2; mkdir deep; echo "$XPARL_ITEM" > deep/item; ls > listing')
    drop.put("ann/neighbour.txt")
    drop.watch("--files", drop.machine.write("shared.dat", "").name, *SHELL)
    result = drop.result("ann/first.out")
    assert set(result) == OURS | {"deep/item", "listing"}
    assert result["listing"].split() == ["deep", "first.in", "listing", "shared.dat"]
    assert (result["deep/item"], result["exitstatus"]) == ("first.in\n", "0\n")
    assert sorted(result["stdout.txt"].split()) == ["err", "out"]
    assert began - 1 <= datetime.fromisoformat(result["start"].strip()).timestamp() <= time.time()
    assert 0 < float(result["duration"]) < time.time() - began
    (job,) = drop.jobs("first.in")
    assert (job["user"], job["hostname"] + "\n") == ("ann", result["host"])
    assert (record_of(result)["format"], record_of(result)["job"]["id"]) == (1, job["id"])
    drop.until_said("ann/first.in succeeded")
    assert sorted(os.listdir(drop.root / "ann")) == ["first.in", "first.out", "neighbour.txt"]
    (folder,) = drop.machine.home.glob(f"hosts/*/*/jobs/{job['id']}")
    assert (folder / "files/listing").exists() and not job_outputs.unfetched(folder)


def test_odd_names_work_and_bad_files_are_answered_and_stop_no_other(drop):
    odd = ["two words", 'it\'s "quoted"', "-rf", "naïve ☃", "$(id); *", "line\nbreak", "{}", os.fsdecode(b"caf\xe9")]
    for number, name in enumerate(odd):
        drop.put(f"bo b/{name}.in", str(number))
    folder = drop.root / "bo b"
    (folder / "inside.in").symlink_to("-rf.in")
    (folder / "outside.in").symlink_to(drop.put("ann/private.txt"))
    (folder / "dangling.in").symlink_to("nothing")
    os.mkfifo(folder / "pipe.in")
    os.truncate(drop.put("bo b/huge.in"), limits.BUNDLE_BYTES + 1)
    drop.put("bo b/" + "n" * 252 + ".in")
    drop.put("bo b/blocked.in"), drop.put("bo b/blocked.out"), drop.put("astray.in"), drop.put("tab\t/x.in")
    drop.watch(*COPY)
    for number, name in enumerate(odd):
        assert drop.result(f"bo b/{name}.out")["copy"] == str(number)
    assert drop.result("bo b/inside.out")["copy"] == "2"
    bad = {"outside": "leads out", "dangling": "cannot be read", "pipe": "not a regular file", "huge": "can be shipped"}
    for name, why in bad.items():
        result = drop.result(f"bo b/{name}.out")
        assert (set(result), result["exitstatus"]) == (OURS, "125\n")
        assert why in result["stdout.txt"]
    for why in ("File name too long", "blocked.out is in the way", "in no user's folder", "no user can have that name"):
        assert drop.said().count(why) == 1


@pytest.mark.skipif(os.geteuid() == 0 and not shutil.which("setpriv"), reason="root needs setpriv to be denied a file")
def test_what_the_watcher_may_not_read_or_write_is_reported_and_stops_nothing_else(drop, monkeypatch):
    drop.put("ann/secret.in").chmod(0)
    closed, frozen = drop.put("closed/a.in").parent, drop.put("frozen/a.in").parent
    closed.chmod(0), frozen.chmod(0o555)
    drop.put("zoe/fine.in")
    with monkeypatch.context() as patch:
        if os.geteuid() == 0:
            patch.setattr(drop.machine, "prefix", ["setpriv", "--bounding-set=-dac_override,-dac_read_search"])
        drop.watch(*COPY)
    assert "cannot be read by the watcher: Permission denied" in drop.result("ann/secret.out")["stdout.txt"]
    assert drop.result("zoe/fine.out")["exitstatus"] == "0\n"
    drop.until_said("closed cannot be read: Permission denied")
    drop.until_said("frozen/a.in is held up")
    closed.chmod(0o755), frozen.chmod(0o755)
    assert [drop.result(folder / "a.out")["exitstatus"] for folder in (closed, frozen)] == ["0\n", "0\n"]


def test_a_writer_that_pauses_with_the_file_open_is_waited_for(drop):
    with drop.put("ann/slow.in", "").open("w") as writer:
        print("half", end="", file=writer, flush=True)
        drop.put("ann/~$slow.in"), drop.put("ann/.slow.in")
        drop.watch(*COPY)
        for name in ("one", "two"):
            drop.put(f"ann/{name}.in")
            drop.result(f"ann/{name}.out")
        assert not drop.jobs("slow.in")
        writer.write(" and half")
    assert drop.result("ann/slow.out")["copy"] == "half and half"
    assert len(list(drop.root.glob("ann/*.out"))) == 3


def test_failed_killed_timed_out_and_cancelled_jobs_get_results_that_say_so(drop):
    drop.put("ann/fails.in", "echo so far > part; exit 3")
    drop.put("ann/killed.in", "kill -9 $$")
    drop.put("ann/late.in", "trap 'exit 0' TERM; sleep 100 & wait")
    drop.watch("--time_limit", "2s", *SHELL)
    fails, killed, late = (drop.result(f"ann/{name}.out") for name in ("fails", "killed", "late"))
    assert (fails["exitstatus"], fails["part"], killed["exitstatus"]) == ("3\n", "so far\n", "137\n")
    assert late["exitstatus"] != "0\n"
    assert "time limit" in late["stdout.txt"]
    drop.kill()
    drop.put("ann/unwanted.in")
    drop.watch(*NEVER, *SHELL)
    drop.machine.xparl("cancel", until(lambda: drop.jobs("unwanted.in"))[0]["id"])
    result = drop.result("ann/unwanted.out")
    assert (set(result), result["exitstatus"], result["host"]) == (OURS, "125\n", "\n")
    assert "was cancelled" in result["stdout.txt"]


def test_a_jobs_own_out_folder_is_unwrapped_and_its_files_named_like_ours_are_kept(drop):
    drop.put("ann/x.in", "mkdir x.out; cd x.out; echo 1 > table.txt; echo 2 > host; echo 3 > job-host; mkdir start; "
             "echo 4 > start/a")  # fmt: skip
    drop.put("ann/y.in", "mkdir y.out; echo 1 > y.out/log; echo 2 > log")
    drop.watch(*SHELL)
    own = [
        {name: text.strip() for name, text in drop.result(f"ann/{stem}.out").items() if name not in OURS}
        for stem in "xy"
    ]
    assert own[0] == {"table.txt": "1", "job-job-host": "2", "job-host": "3", "job-start/a": "4"}
    assert own[1] == {"y.out/log": "1", "log": "2"}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make a folder of another user")
def test_a_result_has_the_owner_and_permissions_of_the_users_folder(drop):
    folder = drop.put("ann/mine.in", "umask 077; mkdir deep; touch deep/data").parent
    os.chown(folder, 12345, 23456)
    folder.chmod(0o2770)
    drop.watch(*SHELL)
    drop.result("ann/mine.out")
    for name, mode in (("", 0o2770), ("deep", 0o2770), ("deep/data", 0o660), ("host", 0o660)):
        status = (folder / "mine.out" / name).stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (12345, 23456, mode)


def test_a_finished_file_runs_again_only_when_its_result_is_removed(drop):
    path = drop.put("ann/done.in", "old")
    drop.watch(*COPY)
    drop.result("ann/done.out")
    drop.process.terminate()
    assert drop.process.wait() == 0
    drop.watch(*COPY)
    path.touch()
    drop.put("ann/later.in")
    drop.result("ann/later.out")
    assert "outdated" not in drop.result("ann/done.out")
    path.write_text("new")
    drop.until_said("has changed since its result was made")
    assert "remove this folder" in drop.result("ann/done.out")["outdated"]
    assert len(drop.jobs("done.in")) == 1
    shutil.rmtree(drop.root / "ann/done.out")
    assert drop.result("ann/done.out")["copy"] == "new"


def test_an_input_that_is_changed_or_removed_before_its_result_gets_none_for_what_it_was(drop):
    gate = drop.root / "go"
    edited, removed, touched = (
        drop.put(f"ann/{name}.in", until_file(gate) + "echo old") for name in ("edited", "removed", "touched")
    )
    drop.watch(*SHELL)
    drop.until_said("is queued", 3)
    edited.write_text("echo new")
    removed.unlink()
    touched.touch()
    assert drop.result("ann/edited.out")["stdout.txt"] == "new\n"
    until(lambda: drop.jobs("removed.in")[0]["state"] == "cancelled")
    assert "its input was removed" in drop.jobs("removed.in")[0]["reason"]
    gate.touch()
    assert drop.result("ann/touched.out")["stdout.txt"] == "old\n"
    assert len(drop.jobs("touched.in")) == 1
    assert not (drop.root / "ann/removed.out").exists()


def test_an_input_that_is_changed_while_no_watcher_runs_is_run_anew(drop):
    gate = drop.root / "go"
    path = drop.put("ann/offline.in", until_file(gate) + "echo old")
    drop.watch(*SHELL)
    drop.until_said("is queued")
    drop.kill()
    gate.touch()
    until(lambda: drop.jobs("offline.in")[0]["state"] == "succeeded")
    before = path.stat()
    path.write_text(path.read_text().replace("echo old", "echo new"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    drop.watch(*SHELL)
    assert drop.result("ann/offline.out")["stdout.txt"] == "new\n"


_DYING = """
    import os, sys
    from remote.cli import main

    left = int(os.environ["STEPS"])

    def count(event, _):
        global left
        if event in ("os.rename", "os.remove", "shutil.rmtree") and not (left := left - 1):
            os.kill(os.getpid(), 9)

    sys.dont_write_bytecode = True
    sys.addaudithook(count)
    main()
"""


@pytest.mark.timeout(600)  # thirty watchers start one after another, and each wait has its own deadline
def test_a_watcher_killed_before_any_of_its_steps_leaves_one_job_and_one_whole_result(drop):
    """Each file is begun by a watcher that is killed one step later than the last, and finished by a sound one."""
    program = (drop.machine.write("dying.py", _DYING),)
    for steps in itertools.count(1):
        name, folder = f"step{steps}", drop.root / f"ann/step{steps}.out"
        drop.put(f"ann/{name}.in", name)
        dying = drop.watch(*COPY, settle=0, program=program, env={"STEPS": str(steps)})
        until(lambda: dying.poll() is not None or f"{name}.in succeeded" in drop.said())  # noqa: B023
        if dying.poll() is None:
            break
        assert dying.returncode == -signal.SIGKILL, drop.said()
        assert not folder.exists() or set(os.listdir(folder)) == OURS | {"copy"}
        drop.watch(*COPY, settle=0)
        assert drop.result(folder)["copy"] == name
        drop.until(lambda: not [*drop.root.glob(".xparl/jobs/*.json"), *drop.root.glob("ann/.*")], "no leftovers")
        drop.kill()
    assert steps > 10
    items = [job["item"] for job in drop.machine.status()["jobs"] if job["item"].startswith("step")]
    assert sorted(items) == sorted(f"step{number + 1}.in" for number in range(steps))


def test_a_second_watcher_and_another_way_of_naming_results_are_refused(drop):
    def refusal(pattern):
        done = drop.machine.xparl("watch", drop.root, "--pattern", pattern, *COPY, check=False)
        assert done.returncode == 1
        return done.stderr

    drop.put("ann/a.in")
    first = drop.watch(*COPY)
    drop.result("ann/a.out")
    assert f"already watched by process {first.pid}" in refusal("*.in")
    drop.kill()
    assert "named for inputs like *.in" in refusal("*.txt")
    (drop.root / ".xparl/jobs/future.json").write_text('{"format": 2}')
    assert "has format 2" in refusal("*.in")


def test_moving_the_drop_folder_stops_the_watcher_and_withdraws_nothing(drop):
    drop.put("ann/moved.in")
    drop.watch(*NEVER, *COPY)
    drop.until_said("is queued")
    drop.root.rename(drop.root.with_name("elsewhere"))
    assert drop.process.wait(60) == 1
    assert [job["state"] for job in drop.jobs("moved.in")] == ["queued"]


def test_a_users_own_watcher_runs_only_that_users_files(drop):
    token = drop.machine.add_user("carol")
    drop.put("ann/hers.in"), drop.put("carol/own.in")
    drop.watch(*COPY, env={"XPARL_TOKEN": token})
    assert drop.result("carol/own.out")["exitstatus"] == "0\n"
    drop.until_said("only the cluster's owner can submit jobs that are charged to ann")
    assert not drop.jobs("hers.in")


def finish_unseen(drop, name):
    """Let a job end while no watcher runs."""
    gate = drop.root / "go"
    drop.put(f"ann/{name}.in", until_file(gate) + 'echo "$XPARL_JOB_ID" > job')
    drop.watch(*SHELL)
    drop.until_said("is queued")
    drop.kill()
    gate.touch()
    until(lambda: drop.jobs(f"{name}.in")[0]["state"] == "succeeded")
    return drop.jobs(f"{name}.in")[0]["id"]


def test_a_result_whose_worker_is_gone_is_made_again_elsewhere(machines):
    head, other = machines("head"), machines("other")
    head.start("--cpu_num", 1, *QUICK)
    drop = Drop(head)
    first = finish_unseen(drop, "orphan")
    kill(*head.daemons("worker"))
    other.xparl("connect", "--address", head.address, "--cpu_num", 1, env={"XPARL_TOKEN": head.token()})
    until_workers(head, 1)
    drop.watch(*SHELL)
    result = drop.result("ann/orphan.out")
    assert (result["exitstatus"], result["job"].strip()) == ("0\n", record_of(result)["job"]["id"])
    assert f"the result of job {first} is lost" in drop.said()


def test_a_result_that_was_discarded_is_not_taken_for_an_empty_one(drop):
    first = finish_unseen(drop, "dropped")
    drop.machine.xparl("discard", first)
    drop.watch(*SHELL)
    assert drop.result("ann/dropped.out")["job"].strip() != first
    assert "its files were discarded" in drop.said()


def test_a_result_that_was_swept_away_is_not_taken_for_an_empty_one(machine):
    machine.start("--cpu_num", 1, "--keep", "0.001")
    drop = Drop(machine)
    first = finish_unseen(drop, "stale")
    for folder in machine.home.glob(f"**/{first}"):
        shutil.rmtree(folder)
    drop.watch(*SHELL)
    assert drop.result("ann/stale.out")["job"].strip() != first
    assert "--keep has run out" in drop.said()


def test_a_result_has_every_attempts_output_and_a_rerun_delivers_a_new_one(drop):
    def job_of(result):
        return record_of(result)["job"]["id"]

    drop.put("ann/twice.in", "echo try $XPARL_ATTEMPT; echo $XPARL_JOB_ID >> ids; [ $XPARL_ATTEMPT = 2 ]")
    drop.watch("--retries", 1, *SHELL)
    result = drop.result("ann/twice.out")
    host, jobs = result["host"].strip(), [job_of(result)]
    assert result["stdout.txt"] == f"try 1\n\n[xparl: attempt 2 begins on {host}]\ntry 2\n"
    for watched in (True, False):
        drop.until_said("succeeded", len(jobs))
        if not watched:
            drop.kill()
        jobs.append(drop.machine.xparl("rerun", jobs[0]).stdout.strip())
        if not watched:
            drop.watch(*SHELL)
        assert job_of(drop.result(f"ann/twice.out.{jobs[-2]}")) == jobs[-2]
        assert drop.result("ann/twice.out")["ids"] == f"{jobs[-1]}\n" * 2
    assert len(drop.jobs("twice.in")) == 3
