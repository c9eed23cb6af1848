"""`token` and `login`, and what one user's token can do to another's jobs."""

import contextlib
import json
import os
import pty
import termios

import pytest

from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.system.host import Address
from remote.transport.session import Session
from tests.support.machine import Machine
from tests.support.ports import free_port
from tests.support.refusal import refusal
from tests.support.waiting import until

DIARY = """
    import pathlib, pickle, sys, remote

    @remote.remote_class(detached=True, name=sys.argv[1], n_cpu=0, private_folder=True)
    class Diary:
        def read(self):
            print("private words", flush=True)
            pathlib.Path("page").write_text("private page")
            return "private result"

    remote.connect(show_logs=False)
    diary = Diary()
    diary.read()
    pathlib.Path("handle").write_bytes(pickle.dumps(diary))
    print(remote.info(diary).id)
"""
READER = """
    import pickle, sys, remote

    remote.connect(show_logs=False)
    diary = pickle.load(open(sys.argv[1], "rb"))
    for _ in sys.stdin:
        try:
            print(diary.read(), flush=True)
        except (remote.exceptions.ClusterError, remote.exceptions.ActorDiedError) as error:
            print("refused:", str(error).splitlines()[0], flush=True)
"""


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("owner"))) as machine:
        machine.start("--cpu_num", 1, "--debug")
        yield machine


def add_token(owner, *args):
    return owner.xparl("token", "add", *args).stdout


@pytest.fixture
def member(owner, machines):
    def make(name):
        machine = machines(name)
        machine.xparl("login", owner.address, input=add_token(owner, name))
        return machine

    return make


def write_diary(machine, name):
    return machine.script(DIARY, name).stdout.split()[-1], machine.project / "handle"


def test_tokens_are_added_listed_and_revoked_by_the_owner_alone(owner, machine):
    added = owner.xparl("token", "add", "zoë")
    assert added.stdout.count("\n") == 1 and "can run code as each other" in added.stderr
    assert "as zoë" in machine.xparl("login", owner.address, input=added.stdout).stdout
    assert machine.token() == added.stdout.strip()
    assert {"name": "zoë", "role": "user"} in json.loads(owner.xparl("token", "list", "--json").stdout)
    assert "zoë" in owner.xparl("token", "list").stdout
    for args in (("add", "other"), ("revoke", "zoë"), ("list",)):
        assert "only the cluster's owner" in refusal(machine, "token", *args)
    assert "already has a token" in refusal(owner, "token", "add", "zoë")
    assert "letters, digits" in refusal(owner, "token", "add", "../x")
    assert "has no token" in refusal(owner, "token", "revoke", "nobody")
    owner.xparl("token", "revoke", "zoë")
    message = refusal(machine, "status")
    assert "revoked" in message and f"xparl login {owner.address}" in message


def test_tokens_work_as_people_paste_them(owner, machine):
    token = owner.token()
    for pasted in (f"  {token}  \r\n", f"\ufeff'{token}'", f'"{token[:60]}\n  {token[60:]}"\n'):
        assert "Logged in" in machine.xparl("login", owner.address, input=pasted).stdout
        assert machine.xparl("token", env={"XPARL_TOKEN": pasted}).stdout == f"{token}\n"


def test_a_bad_login_repeats_no_secret_and_keeps_the_good_one(owner, machine, machines):
    other = machines("other")
    other.start("--cpu_num", 0)
    token = owner.token()
    machine.xparl("login", owner.address, input=token)
    for pasted, why in [
        ("", "is not an xparl token"),
        (token[:-9], "cut short or mistyped"),
        (token.replace("xparl1", "xparl2"), "newer release"),
        (other.token(), "for another cluster"),
    ]:
        message = refusal(machine, "login", owner.address, input=pasted)
        assert why in message and token[20:40] not in message and (pasted[20:40] or token) not in message
    assert machine.token() == token
    assert "It came from XPARL_TOKEN" in refusal(machine, "status", env={"XPARL_TOKEN": other.token()})


def test_a_login_never_costs_the_owner_their_token(owner):
    token = owner.token()
    assert "would replace the owner's token" in refusal(owner, "login", owner.address, input=add_token(owner, "guest"))
    assert owner.xparl("token").stdout == f"{token}\n"


def test_a_damaged_token_of_another_cluster_is_no_obstacle(owner, member):
    machine = member("careless")
    (machine.home / "tokens" / f"elsewhere_{owner.address.partition(':')[2]}").write_text("")
    assert machine.status()["address"] == owner.address


def test_login_at_a_terminal_does_not_echo(owner, machine):
    token = owner.token()
    keyboard, terminal = pty.openpty()
    with open(keyboard, "r+b", buffering=0) as keys:
        login = machine.spawn("-m", "remote", "login", owner.address, stdin=terminal, start_new_session=True)
        until(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO, "the echo to be turned off")
        assert login.stderr.read(9) == "Token for"
        keys.write(f"{token}\n".encode())
        assert login.wait(60) == 0 and "Logged in" in login.stdout.read()
        os.write(terminal, b"end")
        os.close(terminal)
        assert keys.read(1000) == b"end"


