"""`submit`, `run`, `queue`, `wait`, `rerun` and `shares`, on one machine."""

import json
import os
import signal
import socket
import time

import pytest

from tests.support.batch import HELD, files_in, listed, python, submit, until_printed
from tests.support.faults import running
from tests.support.refusal import refusal

ODD_NAMES = [
    "-n",
    "--rf",
    "a b.txt",
    'it\'s "so"',
    "$(touch x);*",
    "模型 é",
    "new\nline",
    "{}",
    os.fsdecode(b"\xff\xfe"),
]
SHOW_ARGUMENTS = python("import os, sys; print(ascii([os.environ['XPARL_ITEM'], *sys.argv[1:]]))")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("batch"), "--cpu_num", 2) as machine:
        yield machine


def shown(*jobs):
    return "".join(f"{list(words)!a}\n" for words in jobs)


def test_run_keeps_the_streams_apart_and_exits_with_the_code(cluster):
    result = cluster.xparl("run", "--", "sh", "-c", "printf out; printf err >&2; exit 7", check=False)
    assert (result.stdout, result.stderr, result.returncode) == ("out", "err", 7)


def test_run_exits_as_a_shell_would_after_a_signal(cluster):
    result = cluster.xparl("run", "sh", "-c", "kill -USR1 $$", check=False)
    assert result.returncode == 128 + signal.SIGUSR1 and "SIGUSR1" in result.stderr


def test_run_names_a_program_that_is_not_there(cluster):
    result = cluster.xparl("run", "no-such-program", check=False)
    assert result.returncode == 127 and "no-such-program" in result.stderr


def test_a_whole_command_in_quotes_gets_a_warning_unless_it_names_a_file(cluster):
    result = cluster.xparl("run", "--", "echo two words", check=False)
    assert result.returncode == 127 and "Leave out the quotes" in result.stderr
    program = cluster.write("two words", "#!/bin/sh\n")
    program.chmod(0o700)
    assert not cluster.xparl("run", "--", program).stderr


def test_run_shows_every_attempt_once(cluster):
    script = 'echo "$XPARL_ATTEMPT"; [ "$XPARL_ATTEMPT" = 3 ]'
    assert cluster.xparl("run", "--retries", 5, "--", "sh", "-c", script).stdout == "1\n2\n3\n"


def test_a_job_past_its_time_limit_fails_even_if_it_then_exits_with_zero(cluster):
    script = "trap 'exit 0' TERM; while :; do sleep 0.02; done"
    result = cluster.xparl("run", "--time-limit", "0.3s", "--", "sh", "-c", script, check=False)
    assert result.returncode and "time limit of 0.3 s" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupted_run_cancels_its_job_and_shows_its_last_words(cluster, number):
    script = "trap 'echo bye; exit' TERM; echo $XPARL_JOB_ID; while :; do sleep 0.02; done"
    default_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    runner = cluster.spawn("-m", "remote", "run", "sh", "-c", script, **default_sigint)
    job = runner.stdout.readline().strip()
    runner.send_signal(number)
    assert (runner.stdout.read(), runner.wait(60)) == ("bye\n", 128 + number)
    assert listed(cluster)[job]["state"] == "cancelled"


def test_run_into_a_closed_pipe_cancels_its_job(cluster):
    runner = cluster.spawn("-m", "remote", "run", "sh", "-c", "while :; do echo $XPARL_JOB_ID; sleep 0.02; done")
    job = runner.stdout.readline().strip()
    runner.stdout.close()
    assert (runner.wait(60), runner.stderr.read()) == (128 + signal.SIGPIPE, "")
    assert "was cancelled" in cluster.xparl("wait", job, check=False).stderr


