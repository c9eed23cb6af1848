"""Reading a trace, and filling the command from it."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from remote.batch.replay import trace
from remote.cli.commands.replay import replay
from tests.support.machine import CHECKOUT

TRACES = Path(__file__).with_name("traces")
HEADER = "submit_time,model_name,iterations,gpu_requests,priority,thread_percentage\n"
SEMICOLONS = HEADER.replace(",", ";")


def dry_run(path, command="train"):
    return CliRunner().invoke(replay, [str(path), "--command", command, "--dry_run"], catch_exceptions=False)


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "t.csv"

    return write


@pytest.mark.parametrize("name", ["clean.csv", "spreadsheet.csv", "typed.csv"])
def test_a_trace_reads_alike_however_it_was_saved(name):
    result = dry_run(TRACES / name, "train {model_name} --size={batch_size} {iterations} {submit_time} {priority}")
    jobs = json.loads(result.output)
    assert [(job["submit_time"], job["priority"], job["n_gpu"], job["env"], job["command"][1:]) for job in jobs] == [
        (0, "low", 1, {}, ["resnet50", "--size=32", "2000", "0", "low"]),
        (2.5, "high", 1, {}, ["résumé_bert", "--size=8", "500", "2.5", "high"]),
        (
            4,
            "normal",
            0.3,
            {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "30"},
            ["mobilenet_v2", "--size=64", "1000", "4", "mps"],
        ),
        (4, "normal", 2, {}, ["gpt2", "--size=4", "300", "4", "Ex"]),
    ]
    assert dry_run(TRACES / name).output == dry_run(TRACES / "clean.csv").output


def test_the_spreadsheets_trace_still_has_its_own_bytes():
    data = (TRACES / "spreadsheet.csv").read_bytes()
    assert data.startswith(b"\xef\xbb\xbf") and data.endswith(b"\r\n;;;;;;\r\n")


def test_an_unknown_priority_is_named_with_its_line_and_the_allowed_values():
    allowed = "high, low, normal, Ex, Co-ex, mps, mig-high, mig-low"
    with pytest.raises(
        ValueError, match=f"bad_priority.csv, line 3, column priority: 'urgent' is not one of {allowed}"
    ):
        dry_run(TRACES / "bad_priority.csv")


def test_parts_of_a_gpu_are_halves_and_mig_is_warned_of_once(written):
    warnings = []
    jobs = trace.read(written(HEADER + "0,a,1,1,co-ex\n0,b,1,1,MIG-High\n0,c,1,1,mig_low\n"), warnings.append).jobs
    assert [(job.n_gpu, job.priority) for job in jobs] == [(0.5, "normal")] * 3
    assert len(warnings) == 1 and "line 3: no GPU is split by MIG" in warnings[0]


def test_jobs_go_by_time_and_then_by_line(written):
    jobs = trace.read(written(HEADER + "1m,d,1,0,low\n9,b,1,0,low\n0:00:09,c,1,0,low\n1e-1,a,1,0,low"), print).jobs
    assert [(job.title, job.submit_s) for job in jobs] == [("a", 0.1), ("b", 9), ("c", 9), ("d", 60)]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "1.250,a,2000.0,1.0,mps,30 %",
        HEADER + '1.25,a,"2,000",1,mps,30',
        HEADER + "# a remark\n#0,b,1,1,low\n" + HEADER + "1.25,a,2e3,1,mps,30,,",
        "sep=;\r" + SEMICOLONS + "1,25;a;2.000;1;mps;30\r",
        SEMICOLONS + "1,250;a;2\u202f000;1,0;mps;30",
        HEADER.replace(",", "\t") + "1.25\ta\t2,000\t1\tmps\t30",
        ',priority,GPU-Requests,iterations,threadPercentage,submit_time,note\n0,mps,1,2000,30,1.25,"two\nlines"',
    ],
)
def test_numbers_and_layouts_as_tools_write_them_give_the_same_job(written, text):
    (job,) = trace.read(written(text), pytest.fail).jobs
    assert (job.submit_s, job.iterations, job.n_gpu, job.row.cells["iterations"]) == (1.25, 2000, 0.3, "2000")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no header"),
        (HEADER + ",,,\n", "has no job"),
        ("Title\nsubmit_time,gpu_requests,priorty\n0,1,low", "line 2: .*lacks the column priority. Is priorty meant"),
        ("submit_time,gpu_requests,priority,Priority\n", "line 1, column priority: the header has it twice"),
        (HEADER + "\n,a,1,1,low", "line 3, column submit_time: it is empty"),
        (HEADER + "-1,a,1,1,low", "line 2, column submit_time: it must be zero or more"),
        (HEADER + "nan,a,1,1,low", "line 2, column submit_time: .*not 'nan'"),
        (HEADER + "#N/A,a,1,1,low", "line 2, column submit_time: .*not '#N/A'"),
        (HEADER + "1700000000,a,1,1,low", "line 2, column submit_time: .*over a year"),
        (SEMICOLONS + "1,250;a;1;1;low", "line 2, column submit_time: '1,250' could be 1.25 or 1250"),
        (HEADER + "0.5,a,2.000,1,low", "line 2, column iterations: '2.000' could be 2 or 2000"),
        (HEADER + "0,a,1e999,1,low", "line 2, column iterations: it must be a whole number"),
        (HEADER + "0,a,1,1.5,low", "line 2, column gpu_requests: it must be a whole number"),
        (HEADER + "0,a,1,99999999999,low", "line 2, column gpu_requests: no machine"),
        (HEADER + "0,a,1,2,Co-ex", "line 2, column gpu_requests: it must be 1"),
        (HEADER + "0,a,1,1", "line 2, column priority: '' is not one of"),
        (HEADER + "0,a,1,1,mps,", "line 2, column thread_percentage: mps needs"),
        (HEADER + "0,a,1,1,mps,101", "line 2, column thread_percentage: mps needs"),
        (HEADER + "0,a,1,1,mps,0.3", "line 2, column thread_percentage: it must be a whole number"),
        (HEADER + "2,5,a,1,1,mps,30", "line 2: '30' is past the last column"),
        (HEADER + '0,"a\nb",1,1,low\n0,"c,1,1,low\n0,d,1,1,low', "line 4: a quote is not closed"),
        ((HEADER + "0,é,1,1,low").encode("cp1252"), "line 2: this is not UTF-8"),
        (HEADER.encode("utf-16-le"), "line 1: this is not UTF-8"),
    ],
)
def test_a_bad_trace_names_the_place_and_the_cause(written, text, message):
    with pytest.raises(ValueError, match=message):
        dry_run(written(text))


def commands(path, template):
    return [job["command"] for job in json.loads(dry_run(path, template).stdout)]


@pytest.mark.parametrize("value", ["a b", "it's", "$(touch x); *", "{iterations}", "{}", "模型\\", ""])
def test_a_value_stays_one_argument_and_is_not_filled_in_turn(written, value):
    filled = commands(written(f"{HEADER}0,{value},7,1,low"), "train {model_name} '{{x}} {Model Name}' {{}}")
    assert filled == [["train", value, f"{{x}} {value}", "{}"]]


def test_a_value_keeps_its_bytes_in_an_ascii_locale(machine):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run = "-c", "from remote.cli.commands.replay import replay; replay()", TRACES / "clean.csv", "--dry_run"
    printed = machine.python(*run, "--command", "train {model_name}", env=ascii_only, encoding="utf-8").stdout
    assert json.loads(printed)[1]["command"] == ["train", "résumé_bert"]


def test_a_shells_script_takes_only_values_that_it_would_not_read(written):
    path = written(HEADER + "0,résumé_v1.0,7,1,low\n0,$(reboot),7,1,low")
    assert commands(path, "sh -c 'echo {iterations} > \"$1\"' sh {model_name}")[1][2:] == [
        'echo 7 > "$1"',
        "sh",
        "$(reboot)",
    ]
    with pytest.raises(ValueError, match=r"line 3, column model_name: the shell would read '\$\(reboot\)'"):
        commands(path, "nice /bin/bash -euc 'train {model_name}'")


def test_a_comma_in_a_column_of_the_users_own_is_kept_and_warned_of(written):
    result = dry_run(written("submit_time;gpu_requests;priority;Learning Rate\n0;1;low;0,01"), "train {learning_rate}")
    assert "line 2, column learning_rate: '0,01' is passed on with its comma" in result.output
    assert result.output.count('"0,01"') == 2


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (" ", "--command: there is no command"),
        ("train {model}", "--command: '{model}' names no column of the trace, which has {submit_time}, {model_name}"),
        ("train {}", "names no column"),
        ("train {model_name.__class__}", "names no column"),
        ("train {iterations:09}", "names no column"),
        ("train {model_name", "a brace without its partner"),
        ("train 'a", "a quote is not closed"),
        ("train \u2013size 1", "is not a plain space, quote or dash"),
        ("train > log", "no shell reads it, so '>'"),
        ("SEED=1 train", "no shell reads it, so 'SEED='"),
        ("{thread_percentage} x", "line 2, column thread_percentage: it is empty"),
        ("train" + " {model_name}" * 5000, "line 2: the command .* is over the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_template_names_the_cause(template, message):
    with pytest.raises(ValueError, match=message):
        dry_run(TRACES / "clean.csv", template)


def test_the_examples_trace_fits_the_command_in_its_readme():
    folder = CHECKOUT / "examples/replay"
    template = (folder / "README.md").read_text().split("--command '")[1].partition("'")[0]
    assert [command[1:3] for command in commands(folder / "trace.csv", template)] == [
        ["train.py", model] for model in ("cnn", "transformer", "mlp")
    ]
