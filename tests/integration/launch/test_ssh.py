"""`xparl launch ssh`, through the real ssh and sshd."""

import json
import signal
import sys

import pytest

from tests.support.cartpole import progress, run_example
from tests.support.hosts import Network
from tests.support.refusal import refusal
from tests.support.sshd import Sshd, ssh_folder
from tests.support.waiting import until


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("ssh")) as network:
        yield network


@pytest.fixture(scope="module")
def head(network):
    head = network.host("head")
    head.start("--cpu_num", 0)
    return head


@pytest.fixture
def server(network, head):
    """Makes hosts that let `head` log in."""

    def make(name, **options):
        sshd = Sshd(network.host(name), **options)
        sshd.admit(head)
        return sshd.host

    return make


def launch(head, hosts, *flags, **options):
    """Gives the result, and what it says of each host."""
    result = head.xparl("launch", "ssh", "--hosts", "-", *flags, input=hosts, **options)
    return result, dict(line.split(maxsplit=1) for line in result.stdout.splitlines() if "  " in line)


def tokens(head):
    return {holder["name"]: holder["role"] for holder in json.loads(head.xparl("token", "list", "--json").stdout)}


def strays(host):
    return [process for process in host.processes() if process.name() != "sshd"]


def test_hosts_join_once_with_tokens_of_their_own_and_run_cartpole(head, server):
    one, two = server("one"), server("two", port=2222)
    (ssh_folder(head) / "config").write_text("Host first\nHostName one\nRequestTTY force\nRemoteCommand top\n")
    odd = "it's $(touch pwned); a folder"
    _, said = launch(head, "first\n", "--cpu_num", 2, "--state_dir", f"~/{odd}")
    assert said["first"].startswith("joined: worker w") and "offers 2 CPUs" in said["first"]
    assert sorted(path.name for path in ssh_folder(one).parent.iterdir()) == [".ssh", odd]

    (python := ssh_folder(two).parent / odd).write_text(f'#!/bin/sh\nprintf Welcome\nexec {sys.executable} "$@"\n')
    python.chmod(0o700)
    hosts = f"first\nroot@two:2222\n{two.ip}:2222\n"
    result, said = launch(head, hosts, "--cpu_num", 2, "--python", f"~/{odd}")
    assert said.pop("first").startswith("already there")
    assert sorted(text.partition(":")[0] for text in said.values()) == ["already there", "joined"]
    assert result.stdout.endswith("1 joined, 2 already there.\n")
    assert sorted(worker["hostname"] for worker in head.status()["workers"]) == ["one", "two"]
    assert sorted(tokens(head).values()) == ["owner", "worker", "worker"] and "ssh-first" in tokens(head)
    for process in one.processes() + two.processes():
        assert "xparl1-" not in repr((process.cmdline(), process.environ()))

    assert len(progress(run_example(head, "--generations", 1, check=False))) == 1
    assert sorted(job["hostname"] for job in head.status()["jobs"]) == ["one", "one", "two", "two"]

    for name in set(tokens(head)) - {"root"}:
        head.xparl("token", "revoke", name)
    until(lambda: not strays(one) + strays(two), "the workers to leave")


def test_each_error_is_named_and_leaves_nothing(network, head, server):
    def with_package(port, **files):
        for name, text in files.items():
            odd.write(f"{port}/remote/{name}.py", text)
        Sshd(odd, port, {"PYTHONPATH": odd.project / str(port)}).admit(head)

    odd, walled = network.host("odd"), server("walled")
    Sshd(odd, 1).authorize(head)
    Sshd(odd, 2).introduce(head)
    with_package(4, __init__="", _version="VERSION = '0.0.1'")
    with_package(5, __init__="import a_lost_dependency")
    (ssh_folder(head) / "config").write_text("Host behind\nProxyJump odd:2\n")
    (dialog := head.write("dialog", "#!/bin/sh\nexec sleep 600\n")).chmod(0o700)
    rules = "table ip wall { chain out { type filter hook output priority 0; tcp dport 6006 drop; }; }"
    walled.run("nft", rules)
    causes = {
        "odd:1": "host key: it is not known",
        "odd:2": "refused login: root@odd: Permission denied",
        "behind": "refused login: root@odd: Permission denied",
        "odd:4": f"wrong version: {sys.executable} has xparl 0.0.1",
        "odd:5": f"{sys.executable} failed: ModuleNotFoundError: No module named 'a_lost_dependency'",
        "odd:6": "unreachable: connect to host odd port 6: Connection refused",
        "walled": f"cannot reach the master: the master at {head.address} is unreachable",
    }
    before = tokens(head)
    result, said = launch(head, "\n".join(causes), check=False, env={"SSH_ASKPASS": dialog, "DISPLAY": ":0"})
    assert {host: said[host].removeprefix("failed: ")[: len(cause)] for host, cause in causes.items()} == causes
    assert result.returncode == 1 and result.stderr.startswith("Error: 7 failed.")
    assert tokens(head) == before
    until(lambda: not strays(odd) + strays(walled), "the far ends to exit")


def test_connections_that_a_jump_host_drops_are_tried_again(head, server):
    jump = server("jump", settings="MaxStartups 1\n")
    (ssh_folder(head) / "config").write_text("Host far*\nProxyJump jump\nHostName jump\nPort 2\n")
    Sshd(jump, 2).admit(head)
    _, said = launch(head, "far1\nfar2\nfar3\n", "--python", "/no/python", check=False)
    assert [text.partition(": there is no")[0] for text in said.values()] == ["failed: xparl missing"] * 3
    assert "MaxStartups" in (jump.folder / "sshd-22" / "log").read_text()


def test_a_silent_host_and_a_missing_install_are_named(network, head, server):
    (python := server("bare").write("python", f'#!/bin/sh\nexec {sys.executable} -I -S "$@"\n')).chmod(0o700)
    assert (
        f"xparl missing: {sys.executable} does not" in launch(head, "bare", "--python", python, check=False)[1]["bare"]
    )
    assert "there is no /no/python" in launch(head, "bare", "--python", "/no/python", check=False)[1]["bare"]
    network.cut(server("silent"))
    assert "unreachable: no answer in 0.5 s" in launch(head, "silent", "--timeout", 0.5, check=False)[1]["silent"]
    assert not [process for process in head.processes() if process.name() == "ssh"]


def test_ctrl_c_ends_a_worker_that_is_starting_and_revokes_its_token(head, server, network):
    slow = network.host("slow")
    slow.write("endless.py", f"import time; open({str(slow.project / 'began')!r}, 'w'); time.sleep(600)")
    Sshd(slow, env={"PYTHONPATH": f"{slow.env['PYTHONPATH']}:{slow.project}"}).admit(head)
    before = tokens(head)
    running = head.spawn("-m", "remote", "launch", "ssh", "--hosts", head.write("hosts", "slow"), "--preload=endless")
    until((slow.project / "began").exists, "the worker to be starting")
    assert tokens(head) == before | {"ssh-slow": "worker"}
    head.inside(running).send_signal(signal.SIGINT)
    assert running.communicate(timeout=60) == ("", "Error: interrupted, and nothing is left on 1 host(s)\n")
    assert tokens(head) == before
    until(lambda: not strays(slow), "the worker to end")


def test_a_bad_hosts_file_is_refused_before_any_host_is_tried(head):
    hosts = head.write("bad", "\ufeffone\r\n-oProxyCommand=touch pwned\r\n")
    assert "line 2: '-oProxyCommand=touch pwned' starts with a dash" in refusal(head, "launch", "ssh", "--hosts", hosts)
