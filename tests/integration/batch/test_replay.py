"""`xparl replay` on a cluster with stand-in GPUs."""

import csv
import signal
import time
from importlib.util import find_spec

import pytest

from tests.support.batch import listed
from tests.support.faults import kill, running
from tests.support.gpus import FakeGpu, Gpus
from tests.support.machine import CHECKOUT
from tests.support.refusal import refusal
from tests.support.waiting import until

TRACES = CHECKOUT / "tests/unit/batch/replay/traces"
HEADER = "submit_time,model_name,iterations,gpu_requests,priority\n"
WITHOUT_MATPLOTLIB = "-c", "import sys; sys.modules['matplotlib'] = None; from remote.cli import main; main()"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    gpus = Gpus(tmp_path_factory.mktemp("site") / "gpus", [FakeGpu(), FakeGpu()])
    with running(tmp_path_factory.mktemp("replay"), "--cpu_num", 2, "--gpu_num", "all", env=gpus.env) as machine:
        yield machine


def results(path):
    if not path.exists():
        return {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["model_name"]: row for row in csv.DictReader(file)}


def start_replay(machine, name, rows, command):
    machine.write(f"{name}.csv", HEADER + rows)
    process = machine.spawn(*WITHOUT_MATPLOTLIB, "replay", f"{name}.csv", "--command", command)
    return process, machine.project / f"{name}-results.csv"


def test_each_job_is_submitted_at_its_time_with_its_share_and_gets_its_results(cluster):
    command = """sh -c 'echo "$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" > "$0.txt"' {model_name}"""
    began = time.time()
    cluster.xparl("replay", TRACES / "spreadsheet.csv", "--command", command, "--output", "four.csv")
    rows, jobs = results(cluster.project / "four.csv"), listed(cluster, "--name", "replay-spreadsheet")
    assert [(job["item"], job["priority"], job["n_gpu"]) for job in jobs.values()] == [
        ("resnet50", "low", 1),
        ("résumé_bert", "high", 1),
        ("mobilenet_v2", "normal", 0.3),
        ("gpt2", "normal", 2),
    ]
    assert [(cluster.project / f"{name}.txt").read_text().strip() for name in rows] == ["", "", "30", ""]
    for row in rows.values():
        job = jobs[row["job"]]
        assert job["submitted_at"] >= began + float(row["submit_time"])
        assert float(row["wait_s"]) + float(row["run_s"]) == pytest.approx(
            job["ended_at"] - job["submitted_at"], abs=0.01
        )
        assert float(row["iterations_per_s"]) == pytest.approx(int(row["iterations"]) / job["run_s"], rel=1e-3)
    assert (cluster.project / "four.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_is_submitted_for_a_bad_trace_template_or_output(cluster):
    before = listed(cluster).keys()
    for name, flags, cause in (
        ("bad_priority.csv", ("--command", "true"), "line 3, column priority"),
        ("clean.csv", ("--command", "echo {model}"), "names no column"),
        ("clean.csv", ("--command", "true", "--output", "missing/r.csv"), "cannot be written"),
    ):
        assert cause in refusal(cluster, "replay", TRACES / name, *flags)
    assert listed(cluster).keys() == before


def test_a_failed_job_stops_no_other_and_without_matplotlib_only_the_plot_is_missing(cluster):
    process, path = start_replay(cluster, "mixed", "0,false,9,0,normal\n0.1,true,9,0,normal\n", "{model_name}")
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 1 and "there will be no plot" in stderr and "succeeded" in stdout
    assert [(row["state"], row["exit_code"], bool(row["iterations_per_s"])) for row in results(path).values()] == [
        ("failed", "1", False),
        ("succeeded", "0", True),
    ]
    assert not path.with_suffix(".png").exists()


def test_a_low_job_that_was_preempted_counts_both_its_runs_and_both_its_waits(cluster):
    command = "sh -c '[ $XPARL_ATTEMPT = 2 ] || sleep {iterations}'"
    process, path = start_replay(cluster, "turns", "0,patient,1000,2,low\n1,urgent,1,2,Ex\n", command)
    assert process.wait(60) == 0, process.stderr.read()
    waits_if_unfit, urgent = results(path).values()
    assert (waits_if_unfit["attempts"], waits_if_unfit["preemptions"], urgent["preemptions"]) == ("2", "1", "0")
    assert float(waits_if_unfit["started_s"]) < float(urgent["started_s"]) < float(waits_if_unfit["ended_s"])
    assert float(waits_if_unfit["wait_s"]) >= 1
    assert float(waits_if_unfit["run_s"]) >= float(urgent["submitted_s"]) - float(waits_if_unfit["started_s"]) - 0.01


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_an_interrupt_keeps_the_results_so_far_and_leaves_no_job(cluster, number):
    rows = "0,endless,1000,1,high\n0,unfit,0,3,Ex\n0,brief,0,0,normal\n1h,late,0,0,normal\n"
    process, path = start_replay(cluster, number.name, rows, "sleep {iterations}")
    until(lambda: results(path), "the results of the brief job")
    process.send_signal(number)
    assert "no present worker could run line 3" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert [row["state"] for row in results(path).values()] == ["cancelled", "cancelled", "succeeded", "not submitted"]
    assert not {job["state"] for job in listed(cluster).values()} & {"queued", "running"}


def test_without_its_master_an_interrupt_keeps_the_results_and_says_how_to_end_the_jobs(machine):
    machine.start("--cpu_num", 1)
    process, path = start_replay(machine, "cut", "0,unfit,0,1,Ex\n0,brief,0,0,normal\n", "true")
    until(lambda: results(path), "the results of the brief job")
    kill(*machine.daemons("master"))
    process.terminate()
    assert "`xparl cancel --name replay-cut` ends them" in process.communicate(timeout=120)[1]
    assert [row["state"] for row in results(path).values()] == ["queued", "succeeded"]


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_examples_program_goes_on_from_its_checkpoint(machine):
    twice = """
        import runpy, sys
        for _ in range(2):  # in one process, since torch is slow to import
            sys.argv[1:] = "mlp", "1", input()
            try:
                runpy.run_path(PROGRAM, run_name="__main__")
            except SystemExit as stop:
                print("Exit code", stop.code, flush=True)
    """.replace("PROGRAM", repr(str(CHECKOUT / "examples/replay/train.py")))
    process = machine.spawn(machine.write("twice.py", twice), env={"XPARL_JOB_ID": "j", "OMP_NUM_THREADS": "1"})
    print(10**9, file=process.stdin, flush=True)
    assert "from step 0" in process.stdout.readline() and process.stdout.readline() == "Step 100\n"
    process.terminate()
    done = int(next(line for line in process.stdout if line.startswith("Saved step")).split()[-1])
    assert process.stdout.readline() == "Exit code 143\n"
    second, _ = process.communicate(f"{done + 1}\n", timeout=120)
    assert done >= 100 and f"from step {done}\n" in second and second.endswith(f"Finished at step {done + 1}\n")
    assert not list(machine.project.glob("checkpoint*"))
