"""A client that reaches only the master's port: through a real `ssh -L`, and behind a firewall."""

import contextlib
import json
import subprocess

import pytest

from tests.support.console import Console
from tests.support.faults import PAST_EVERY_TIMEOUT_S, frozen, kill, until_workers
from tests.support.hosts import Network
from tests.support.refusal import refusal
from tests.support.sshd import Sshd
from tests.support.waiting import until, until_gone

TIMEOUTS = "--worker_timeout", 3
TUNNEL = "localhost:7007"
WARNING = "is relayed by the master"
DROP, REFUSE = "drop", "reject with tcp reset"


def wall(host, stranger, verdict, but=0):
    """Keep the stranger from every port of the host but one. Without a verdict, from none."""
    rule = f"ip saddr {stranger.ip} tcp dport != {but} counter {verdict};" if verdict else ""
    host.run("nft", f"flush ruleset; table ip wall {{ chain input {{ type filter hook input priority 0; {rule} }}; }}")


def knocks(host):
    """How many packets its wall has stopped."""
    return int(host.run("nft", "list", "ruleset").partition("counter packets ")[2].split()[0])


class Scene:
    def __init__(self, network):
        self.head, self.node, self.laptop = head, node, laptop = list(map(network.host, ("head", "node", "laptop")))
        head.start("--cpu_num", 1, *TIMEOUTS)
        node.join(head, "--cpu_num", 4)
        Sshd(head).admit(laptop)
        self.token, self.ssh = head.token(), None

    def dig(self):
        """Leave only ssh open, and start the tunnel if it is not there."""
        wall(self.head, self.laptop, DROP, but=22)
        wall(self.node, self.laptop, DROP)
        if self.ssh is None or self.ssh.poll() is not None:
            forward = "-N", "-L", "7007:localhost:6006", "head"
            self.ssh = self.laptop.start_program("ssh", *forward, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            until(lambda: ":7007" in self.laptop.run("ss", "-ltn"), "the tunnel")

    def relayed_connections(self):
        """Those that the master has made, as it does for nothing else."""
        (master,) = self.head.daemons("master")
        return [each for each in master.net_connections() if each.raddr and each.laddr.port != 6006]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("laptops")) as network:
        scene = Scene(network)
        scene.dig()
        scene.laptop.xparl("login", TUNNEL, input=scene.token)
        yield scene


@pytest.fixture
def scene(shared):
    shared.dig()
    return shared


@contextlib.contextmanager
def firewalled(scene, verdict, but=0):
    """A client that reaches the master's port itself."""
    wall(scene.head, scene.laptop, verdict, but=6006)
    wall(scene.node, scene.laptop, verdict, but)
    client = Console(scene.laptop, "remote.connect('head:6006')", env={"XPARL_TOKEN": scene.token})
    yield client
    client.exit()


def test_through_ssh_actors_on_every_worker_are_called_and_heard_with_one_warning(scene):
    client = Console(scene.laptop)
    client("a, b = start(host='head'), start(host='node')")
    assert client("outcomes([x.add(1) for x in (a, b) for _ in range(500)])") == [*range(1, 501)] * 2
    assert client("big = os.urandom(20 << 20); b.echo(big).get() == big")
    client("""remote.gather([a.run("print('from the head')"), b.run("print('from the node')")])""")
    until(lambda: "from the head" in client.output and "from the node" in client.output, "their output")
    client("""
        if not (child := os.fork()):
            os._exit(b.add(1).get() != 501)
    """)
    assert client("os.waitpid(child, 0)[1], b.add(1).get()") == [0, 502]
    assert client("start(host='node').run('bytes(9 << 20)').get() == bytes(9 << 20)"), "its last reply is whole"
    assert knocks(scene.node) == 0, "a worker's address may be a stranger's on the laptop's network"
    assert "exited with code 7" in client.error("""b.run("die('exit')").get()""")
    assert client.output.count(WARNING) == 1
    client.exit()
    until(lambda: not scene.relayed_connections(), "the master to close what it had opened")


def test_through_ssh_the_commands_work(scene):
    laptop = scene.laptop
    job = laptop.write("job.sh", "echo said; echo kept > result; exit 3")
    ran = laptop.xparl("run", "--name", "job", "--host", "node", "--files", job.name, "--", "sh", job.name, check=False)
    assert (ran.returncode, ran.stdout, ran.stderr.count(WARNING)) == (3, "said\n", 1)
    assert laptop.xparl("logs", "job").stdout == "said\n"
    laptop.xparl("fetch", "job", "--to", "fetched")
    assert [path.read_text() for path in laptop.project.glob("fetched/*/*")] == ["kept\n"]
    assert "exited with code 3" in laptop.xparl("explain", "job").stdout
    client = Console(laptop)
    client("a = start(name='busy'); a.pid().get(); call = a.run('await_file(\"never\")')")
    until(lambda: "await_file" in laptop.xparl("stack", "busy").stdout, "the stack")
    client("remote.destroy(a, force=True)")
    client.exit()
    findings = json.loads(laptop.xparl("doctor", "--json").stdout)
    assert [each["result"] for each in findings if "through the master" in each["text"]] == ["ok", "ok", "warning"]


