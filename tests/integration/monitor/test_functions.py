"""A program's functions and values, in the monitor's API, metrics and pages, and in `xparl status`."""

import pytest
from playwright.sync_api import expect

from remote.protocol.records import HeldValues
from remote.resources import GIB, MIB
from tests.support.browser import MARKUP, chromium_path, panel
from tests.support.fake_members import Crowd
from tests.support.waiting import until, until_gone
from tests.support.web import Visitor

expect.set_options(timeout=40_000)

_PROGRAM = """
    import sys, time
    import remote

    def invert(number):
        return 1 / number

    @remote.remote_function(n_cpu=2)
    def ponder():
        time.sleep(3600)

    invert.__name__ = sys.argv[1]
    client = remote.connect(show_logs=False)
    remote.remote_function(invert).map(range(4), return_exceptions=True)
    calls = [ponder() for _ in range(3)]
    print(client.client_id, flush=True)
    sys.stdin.read()
"""


def start_program(machine, name, user=None):
    """Returns the client's id, once the master knows of all its calls."""
    machine.start("--cpu_num", 2, monitor=True)
    token = machine.add_user(user) if user else machine.token()
    process = machine.spawn(machine.write("calls.py", _PROGRAM), name, env={"XPARL_TOKEN": token})
    client = process.stdout.readline().strip()
    assert client, process.stderr.read()
    until(lambda: counts(machine.status()) == [(name, 0, 0, 3, 1), ("ponder", 2, 1, 0, 0)])
    return client


def counts(status):
    functions = (function for client in status["clients"] for function in client["functions"])
    return [tuple(each[key] for key in ("name", "waiting", "running", "done", "failed")) for each in functions]


def test_other_users_see_no_functions_and_a_restarted_master_is_told_again(machine):
    client = start_program(machine, "secret_plan", "ann")
    owner, bob, before = Visitor.of(machine), Visitor.of(machine, machine.add_user("bob")), counts(machine.status())
    for path in ("/api/v1/cluster", "/ui/clients"):
        until(lambda path=path: counts(owner.get(path)) == before)
        assert client.encode() in bob.ask(path).body and b"secret_plan" not in bob.ask(path).body
    assert f"{client} ponder 2 1 0 0 0 -" in " ".join(machine.xparl("status").stdout.split())
    masters = machine.daemons("master")
    masters[0].kill()
    until_gone(masters)
    machine.start("--cpu_num", 2, monitor=True, port=machine.address.partition(":")[2])
    until(lambda: counts(machine.status()) == before)


@pytest.mark.skipif(not chromium_path(), reason="needs chromium on PATH")
def test_the_pages_show_functions_and_values_and_a_name_stays_text(machine, visit):
    client, visitor = start_program(machine, MARKUP), Visitor.of(machine)
    page = visit(visitor, "#/clients")
    with Crowd(machine.address, machine.token()) as crowd:
        crowd.values = (HeldValues(client, 3, 6 * MIB, GIB),)
        for hostname in ("node-1", "node-2"):
            crowd.add_worker(hostname, cpus=1)
        expect(page.locator("tbody td").nth(6)).to_have_text("12 MiB")
        metrics = visitor.ask("/metrics").body.decode()
        assert f'xparl_client_values{{client="{client}",user=' in metrics
        assert 'xparl_worker_values_memory_bytes{host="node-1"' in metrics
        page.get_by_role("link", name="calls.py").click()
        expect(panel(page, "Details")).to_contain_text("6 values: 12 MiB in memory, 2 GiB on disk")
        rows = panel(page, "Functions").locator("tbody tr")
        expect(rows.first).to_contain_text(f"{MARKUP}00310")
        expect(rows.last).to_have_text("ponder21000\N{EN DASH}\N{EN DASH}\N{EN DASH}")
        assert not page.locator("main img, main b").count()
        page.get_by_role("link", name="Workers").click()
        expect(page.get_by_role("article", name="node-1")).to_contain_text("6 MiB of values")