def test_a_job_has_the_submitters_folder_and_variables_less_secrets_and_gpus(cluster, tmp_path):
    token = cluster.token()
    env = {"MINE": "a\nb", "SET": "old", "XPARL_TOKEN": token, "CUDA_VISIBLE_DEVICES": "3", "HIP_VISIBLE_DEVICES": "3"}
    report = python("import json, os; print(json.dumps([os.getcwd(), dict(os.environ)]))")
    result = cluster.xparl("run", "--env", "SET=a=b", "--n_cpu", 2, "--", *report, env=env, cwd=tmp_path)
    folder, seen = json.loads(result.stdout)
    assert folder == str(tmp_path)
    assert [seen.get(name) for name in env] == ["a\nb", "a=b", None, "", None]
    blobs = list(cluster.home.glob("hosts/*/*/**/blobs/*"))
    assert blobs and not any(token.encode() in blob.read_bytes() for blob in blobs)


def test_arguments_pass_through_no_shell_and_are_the_programs_own(cluster):
    words = [*ODD_NAMES, "", "--each", "--name", "--", "~"]
    assert cluster.xparl("run", *SHOW_ARGUMENTS, *words).stdout == shown(["", *words])


@pytest.mark.parametrize("flags", [(), ("--files", "plain")], ids=["in place", "shipped"])
def test_each_file_gets_a_job_whatever_its_name(cluster, tmp_path, flags):
    names = ["plain", *ODD_NAMES]
    for number, name in enumerate(names):
        (tmp_path / name).write_text(f"{number}\n")
    result = cluster.xparl("run", "--each", *names, *flags, "--", "cat", "{}", cwd=tmp_path)
    assert result.stdout.split() == [str(number) for number in range(len(names))]


def test_the_item_goes_inside_arguments_unsplit(cluster, tmp_path):
    (tmp_path / "-a b").touch()
    result = cluster.xparl("run", "--each", "-*", "--", *SHOW_ARGUMENTS, "--in={}", "{}.{}", cwd=tmp_path)
    assert result.stdout == shown(["-a b", "--in=-a b", "./-a b.-a b"])


def test_without_a_placeholder_the_item_is_only_in_the_variable(cluster):
    assert cluster.xparl("run", "--array", "0-4:4,7", *SHOW_ARGUMENTS).stdout == shown(["0"], ["4"], ["7"])
    assert "has no {}" in cluster.xparl("run", "--each", ".", "--", "true").stderr


def test_lines_of_arguments_are_appended_unless_there_is_a_placeholder(cluster):
    lines = '\ufeff# sweep\r\n--lr 1 "a b"\r\n\r\n-x # last'
    (cluster.project / "sweep.txt").write_bytes(lines.encode())
    result = cluster.xparl("run", "--args_from", "sweep.txt", "--", *SHOW_ARGUMENTS, "first")
    assert result.stdout == shown(['--lr 1 "a b"', "first", "--lr", "1", "a b"], ["-x", "first", "-x"])
    assert cluster.xparl("run", "--args-from", "-", "echo", "<{}>", input=lines).stdout == '<--lr 1 "a b">\n<-x>\n'


