"""`breakpoint()` in remote code opens pdb in the program's terminal, or in that of `xparl debug`."""

import os
import pty
import re
import select
import signal
import subprocess
import textwrap
import time

import pytest

from tests.support.machine import Machine
from tests.support.places import Place

PROGRAM = """
import asyncio, os, sys, time
import remote

@remote.remote_class(n_cpu=0)
class Counter:
    def add(self, x):
        breakpoint()
        y = x + 1
        return y

    def divide(self, x):
        secret = 6 * 7
        return secret / x

    def nested(self):
        return Counter().add(10)

    def is_traced(self):
        return sys.gettrace() is not None

def outcome(function, *args):
    try:
        print("gave", function(*args), flush=True)
    except BaseException as error:
        print("raised", type(error).__name__, str(error).partition("\\n")[0], flush=True)
"""


class Screen:
    """A process with a pseudo-terminal as its input and output."""

    def __init__(self, machine, *args, env=(), has_input=True):
        self._fd, far_end = pty.openpty()
        stdin = far_end if has_input else subprocess.DEVNULL
        self.process = machine.spawn(*args, env=env, stdin=stdin, stdout=far_end, stderr=far_end)
        os.close(far_end)
        self._unread = ""

    def expect(self, pattern):
        deadline = time.monotonic() + 60
        while not (found := re.search(pattern, self._unread, re.DOTALL)):
            assert select.select([self._fd], [], [], max(deadline - time.monotonic(), 0))[0], self._unread
            try:
                self._unread += os.read(self._fd, 65536).decode()
            except OSError:
                raise AssertionError(f"it ended without {pattern!r}:\n{self._unread}") from None
        self._unread = self._unread[found.end() :]
        return found

    def type(self, keys):
        """Type at the next prompt, and return what was shown before it."""
        shown = self.expect(r"(.*?)\(Pdb\) ")[1]
        os.write(self._fd, keys.encode())
        return shown

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("debugging"))
    machine.start("--cpu_num", 4)
    yield machine
    machine.close()


@pytest.fixture
def screens():
    made = []

    def make(*args, **options):
        made.append(Screen(*args, **options))
        return made[-1]

    yield make
    for screen in made:
        screen.close()


def program(machine, source, connect=""):
    return machine.write("main.py", f"{PROGRAM}\nremote.connect({connect})\n{textwrap.dedent(source)}")


def test_pdb_steps_continues_and_quits_and_the_actor_lives_on(machine, screens):
    source = """
        a = Counter()
        for x in range(4):
            outcome(a.add, x)
        outcome(a.is_traced)
        outcome(a.nested)
        outcome(a.divide, 0)
        a.add(5)
    """
    screen = screens(machine, program(machine, source, "cpu_num=1"), env={"XPARL_POST_MORTEM": "1"})
    assert re.search(r"Counter \(\w+\) is stopped in add at .*main.py:\d+", screen.type("where\n"))
    assert "remote/job" not in screen.type("list\n")
    assert "y = x + 1" in screen.type("x = 100\n")
    screen.type("continue\n")
    screen.expect("gave 101")
    for keys in ("quit\n", "\x04"):
        screen.type(keys)
        screen.expect("raised .*?BdbQuit")
    screen.type("return\n")
    assert "--Return--" in screen.type("step\n")
    screen.expect("gave 4.*gave False")
    screen.type("continue\n")
    screen.expect("gave 11")
    assert "after ZeroDivisionError" in screen.type("p secret\n")
    assert "42" in screen.type("continue\n")
    screen.expect("raised .*?ZeroDivisionError")
    screen.expect(r"\(Pdb\) ")
    screen.process.send_signal(signal.SIGINT)
    screen.expect("quitting the debugger, since the program is ending")
    assert screen.process.wait(60) == -signal.SIGINT


def test_functions_that_stop_at_once_take_turns(cluster, screens):
    source = """
        @remote.remote_function
        def double(x):
            breakpoint()
            return 2 * x

        print("gave", remote.gather([double(x) for x in (1, 2, 3)]))
    """
    screen = screens(cluster, program(cluster, source))
    for _ in range(3):
        assert "is stopped in double" in screen.type("x *= 10\n")
        screen.type("continue\n")
    screen.expect(r"gave \[20, 40, 60\]")


