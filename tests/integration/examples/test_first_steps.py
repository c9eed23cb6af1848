"""What a new user does first: a small script, and the guide's first ten minutes as they are printed."""

import re
import shlex
from collections import Counter

import pytest

from tests.support.machine import CHECKOUT
from tests.support.ports import free_port
from tests.support.waiting import until_gone

TUTORIAL = (CHECKOUT / "docs/guide.md").read_text().split("\n## ")[1]
COUNTER = """
    import remote

    @remote.remote_class
    class Counter:
        def add(self, a, b):
            return a + b

    remote.connect()
    print(Counter().add(1, 2))
"""


def test_a_script_runs_on_the_embedded_cluster(machine):
    result = machine.script(COUNTER)
    assert result.stdout == "3\n"
    assert result.stderr.startswith("xparl: started an embedded cluster") and result.stderr.count("\n") == 1
    assert machine.processes() == []


def test_the_same_script_finds_a_started_cluster(machine):
    address = machine.start("--cpu_num", 2)
    result = machine.script(COUNTER)
    assert result.stdout == "3\n"
    assert address in result.stderr
    assert [job["state"] for job in machine.status()["jobs"]] == ["succeeded"]


def tutorial_scripts():
    """pi.py after each of the first three steps. The third says to replace the last two lines."""
    plain, one_actor, ending = re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)
    return plain, one_actor, "".join(one_actor.splitlines(keepends=True)[:-2]) + ending


def promised_output(script):
    (output,) = re.findall(r"^print\(.*\)  # (.*\n)", script, re.MULTILINE)
    return output


@pytest.mark.parametrize("step", [1, 2, 3])
def test_the_guides_script_prints_what_the_guide_says(machine, step):
    script = tutorial_scripts()[step - 1]
    assert machine.python(machine.write("pi.py", script)).stdout == promised_output(script)
    assert machine.processes() == []


def test_the_guides_commands_spread_its_script_over_two_machines(machines):
    """The machines are two homes on loopback, so only the master's address differs from the guide."""
    hosts, port = {name: machines(name) for name in ("head", "node")}, free_port()
    head, script = hosts["head"], tutorial_scripts()[-1]
    head.write("pi.py", script)
    printed = {}
    for host, line in re.findall(r"^(\w+)\$ (.*)$", TUTORIAL, re.MULTILINE):
        program, command, *args = shlex.split(line.replace("head:6006", f"127.0.0.1:{port}"), comments=True)
        if command == "start":
            args += ["--host", "127.0.0.1", "--port", port]
        elif command == "stop":
            cluster = head.printed_status()
        run = {"xparl": hosts[host].xparl, "python": hosts[host].python}[program]
        printed[command] = run(command, *args, input=printed["token"] if command == "login" else "").stdout

    assert printed["pi.py"] == promised_output(script)
    assert list(Counter(job["worker"] for job in cluster["jobs"]).values()) == [2, 2]
    assert all(worker["id"] in printed["status"] for worker in cluster["workers"])
    until_gone([*head.processes(), *hosts["node"].processes()])


def test_the_script_for_users_of_ray_prints_what_its_page_says(machine):
    script = re.search(r"```python\n(.*?)```", (CHECKOUT / "docs/ray.md").read_text(), re.DOTALL)[1]
    promised = re.findall(r"^print\(.*\)  # (.*)$", script, re.MULTILINE)
    assert promised and machine.python(machine.write("ported.py", script)).stdout.splitlines() == promised