def test_a_job_gets_the_bytes_of_its_line_in_any_locale(cluster):
    (cluster.project / "accents.txt").write_bytes("café".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert cluster.xparl("run", "--args_from", "accents.txt", "echo", env=env, encoding="utf-8").stdout == "café\n"


def test_files_takes_all_that_a_glob_gave_and_fetch_brings_only_results(cluster, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    script = "cat * > all"
    (job,) = submit(cluster, "--files", "a", "b", "--name", "joined", "--", "sh", "-c", script, cwd=tmp_path)
    cluster.xparl("wait", job)
    cluster.xparl("fetch", "--name", "joined", "--to", tmp_path / "out")
    assert files_in(tmp_path / "out") == {f"{job}/all": b"ab"}


def test_a_name_stands_for_a_sweep_in_wait_rerun_and_after(cluster, tmp_path):
    script = "echo {} >> ran; [ {} != 1 ] || [ -e mended ]"
    first = submit(cluster, "--name", "sweep", "--array", "0-2", "--", "sh", "-c", script, cwd=tmp_path)
    (summary,) = submit(cluster, "--after", "sweep", "--", "cp", "ran", "summary", cwd=tmp_path)
    result = cluster.xparl("wait", "--name", "sweep", summary, check=False)
    assert result.returncode == 1 and f"Job {first[1]} (sweep 1) exited with code 1" in result.stderr
    jobs = listed(cluster)
    assert [jobs[job]["state"] for job in (*first, summary)] == ["succeeded", "failed", "succeeded", "cancelled"]
    assert [(jobs[job]["exit_code"], jobs[job]["attempts"]) for job in first] == [(0, 1), (1, 1), (0, 1)]

    (tmp_path / "mended").touch()
    again = cluster.xparl("rerun", "--failed", summary, "sweep").stdout.split()
    assert len(again) == 2 and not set(again) & set(jobs)
    cluster.xparl("wait", "sweep", *again)
    assert sorted((tmp_path / "summary").read_text().split()) == ["0", "1", "1", "2"]
    assert list(listed(cluster, "--name", "sweep")) == [*first, again[0]]


def test_queue_and_explain_tell_why_jobs_wait_and_cancel_starts_none_of_them(cluster):
    jobs = submit(cluster, "--name", "crowd", "--n_cpu", 2, "--array", "1-1500", "--", "sh", "-c", HELD, "never")
    until_printed(cluster, jobs[0], "attempt 1")
    header, *rows = cluster.xparl("queue").stdout.splitlines()
    assert header.split()[0] == "ID" and [row.split()[0] for row in rows] == jobs
    assert "running" in rows[0] and "needs 2 CPUs" in rows[1]
    story = cluster.xparl("explain", jobs[3]).stdout
    assert "It needs 2 CPUs" in story and "is number 3 of" in story and "Started" not in story
    assert "is still running" in refusal(cluster, "rerun", "crowd")
    cluster.xparl("cancel", "--name", "crowd")
    ended = listed(cluster, "--name", "crowd").values()
    assert [(job["state"], job["attempts"]) for job in ended] == [("cancelled", 1)] + [("cancelled", 0)] * 1499
    assert json.loads(cluster.xparl("queue", "--json").stdout) == []


def test_explain_gives_a_commands_record(cluster):
    (job,) = submit(cluster, "sh", "-c", "exit 3")
    cluster.xparl("wait", job, check=False)
    story, *lines = cluster.xparl("explain", job).stdout.splitlines()
    facts = dict(map(str.strip, line.split(":", 1)) for line in lines)
    assert f"failed on {socket.gethostname()}" in story
    assert (facts["Command"], facts["Exit code"]) == ("sh -c 'exit 3'", "3") and facts["Duration"].endswith(" s")
    assert facts["Started"].startswith(time.strftime("%F %T", time.localtime(listed(cluster)[job]["started_at"])))


@pytest.mark.parametrize("flags", [("--n_gpu", 1), ("--max_memory", "999TiB"), ("--host", "elsewhere")], ids=str)
def test_a_job_that_fits_no_worker_is_queued_with_a_warning(cluster, flags):
    result = cluster.xparl("submit", *flags, "--", "true")
    assert "no present worker could run" in result.stderr
    assert cluster.xparl("cancel", result.stdout.strip()).stdout.startswith("Cancelled")


def test_long_commands_are_submitted_in_pieces_that_fit_a_message(cluster):
    jobs = submit(cluster, "--name", "long", "--host", "elsewhere", "--array", "1-100", "--", "true", "x" * 60_000)
    assert list(listed(cluster, "--name", "long")) == jobs and len(jobs) == 100
    cluster.xparl("cancel", "long")


def test_a_bad_request_gets_one_message_and_queues_nothing(cluster):
    cluster.write("unclosed.txt", "fine\n--say 'oops\n")
    cluster.write("long.txt", "fine\n" + "x" * 70_000)
    before = listed(cluster)
    for flags, text in (
        (("--time_limit", 30), "needs a unit"),
        (("--priority", "urgent"), "must be 'high', 'normal' or 'low'"),
        (("--n_gpu", 1.5), "whole number or a fraction"),
        (("--n_cpu", "nan"), "zero or more"),
        (("--env", "NOT_SET_ANYWHERE"), "NAME=VALUE"),
        (("--after", "absent"), "no job 'absent'"),
        (("--files", "*.absent"), "--files: nothing matches"),
        (("--each", "*.absent"), "--each: nothing matches"),
        (("--each", "long.txt", "--array", 1), "only one of"),
        (("--args_from", "unclosed.txt"), "unclosed.txt, line 2: a quote is not closed"),
        (("--args_from", "long.txt"), "over the limit of 64 KiB"),
        (("--data_image", "data"), "needs --image"),
    ):
        assert text in refusal(cluster, "submit", *flags, "--", "true")
    assert "no command" in refusal(cluster, "submit", "--")
    assert "Put `--`" in refusal(cluster, "submit", "--each", "long.txt", "cat", "{}")
    assert "or --name" in refusal(cluster, "wait")
    assert listed(cluster).keys() == before.keys()


def test_users_with_a_thousand_and_with_ten_jobs_take_turns(machine):
    machine.start("--cpu_num", 0)
    big, small = ({"XPARL_TOKEN": machine.add_user(user)} for user in ("big", "small"))
    many = submit(machine, "--array", "1-1000", "sleep", 0.1, env=big)
    few = submit(machine, "--array", "1-10", "sleep", 0.1, env=small)
    assert "belongs to big" in refusal(machine, "cancel", many[0], env=small)
    machine.xparl("connect", "--address", machine.address, "--cpu_num", 1)
    machine.xparl("wait", *few, env=small)
    shares = {share["user"]: share for share in json.loads(machine.xparl("shares", "--json").stdout)}
    assert (shares["big"]["next"], shares["small"]["next"], shares["small"]["queued"]) == (True, False, 0)
    assert [line.split()[0] for line in machine.xparl("shares").stdout.splitlines() if "next" in line] == ["big"]
    machine.xparl("cancel", "sleep", env=big)

    # Turns go by time used, and on a busy machine equal jobs take unequal times.
    ran = sorted((job for job in listed(machine).values() if job["attempts"]), key=lambda job: job["started_at"])
    used = {"big": 0.0, "small": 0.0}
    for job in ran[: [job["id"] for job in ran].index(few[-1]) + 1]:
        assert used[job["user"]] <= min(used.values()) + 0.01
        used[job["user"]] += job["ended_at"] - job["started_at"]
    assert used["big"] > 0


def test_a_secret_leaves_the_disk_with_its_job_and_a_reported_failure_leaves_its_name(cluster):
    def rerun(**env):
        result = cluster.xparl("rerun", "keyed", env=env)
        return result.stderr, cluster.xparl("wait", "keyed", check=False).returncode

    check = 'test "$MY_API_KEY$PLAIN" = "$(echo hunter)2kept"'
    cluster.xparl("run", "--name", "keyed", "--", "sh", "-c", check, env={"MY_API_KEY": "hunter2", "PLAIN": "kept"})
    assert rerun(MY_API_KEY="hunter2") == ("", 0)
    assert not [name for name, data in files_in(cluster.home).items() if b"hunter2" in data]
    warning, code = rerun()
    assert "goes without MY_API_KEY." in warning and code == 1
    submit(cluster, "--name", "keyed", "--", "true")
    cluster.xparl("wait", "keyed")


def test_an_interrupt_that_some_library_discards_still_cancels_the_job(cluster):
    program = """
        import contextlib, signal, sys
        from remote import cli
        from remote.cli.commands import submit_run_rerun

        def write(fd, data):
            submit_run_rerun._write = lambda fd, data: None
            if data.startswith(b"started"):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.raise_signal(signal.SIGTERM)

        submit_run_rerun._write = write
        sys.argv[1:] = ["run", "sh", "-c", "echo started; exec sleep 600"]
        cli.main()
    """
    assert cluster.script(program, check=False, timeout=60).returncode == 128 + signal.SIGTERM
