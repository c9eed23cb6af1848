"""The example sweep, from a drop folder that no worker can see, while things die."""

import contextlib
import json
import os
import shutil
import sys

import psutil

from tests.support.drop import Drop, record_of
from tests.support.faults import QUICK, kill, until_workers
from tests.support.hosts import Network
from tests.support.machine import CHECKOUT

EXAMPLE = CHECKOUT / "examples" / "sweep"


def stop_simulation(host):
    """Whether one was stopped before its end, so that it cannot finish before its worker dies."""
    for process in host.processes():
        with contextlib.suppress(psutil.Error, OSError):
            if "ising.py" in process.cmdline():
                process.suspend()
                if "summary.json" not in os.listdir(f"/proc/{process.pid}/cwd"):
                    return True
                process.resume()
    return False


def test_every_input_gets_one_whole_result_though_a_worker_and_the_master_are_killed(tmp_path):
    with Network(tmp_path) as network:
        head, doomed, survivor = map(network.host, ("head", "doomed", "survivor"))
        head.start("--cpu_num", 0, *QUICK)
        for node in (doomed, survivor):
            node.join(head, "--cpu_num", 1)
        drop = Drop(head)
        shutil.copy(EXAMPLE / "ising.py", head.project)
        for user in ("ann", "bob"):
            head.python(EXAMPLE / "make_inputs.py", drop.root / user)
        for surplus in sorted(drop.root.glob("*/*.json"))[6:18]:
            surplus.unlink()
        inputs = sorted(drop.root.glob("*/*.json"))
        assert not doomed.path(drop.root).exists()

        def hosts():
            return [path.read_text().strip() for path in drop.root.glob("*/*.out/host")]

        drop.watch("--files", "ising.py", "--", sys.executable, "ising.py", "{}", pattern="*.json")
        drop.until(lambda: {"doomed", "survivor"} <= set(hosts()), "a result from each host")
        drop.until(lambda: stop_simulation(doomed), "a job on the doomed host")
        kill(*doomed.daemons("worker"))
        until_workers(head, 1)
        kill(*head.daemons("master"))
        assert len(hosts()) < len(inputs)
        drop.until_said("is away")
        head.start("--cpu_num", 0, *QUICK)

        records = []
        for path in inputs:
            settings, result = json.loads(path.read_text()), drop.result(path.with_suffix(".out"))
            summary = json.loads(result["summary.json"])
            assert (result["exitstatus"], summary["temperature"]) == ("0\n", settings["temperature"])
            assert len(result["table.csv"].splitlines()) == settings["sweeps"] + 1
            last_attempt = result["stdout.txt"].rpartition(" begins on survivor]\n")[2]
            assert last_attempt == f"Simulating {settings}\n{summary}\n"
            if settings["temperature"] < 2.1:
                assert abs(summary["magnetisation"] - summary["exact"]) < 0.02
            records.append(record_of(result)["job"])
            assert records[-1]["user"] == path.parent.name
        assert any(job["attempts"] > 1 for job in records)
        drop.until(lambda: not list(drop.root.glob(".xparl/jobs/*")), "an empty ledger")
        assert sorted(drop.root.glob("[!.]*/*")) == sorted([*inputs, *(path.with_suffix(".out") for path in inputs)])
        assert len(head.status()["jobs"]) == len(inputs) + drop.said().count("runs again")
        drop.kill()
