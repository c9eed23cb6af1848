"""`offer`, `discover` and `invite` between test hosts. Multicast must never be sent anywhere else."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess

import pytest

from tests.support.gpus import FakeGpu, Gpus
from tests.support.hosts import Network
from tests.support.machine import CHECKOUT
from tests.support.waiting import until


def heed_signals():
    """The tests may run in the background or under nohup, where these are ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Command:
    """`xparl` on a test host, with a terminal to type at."""

    def __init__(self, host, *args, **options):
        self._host, self._output = host, host.folder / f"output-{os.urandom(4).hex()}.txt"
        options["preexec_fn"] = heed_signals
        ours, theirs = pty.openpty()
        self._keyboard = os.fdopen(ours, "wb", buffering=0)
        with self._output.open("w") as output, os.fdopen(theirs) as terminal:
            self.process = host.spawn("-m", "remote", *args, stdin=terminal, stdout=output, stderr=output, **options)

    @property
    def output(self):
        return self._output.read_text()

    def shows(self, pattern):
        until(lambda: re.search(pattern, self.output) or self.process.poll() is not None, pattern, timeout=60)
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def types(self, line):
        self._keyboard.write(f"{line}\n".encode())

    def signal(self, number=signal.SIGINT):
        self._host.inside(self.process).send_signal(number)

    def ends(self, code, *words):
        assert self.process.wait(60) == code and "Traceback" not in self.output, self.output
        assert all(word in self.output for word in words), self.output
        self.close()

    def close(self):
        self._keyboard.close()


def offer(host, *flags, **options):
    command = Command(host, "offer", "--cpu_num", 1, *flags, **options)
    command.id = command.shows(r"with the id (\w+)")[1]
    return command


def invite(head, offered, *args):
    """Gives the command, and the code once both sides show it."""
    command = Command(head, "invite", *(args or (offered.id, "--yes")))
    code = command.shows(r"The code is (\d{3}-\d{3})")[1]
    offered.shows(f"The code is {code}")
    return command, code


def discover(host, count):
    def found():
        offers = json.loads(host.xparl("discover", "--json").stdout)
        return len(offers) == count and [offers]

    return until(found, f"{count} offers")[0]


def roles(head):
    return [holder["role"] for holder in json.loads(head.xparl("token", "list", "--json").stdout)]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_nothing_is_left(host):
    until(lambda: not host.processes(), "the end of all processes")
    assert list(host.path("/tmp").glob("xparl*")) == []


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("lan")) as network:
        yield network


@pytest.fixture(scope="module")
def head(network):
    """Its first network interface, which the master publishes, leads nowhere."""
    head = network.host("head")
    add_gpu(head, "10.88.0.1/24")
    head.run("ip", "route", "add", "default", "dev", "spare")
    head.start("--cpu_num", 0)
    return head


@pytest.fixture
def desk(network):
    desk = network.host(f"desk{len(network.hosts)}")
    yield desk
    assert_nothing_is_left(desk)


def add_gpu(host, address):
    host.run("ip", "link", "add", "name", "spare", "up", "type", "bridge")
    host.run("ip", "address", "add", address, "dev", "spare")


def test_cartpole_runs_on_an_invited_machine_which_leaves_no_trace_on_ctrl_c(head, desk):
    add_gpu(desk, "10.88.0.1/24")
    (desk.home / "tokens").mkdir(parents=True)
    (desk.home / "tokens/head_6006").write_text("the owner's own")
    before = files(desk.home)
    offered = offer(desk)
    invitation, code = invite(head, offered, desk.name)
    offered.shows(f"on head invites this machine, with 1 CPU and 0 GPUs, to the cluster at {head.ip}:6006")
    assert len(desk.processes()) == 1
    offered.types(code)
    invitation.types(code)
    invitation.ends(0, f"{desk.name} has joined as worker")
    assert sorted(roles(head)) == ["owner", "worker"] and files(desk.home) == before

    example = shutil.copy(CHECKOUT / "examples/cartpole.py", head.project)
    assert "on 100 fresh episodes" in head.python(example, "--generations", 1, check=False).stdout
    assert [job["hostname"] for job in head.status()["jobs"]] == [desk.name] * 4

    head.xparl("submit", "--files", "cartpole.py", "--", "sleep", 600)
    until(lambda: "sleep" in [process.name() for process in desk.processes()], "the job")
    offered.signal()
    offered.ends(0, "This machine has left the cluster")
    assert head.status()["workers"] == [] and roles(head) == ["owner"] and files(desk.home) == before


def test_files_that_nobody_fetched_outlast_the_offer(head, desk):
    offered = offer(desk)
    invitation, code = invite(head, offered)
    offered.types(code)
    invitation.types(code)
    invitation.ends(0, "has joined as worker")
    head.write("input", "weights")
    head.xparl("run", "--n_cpu", 0, "--files", "input", "--", "sh", "-c", "cat input > output")
    offered.signal()
    offered.ends(0, f"are kept in {desk.home}/unfetched/")
    assert [(path.name, path.read_text()) for path in desk.home.glob("unfetched/*/*")] == [("output", "weights")]


