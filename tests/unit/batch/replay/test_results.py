"""From what the master says of a replay's jobs to the results and their plot."""

import csv
import io
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from remote.batch.replay import plot, trace
from remote.batch.replay.command import ReplayCommand
from remote.batch.replay.replayer import ReplayedJob
from remote.batch.replay.report import ReplayReport, as_csv

HEADER = "submit_time,model_name,batch_size,iterations,gpu_requests,priority\n"
BEGAN = 1_700_000_000


def runs_of(path, text=None):
    if text:
        path.write_text(HEADER + text, encoding="utf-8")
    columns, jobs = trace.read(path, pytest.fail)
    return [ReplayedJob.of(job, ReplayCommand("true", columns, pytest.fail), "test") for job in jobs]


def view(state, submitted, started, ended, run_s=0.0, attempts=1):
    moments = {"submitted_at": submitted, "first_started_at": started, "ended_at": ended}
    return SimpleNamespace(
        **{name: None if moment is None else BEGAN + float(moment) for name, moment in moments.items()},
        id="j",
        state=state,
        run_s=float(run_s),
        attempts=attempts,
        preemptions=max(attempts - 1, 0),
        hostname="node",
        gpus=[0, 1],
        exit_code=None,
        reason="",
    )


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.fixture
def runs(tmp_path):
    names = "requeued", "failed", "$cancelled^$", "模型", "never"
    made = runs_of(tmp_path / "t.csv", "".join(f"{at},{name},8,100,1,low\n" for at, name in enumerate(names, 1)))
    made[0].view = view("succeeded", 1.5, 3, 51.5, run_s=20, attempts=2)
    made[1].view = view("failed", 2, 5, 6, run_s=1)
    made[2].view = view("cancelled", 3, None, 10, attempts=0)
    made[3].view = view("running", 4, 4, None)
    return made


def test_the_wait_is_all_the_time_not_run_and_only_success_has_a_throughput(runs):
    columns = "line", "state", "submitted_s", "started_s", "wait_s", "run_s", "iterations_per_s", "samples_per_s"
    assert [[row[column] for column in columns] for row in rows_of(as_csv(runs))] == [
        ["2", "succeeded", "1.5", "3.0", "30.0", "20.0", "5.0", "40.0"],
        ["3", "failed", "2.0", "5.0", "3.0", "1.0", "", ""],
        ["4", "cancelled", "3.0", "", "7.0", "0.0", "", ""],
        ["5", "running", "4.0", "4.0", "", "", "", ""],
        ["6", "not submitted", "", "", "", "", "", ""],
    ]


def test_the_plot_has_a_bar_for_each_wait_run_and_throughput(runs):
    timeline, speeds = plot.draw(runs).axes
    assert {
        bars.get_label(): [(round(bar.get_center()[1]), bar.get_x(), bar.get_width()) for bar in bars]
        for bars in timeline.containers
    } == {
        "waiting": [(0, 1.5, 1.5), (1, 2, 3), (2, 3, 7)],
        "low, requeued: ran and waited in turns": [(0, 3, 48.5)],
        "did not succeed": [(1, 5, 1)],
    }
    assert [bar.get_width() for bar in speeds.containers[0]] == [5, 0, 0, 0, 0]


@pytest.mark.filterwarnings("error")
def test_names_with_dollars_or_without_glyphs_are_plotted_quietly(runs):
    assert plot.as_png(runs).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+a", "'+a"),
        ("-2+3", "'-2+3"),
        ("@a", "'@a"),
        ("a;=b", "a;'=b"),
        ("-1.5", "-1.5"),
        ("a-b",) * 2,
    ],
)
def test_no_cell_is_a_formula(tmp_path, name, cell):
    assert rows_of(as_csv(runs_of(tmp_path / "t.csv", f"0,{name},1,1,1,low")))[0]["model_name"] == cell


def test_results_can_be_replayed_as_a_trace(runs, tmp_path):
    ReplayReport(tmp_path / "r.csv", with_plot=False).write_results(runs)
    again = runs_of(tmp_path / "r.csv")
    for old, new in zip(runs, again, strict=True):
        new.view = old.view
    assert as_csv(again) == as_csv(runs)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("sub/../t.csv", "is the trace itself"),
        ("symbolic.csv", "is the trace itself"),
        ("hard.csv", "is the trace itself"),
        ("plotted.csv", "plotted.png is the trace itself"),
        ("r.png", "is for the CSV file"),
        ("sub", "is not a regular file"),
        (".", "is not a regular file"),
        ("pipe", "is not a regular file"),
        ("missing/r.csv", "missing/r.csv cannot be written: No such file"),
        ("t.csv/r.csv", "cannot be written: Not a directory"),
    ],
)
def test_an_output_that_would_fail_or_do_harm_is_refused(tmp_path, monkeypatch, output, message):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("the trace")
    os.mkdir("sub")
    os.mkfifo("pipe")
    os.link("t.csv", "hard.csv")
    for link in ("symbolic.csv", "plotted.png"):
        os.symlink("t.csv", link)
    with pytest.raises((ValueError, OSError), match=message):
        ReplayReport(Path(output), with_plot=True).check(Path("t.csv"))


def test_earlier_results_outlast_the_check_and_a_failed_write(runs, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    report = ReplayReport(tmp_path / "r.csv", with_plot=True)
    report.path.write_text("earlier")
    report.check(tmp_path / "t.csv")
    monkeypatch.setattr("os.replace", fill_the_disk)
    with pytest.raises(OSError, match=r"r\.csv cannot be written: No space"):
        report.write_results(runs)
    assert report.path.read_text() == "earlier" and sorted(os.listdir(tmp_path)) == ["r.csv", "t.csv"]
