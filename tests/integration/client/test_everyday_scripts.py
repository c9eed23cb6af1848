"""Whole programs: Ctrl-C, forks, output, exits, and a cluster that is too small."""

import os
import re
import signal
import subprocess

from tests.support.probe import reached
from tests.support.waiting import until

PRELUDE = """
        import os, pathlib, sys, remote
        from tests.support.probe import LazyProbe, Probe, hold
        gate = pathlib.Path("gate").absolute()
"""


def interrupted(machine, source):
    """Run the script, and press Ctrl-C in its terminal once an actor is held at the gate."""
    program = machine.spawn(machine.write("main.py", PRELUDE + source), start_new_session=True)
    until(lambda: reached(machine.project / "gate"))
    os.killpg(program.pid, signal.SIGINT)
    stdout, stderr = program.communicate(timeout=90)
    assert program.returncode == 0, stderr
    return subprocess.CompletedProcess(program.args, 0, stdout, stderr)


def test_ctrl_c_interrupts_only_the_wait_and_the_late_reply_is_not_taken_for_the_next(machine):
    source = """
        remote.connect()
        probe = Probe()
        try:
            probe.run(hold, gate)
        except KeyboardInterrupt:
            gate.touch()
            print(probe.echo("new"))
    """
    result = interrupted(machine, source)
    assert (result.stdout, result.stderr.count("\n")) == ("new\n", 1)


def test_ctrl_c_during_a_constructor_frees_its_cpu(machine):
    source = """
        @remote.remote_class
        class Slow:
            def __init__(self):
                hold(gate)

        remote.connect(cpu_num=1)
        try:
            Slow()
        except KeyboardInterrupt:
            print(Probe.options(n_cpu=1, start_timeout=60)().echo("room"))
    """
    assert interrupted(machine, source).stdout == "room\n"


def test_a_storm_of_interrupts_loses_no_future(machine):
    source = """
        import random, signal, threading, time
        remote.connect()
        probe = LazyProbe()
        probe.pid().get()
        armed, struck, futures = False, 0, {}

        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt

        def storm(pause=random.Random(0)):
            while struck < 1000:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(pause.random() / 2000)

        signal.signal(signal.SIGINT, interrupt)
        thread = threading.Thread(target=storm)
        thread.start()
        n = 0
        while struck < 1000:
            n += 1
            try:
                armed = True
                futures[n] = probe.note(n)
                if n % 3 == 0:
                    assert futures[n].get() == n
                if n % 5 == 0:
                    assert probe.epitaph is None
                armed = False
            except KeyboardInterrupt:
                struck += 1
        thread.join()
        assert remote.gather(futures.values(), timeout=60) == list(futures)
        seen = probe.seen
        assert seen == sorted(set(seen)) and set(futures) <= set(seen)
    """
    assert "xparl: killing" not in machine.script(PRELUDE + source).stderr


def test_a_forked_child_uses_a_handle_and_exits_and_the_actor_lives_on(machine):
    source = """
        import multiprocessing, warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)  # since Python 3.12
        remote.connect()
        probe = Probe()
        if not os.fork():
            probe.note(Probe().echo("child"))
            sys.exit(0)
        assert os.wait()[1] == 0

        def note(n):
            return probe.note(n)

        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(note, [1, 1, 1]) == [1, 1, 1]
            assert pool.apply(probe.note, (2,)) == 2
        print(probe.seen)
    """
    result = machine.script(PRELUDE + source)
    assert result.stdout == "['child', 1, 1, 1, 2]\n" and result.stderr.count("\n") == 1


def test_all_output_is_shown_with_its_label_and_kept_though_the_client_exits_at_once(machine):
    machine.start("--cpu_num", 1)
    source = r"""
        def talk():
            import ctypes, logging
            print("printed é")
            logging.warning("logged")
            for percent in (50, 100):
                print(f"\rbar {percent}%", end="", file=sys.stderr, flush=True)
            os.write(2, b"\ndescriptor\n")
            ctypes.CDLL(None).printf(b"from C\n")
            print("no newline", end="")

        remote.connect(show_logs=sys.argv[1] == "shown")
        probe = LazyProbe()
        gate.write_text(remote.info(probe).id)
        probe.run(talk)
    """
    for mode in ("shown", "hidden"):
        result = machine.script(PRELUDE + source, mode)
        job = (machine.project / "gate").read_text()
        log = machine.xparl("logs", job)
        for stream, lines in (
            (result.stdout, ("printed é", "from C", "no newline")),
            (result.stderr, ("WARNING:root:logged", "bar 100%", "descriptor")),
        ):
            for line in lines:
                assert (f"(Probe {job}) {line}" in stream) == (mode == "shown")
                assert line in log.stdout + log.stderr


def test_the_output_of_a_nested_actor_reaches_the_client(machine):
    source = """
        remote.connect()
        Probe().run(lambda: Probe().run(print, "from below"))
    """
    assert re.fullmatch(r"(\(Probe \w+\) )+from below\n", machine.script(PRELUDE + source).stdout)


def test_a_script_that_ends_during_an_endless_call_exits_says_so_and_frees_the_cluster(machine):
    machine.start("--cpu_num", 1)
    source = """
        remote.connect()
        LazyProbe.options(n_cpu=1)().run(hold, gate)
    """
    assert "still busy after a grace period of 10 s: Probe" in machine.script(PRELUDE + source).stderr
    assert machine.status()["cpu"]["free"] == 1


def test_actors_made_and_dropped_again_and_again_never_warn(machine):
    source = """
        import remote

        @remote.remote_class
        class One:
            def echo(self, value):
                return value

        remote.connect(cpu_num=2)
        for n in range(50):
            a, b = One(), One()
            assert a.echo(n) == b.echo(n) == n
            del a, b
    """
    assert machine.script(source).stderr.count("\n") == 1


def test_a_program_that_waits_for_the_cpu_of_its_own_busy_actor_is_told_so(machine):
    source = """
        remote.connect(cpu_num=1)
        a = Probe.options(n_cpu=1)()
        print(remote.info(a).id)
        remote.call(a.run, hold, gate)
        try:
            a = Probe.options(n_cpu=1, start_timeout=5)()
        finally:
            gate.touch()
    """
    result = machine.script(PRELUDE + source, check=False)
    lines = result.stderr.splitlines()
    assert "has waited" in lines[1] and "ResourceError" in lines[-1]
    assert all(re.search(f"this program's own .*{result.stdout.strip()}", line) for line in (lines[1], lines[-1]))


def test_a_handler_for_ctrl_c_that_c_code_installed_stays(machine):
    source = """
        import ctypes, signal
        remote.connect()
        probe, libc = Probe(), ctypes.CDLL(None)
        libc.signal(signal.SIGINT, libc.getpid)
        probe.echo(1)
        signal.raise_signal(signal.SIGINT)
        print("handled in C")
    """
    assert machine.script(PRELUDE + source).stdout == "handled in C\n"


def test_actors_that_wait_together_cause_one_warning(machine):
    source = """
        remote.connect(cpu_num=1)
        actors = [LazyProbe.options(n_cpu=1, start_timeout=4.5)() for _ in range(20)]
        remote.gather([actor.pid() for actor in actors], return_exceptions=True)
    """
    assert machine.script(PRELUDE + source).stderr.count("has waited") == 1