def test_a_workers_token_can_only_join(owner, machines):
    node = machines("node", env={"XPARL_TOKEN": add_token(owner, "node", "--worker"), "XPARL_ADDRESS": owner.address})
    assert "only be used to join" in refusal(node, "status")
    node.xparl("connect", "--cpu_num", 1)
    assert len(owner.status()["workers"]) == 2
    owner.xparl("token", "revoke", "node")
    until(lambda: not node.processes(), "the worker to end")
    assert len(owner.status()["workers"]) == 1


def test_only_its_user_and_the_owner_reach_a_job(owner, member):
    first, second = member("first"), member("second")
    job, handle = write_diary(first, "diary")
    assert job in second.xparl("status").stdout and "running" in second.xparl("explain", job).stdout
    for command in ("logs", "fetch", "stack", "cancel"):
        assert "belongs to first" in refusal(second, command, job)
    assert second.script(READER, handle, input="\n").stdout.startswith("refused:")
    assert first.xparl("logs", job).stdout == "private words\n"

    for allowed in (first, owner):
        assert "private result" in allowed.script(READER, handle, input="\n").stdout
        assert "private words" in allowed.xparl("logs", job).stdout
        assert "most recent call first" in allowed.xparl("stack", job).stdout
        allowed.xparl("fetch", job)
        assert (allowed.project / job / "page").read_text() == "private page"
    assert owner.xparl("cancel", job).stdout == f"Cancelled {job}.\n"


@pytest.mark.parametrize("flags", [(), ("--no_encryption",)], ids=["encrypted", "plain"])
def test_a_distant_caller_needs_the_right_token_too(machines, flags):
    head = machines("head", env={"XPARL_TRANSPORT": "tcp"})
    head.start("--cpu_num", 1, *flags)
    _, handle = write_diary(head, "diary")
    assert head.script(READER, handle, input="\n").stdout == "private result\n"
    other = {"XPARL_TOKEN": add_token(head, "other")}
    assert head.script(READER, handle, input="\n", env=other).stdout.startswith("refused:")


def test_the_worker_itself_keeps_users_apart(owner):
    """The commands refuse early, by themselves, so this asks as a modified command would."""
    job, _ = write_diary(owner, "owners")
    token = Token.parse(add_token(owner, "curious"), "the new token")
    address = Address.parse(owner.address)
    with Session.with_master(address, token) as master:
        (spec,) = master.ask(m.GetWorkers(), m.Workers).workers
    with Session.with_worker(spec, address, token.secret) as worker:
        for question in (m.ReadLog(job, 0), m.ListFiles(job, 0), m.ReadFile(job, b"page", 0), m.Inspect(job, True)):
            with pytest.raises(ClusterError, match="belongs to"):
                worker.ask(question, m.Done)


def test_a_revoked_token_stops_working_on_open_connections(owner, member):
    leaver = member("leaver")
    job, handle = write_diary(leaver, "diary")
    reader = leaver.spawn(leaver.write("reader.py", READER), handle)
    follower = leaver.spawn("-m", "remote", "logs", "-f", job)
    print(file=reader.stdin, flush=True)
    assert reader.stdout.readline() == "private result\n"
    assert follower.stdout.readline() == "private words\n"

    owner.xparl("token", "revoke", "leaver")
    assert follower.wait(60) == 1 and "revoked" in follower.stderr.read()
    answer = reader.communicate("\n", 60)[0]
    assert "refused:" in answer and "private result" not in answer
    until(lambda: "cancelled" in owner.xparl("explain", job).stdout, "the job to end")


def test_secrets_reach_no_log_command_line_or_output(owner, machines):
    tokens = [owner.token(), add_token(owner, "discreet").strip()]
    node = machines("node", env={"XPARL_TOKEN": tokens[1], "XPARL_ADDRESS": owner.address})
    results = [node.xparl("connect", "--debug"), node.script(DIARY, "discreet")]
    job = results[-1].stdout.split()[-1]
    for args in (("status",), ("status", "--json"), ("doctor",), ("explain", job, "--json"), ("token", "list")):
        results.append(owner.xparl(*args, check=False))
    seen = [(result.stdout + result.stderr).encode() for result in results]
    for machine in (owner, node):
        seen += [" ".join(process.cmdline()).encode() for process in machine.processes()]
        logs = [path for path in machine.home.glob("hosts/**/*") if path.is_file() and "log" in path.name]
        assert logs
        seen += [path.read_bytes() for path in logs]
    for token in tokens:
        secret = Token.parse(token, "the token").secret
        for form in (token[-40:].encode(), secret, secret.hex().encode(), repr(secret).encode()):
            assert not any(form in text for text in seen)


def test_the_owner_revokes_a_users_key_to_the_monitor(machine):
    machine.start("--cpu_num", 0, monitor=True)
    ann = machine.add_user("ann")
    before = [machine.ask(m.GetMonitorKey(), m.MonitorKey, token) for token in (None, ann)]
    assert "Revoked the monitor key of ann" in machine.xparl("monitor", "--revoke", "--user", "ann").stdout
    after = [machine.ask(m.GetMonitorKey(), m.MonitorKey, token) for token in (None, ann)]
    assert before[0] == after[0] and before[1] != after[1]


def test_the_address_may_come_before_or_after_the_subcommand(owner):
    wrong = {"XPARL_ADDRESS": f"127.0.0.1:{free_port()}"}
    for words in (["--address", owner.address, "list"], ["list", "--address", owner.address]):
        assert "owner" in owner.xparl("token", *words, env=wrong).stdout