@pytest.mark.parametrize("verdict", [REFUSE, DROP])
def test_a_blocked_port_is_tried_once_and_then_the_relay_is_remembered(scene, verdict):
    with firewalled(scene, verdict) as client:
        assert client("a = start(host='node'); a.add(1).get()") == 1
        client("""a.run("print('heard')").get()""")
        until(lambda: "heard" in client.output, "its output")
        assert (tried := knocks(scene.node))
        assert client("start(host='node').add(2).get()") == 2
        assert knocks(scene.node) == tried
        assert client.output.count(WARNING) == 1


def test_with_only_the_jobs_ports_blocked_calls_are_relayed(scene):
    port = next(worker["port"] for worker in scene.head.status()["workers"] if worker["hostname"] == "node")
    with firewalled(scene, REFUSE, but=port) as client:
        assert client("start(host='node').add(1).get()") == 1
        assert client.output.count(WARNING) == 1


def test_neither_a_dead_actor_nor_a_busy_one_is_mistaken_for_a_blocked_port(scene):
    with firewalled(scene, None) as client:
        pid, _ = client("""
            import pickle
            dead, busy = start(host="node"), start(host="node")
            remote.gather([dead.pid(), busy.pid()])
        """)
        client("open('handles', 'wb').write(pickle.dumps([dead, busy]))")
        with firewalled(scene, None) as newcomer:
            newcomer("import pickle; dead, busy = pickle.load(open('handles', 'rb'))")
            kill(scene.node.process(pid))
            assert "SIGKILL" in newcomer.error("dead.add(1).get()")
            client("held = busy.run('hold_gil(2)')")
            assert newcomer("busy.add(1).get()") == 1
            assert WARNING not in newcomer.output
            until(lambda: not scene.relayed_connections(), "the connection that lost to be closed")


def test_a_client_that_holds_the_gil_keeps_its_connections_and_the_last_replies_of_ended_actors(scene):
    client = Console(scene.laptop)
    client(f"""
        a, ending = start(host="node"), start(host="node")
        remote.gather([a.pid(), ending.pid()])
        calls = [each.run("time.sleep(0.5) or bytes(7 << 20)") for each in (a, ending)]
        del ending
        time.sleep(0.1)  # for the relay's thread to pass the calls on
        hold_gil({PAST_EVERY_TIMEOUT_S})
    """)
    assert client("[len(call.get()) for call in calls], a.add(1).get()") == [[7 << 20] * 2, 1]
    client.exit()


def test_a_tunnel_that_goes_silent_or_breaks_fails_pending_calls_and_repeats_none(scene):
    client = Console(scene.laptop)
    client("a = start(host='node', name='kept', detached=True); a.echo(0).get(); b = start(host='node')")
    mortal = scene.node.process(client("b.pid().get()"))
    ssh = scene.laptop.inside(scene.ssh)
    with frozen(ssh):
        error = client.error("a.echo(1).get()")
        assert error.startswith("ClusterError") and "the master was silent" in error and "may or may not" in error
        client("call = a.echo(2)")
        kill(ssh)
    scene.ssh.kill()
    scene.ssh.wait()
    assert "unreachable" in client.error("call.get()")
    until_gone([mortal])
    scene.dig()
    assert client("a.echo(3).get(); a.seen") == [0, 3]
    client("remote.destroy(a)")
    client.exit()


def test_a_restarted_master_fails_pending_calls_and_carries_later_ones(scene):
    client = Console(scene.laptop)
    go = scene.node.project / "go"
    client(f"""a = start(host='node'); call = a.run("note('{go}.x', 1) or await_file('{go}') or self.add(1)")""")
    until(go.with_suffix(".x").exists)
    kill(*scene.head.daemons("master"))
    assert "may or may not have run" in client.error("call.get()")
    assert "a tunnel with no master" in refusal(scene.laptop, "status")
    go.touch()
    scene.head.start("--cpu_num", 1, *TIMEOUTS)
    until_workers(scene.head, 2)
    assert client("a.add(1).get()") == 2
    client.exit()


def test_without_encryption_a_stranger_at_the_workers_address_is_not_shown_the_password(tmp_path):
    with Network(tmp_path) as network:
        head, laptop = network.host("head"), network.host("laptop")
        address = "10.88.0.1"
        for host in (head, laptop):
            host.run("ip", "address", "add", f"{address}/32", "dev", "lo")
        head.start("--cpu_num", 1, "--no_encryption", "--advertise", address, "--port_range", "8000-8001")
        laptop.login(head)
        client = Console(laptop)
        client("""
            import zmq
            stranger = zmq.Context().socket(zmq.ROUTER)
            stranger.plain_server, stranger.zap_domain = True, b"any"
            passwords = stranger.context.socket(zmq.REP)
            passwords.bind("inproc://zeromq.zap.01")
            stranger.bind("tcp://*:8000"), stranger.bind("tcp://*:8001")
        """)
        assert client("start().add(1).get(), passwords.poll(0)") == [1, 0]
        assert client.output.count(WARNING) == 1