def test_an_offer_outlasts_invitations_that_come_to_nothing(head, desk):
    offered = offer(desk, "--preload", "no_such_module")

    invitation, _ = invite(head, offered)
    offered.types("no")
    invitation.ends(1, f"the owner of {desk.name} declined")

    invitation, _ = invite(head, offered)
    invitation.signal()
    invitation.ends(1, "the invitation is withdrawn")
    offered.shows("the inviter broke off. This machine is still on offer")

    invitation, _ = invite(head, offered)
    invitation.signal(signal.SIGKILL)
    invitation.close()
    offered.shows("the connection to the inviter broke")

    invitation, code = invite(head, offered)
    offered.types(code)
    invitation.ends(1, "no_such_module")
    offered.shows("no_such_module.*still on offer")
    assert len(desk.processes()) == 1

    invitation, _ = invite(head, offered)
    offered.signal(signal.SIGHUP)
    offered.ends(0, "The offer is withdrawn")
    invitation.ends(1, f"the owner of {desk.name} broke off")
    assert roles(head) == ["owner"] and not desk.home.exists()


STRANGER = r"""
import sys
from zeroconf import ServiceInfo, Zeroconf
from remote.launch.lan import mdns
from remote.launch.lan.offers import OfferedGpu, Offer
from remote.protocol.messages import PROTOCOL

ip, text = sys.argv[1], "\x1b[2J[red]x\n"
junk = ServiceInfo(mdns.SERVICE, f"junk.{mdns.SERVICE}", 1, properties=b"\x09key=\xff", parsed_addresses=[ip])
stale = Offer(text, bytes(range(32)), (ip,), 1, PROTOCOL, text, text, 0, 0, (OfferedGpu(text, 1),))
with Zeroconf([ip]) as zeroconf, mdns.announced(stale, [ip]):
    zeroconf.register_service(junk, cooperating_responders=True)
    print("ready", flush=True)
    sys.stdin.read()
"""


def test_discover_lists_offers_as_plain_text_and_invite_takes_no_guess(head, desk):
    gpus = Gpus(desk.folder / "gpus", [FakeGpu(), FakeGpu(), FakeGpu(model="Tesla T4", gib=16)])
    first = offer(desk, "--name", "lab", "--gpu_num", "all", "--port_range", "7000-7010", env=gpus.env)
    second = offer(desk, "--name", "lab")
    stranger = desk.spawn("-c", STRANGER, desk.ip)
    assert stranger.stdout.readline() == "ready\n"

    found = {one["id"]: one for one in discover(head, 3)}
    listed, (stale,) = found[first.id], found.keys() - {first.id, second.id}
    assert (listed["name"], listed["addresses"], listed["cpu"]) == ("lab", [desk.ip], 1)
    assert listed["gpus"][2] == {"model": "Tesla T4", "memory": 16 << 30} and 7000 <= listed["port"] <= 7010
    table = until(lambda: (shown := head.xparl("discover").stdout).count(desk.ip) == 3 and shown, "all three")
    assert "2 x NVIDIA A40 (48 GiB), 1 x Tesla T4 (16 GiB)" in table and table.count(r"\x1b[2J[red]x\n") == 4

    ambiguous, dead = Command(head, "invite", "lab", "--wait", 4), Command(head, "invite", stale, "--yes")
    ambiguous.ends(1, "2 machines are offered as lab", first.id, second.id)
    dead.ends(1, r"Error: \x1b[2J[red]x\n does not answer", r"Warning: \x1b[2J[red]x\n runs Python")
    stranger.communicate("")
    second.signal()
    second.ends(0)
    Command(head, "invite", "lab", "--yes").ends(1, "--yes needs the id")
    first.signal(signal.SIGTERM)
    first.ends(0)
    assert "invites" not in first.output + second.output


def test_the_offer_and_its_token_end_with_the_cluster_that_it_joined(network, desk):
    head = network.host("brief")
    head.start("--cpu_num", 0, "--host", head.ip)
    offered = offer(desk)
    invitation, code = invite(head, offered)
    offered.types(code)
    invitation.ends(0)
    offered.shows("This machine is worker")
    assert "No machine is on offer" in head.xparl("discover", "--wait", 1).stdout
    head.xparl("stop")
    offered.ends(0, "was stopped with its cluster", "no longer on offer")
    head.start("--cpu_num", 0)
    assert roles(head) == ["owner"]


def test_what_cannot_work_is_refused_before_anyone_is_asked(network):
    host = network.host("alone")

    def error(*args, **options):
        done = host.python(*args, check=False, **options)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    assert "To join unattended" in error("-m", "remote", "offer", stdin=subprocess.DEVNULL, input=None)
    without = "import sys; sys.modules['zeroconf'] = None; import remote.cli; remote.cli.main()"
    assert "pip install 'xparl[discovery]'" in error("-c", without, "discover")
    host.start("--cpu_num", 0, "--host", "127.0.0.1")
    assert "the master listens only on 127.0.0.1:6006" in error("-m", "remote", "invite", "desk")
    host.run("ip", "link", "set", "eth0", "down")
    assert "this machine is on no network" in error("-m", "remote", "discover")