def test_a_function_can_open_pdb_for_an_error_that_it_has_caught(cluster, screens):
    source = """
        @remote.remote_function
        def careful(x):
            import pdb
            try:
                Counter._original().divide(x)
            except ZeroDivisionError as error:
                pdb.post_mortem()
                pdb.post_mortem(error.__traceback__)
            return "the rest"

        outcome(careful(0).get)
    """
    screen = screens(cluster, program(cluster, source))
    for cause in ("ZeroDivisionError", "an error"):
        assert re.search(f"is stopped in divide at .* after {cause}", screen.type("p secret\n"))
        assert "42" in screen.type("continue\n")
    screen.expect("gave the rest")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_stopped_call_can_be_stepped_and_cancelled(cluster, screens, kind):
    source = f"""
        @remote.remote_class(wait=False, max_concurrency=2)
        class Worker:
            {kind} work(self):
                breakpoint()
                {"await asyncio" if kind == "async def" else "time"}.sleep(0.01)
                word = "late"
                return word

        a = Worker()
        outcome(a.work().result)
        future = a.work()
        while not os.path.exists("cancel {kind}"):
            time.sleep(0.01)
        print("cancelled", remote.cancel(future))
        outcome(a.work().result)
    """
    screen = screens(cluster, program(cluster, source))
    while '-> word = "late"' not in screen.type("next\n"):
        pass
    screen.type("word = 'later'\n")
    screen.type("continue\n")
    screen.expect(r"gave later.*\(Pdb\) ")
    cluster.write(f"cancel {kind}", "")
    screen.expect("cancelled True")
    screen.type("continue\n")
    screen.expect("gave late")


@pytest.mark.parametrize("transport", ["", "relay"])
def test_debug_attaches_when_the_program_has_no_terminal(cluster, screens, transport):
    screen = screens(cluster, program(cluster, "outcome(Counter().add, 1)"), has_input=False)
    job = screen.expect(r"waits for a debugger. Run: xparl debug (\w+)\s")[1]
    env = {"XPARL_TRANSPORT": transport} if transport else {}
    debugger = screens(cluster, "-m", "remote", "debug", job, env=env)
    assert "is stopped in add" in debugger.type("x = 41\n")
    debugger.expect(r"\(Pdb\) ")
    debugger.process.send_signal(signal.SIGKILL if transport else signal.SIGINT)
    screen.expect(f"Run: xparl debug {job}")
    assert "(Pdb) 41" in cluster.xparl("debug", job, input="p x\ncontinue\n", env=env).stdout
    screen.expect("gave 42")


def test_only_the_jobs_user_can_take_the_prompt_from_the_program(cluster, screens):
    token = cluster.add_user("ann")
    env = {"XPARL_ADDRESS": cluster.address, "XPARL_TOKEN": token}
    screen = screens(cluster, program(cluster, "outcome(Counter().add, 1)"), env=env)
    job = screen.expect(r"Counter \((\w+)\) is stopped.*\(Pdb\) ")[1]
    assert "only that user may debug it" in cluster.xparl("debug", job, check=False).stderr
    cluster.xparl("debug", job, input="x = 6\n", env=env)
    screen.expect("moved to another terminal")
    screen.type("continue\n")
    screen.expect("gave 7")


def test_an_error_on_a_far_worker_is_shown_with_its_source(tmp_path, screens):
    place = Place(tmp_path, "far")
    try:
        main = program(place.machine, "outcome(Counter().divide, 0)")
        screen = screens(place.machine, main, env={"XPARL_POST_MORTEM": "1"})
        assert "-> return secret / x" in screen.type("quit\n")
        screen.expect("raised .*?ZeroDivisionError")
        assert screen.process.wait(60) == 0
    finally:
        place.close()


def test_pythonbreakpoint_keeps_its_meaning(cluster):
    done = cluster.python(program(cluster, "outcome(Counter().add, 1)"), env={"PYTHONBREAKPOINT": "0"})
    assert done.stdout == "gave 2\n" and "stopped" not in done.stderr


def test_an_actor_that_nobody_can_reach_goes_on(machine):
    done = machine.python(program(machine, "outcome(Counter().add, 1)", "cpu_num=1"))
    assert done.stdout == "gave 2\n" and "but goes on: its program has no terminal" in done.stderr
