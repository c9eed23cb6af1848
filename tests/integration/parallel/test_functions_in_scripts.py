"""Remote functions in whole programs: the script's globals, Ctrl-C, the program's exit, and another user's turn."""

import signal

import psutil

from tests.support.waiting import is_running, until


def test_a_function_sees_the_scripts_globals_and_the_program_finishes_its_calls(machine):
    done = machine.script("""
        import dataclasses, pathlib, pickle, time, remote

        @dataclasses.dataclass
        class Point:
            x: int

        @remote.remote_function
        def shift(x):
            return Point(x + OFFSET)

        @remote.remote_function(n_cpu=0)
        def total(depth):
            return shift(0).get().x + (total(depth - 1).get() if depth else 0)

        @remote.remote_function
        def save(name):
            time.sleep(0.1)
            pathlib.Path(name).touch()

        remote.connect(cpu_num=2)
        futures = []
        for OFFSET in range(3):
            futures.append(shift(1))
        assert [future.get() for future in futures] == [Point(1), Point(2), Point(3)]
        assert pickle.loads(pickle.dumps(shift)) is shift
        assert total(1).get() == 4
        earlier = shift

        @remote.remote_function
        def shift(x):
            return -x

        assert (earlier(1).get(), shift(1).get()) == (Point(3), -1)
        shift("nobody reads this error")
        for name in "abcd":
            save(name)
    """)
    assert all((machine.project / name).exists() for name in "abcd")
    assert done.stderr.count("never read") == 1 and "bad operand" in done.stderr


SLEEPER = """
    import os, pathlib, sys, time, remote

    @remote.remote_function
    def sleep(number):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        time.sleep(600)

    remote.connect(cpu_num=2)
"""


def sleepers(machine):
    until(lambda: len(list(machine.project.glob("*.pid"))) == 2, "two calls to run")
    return [psutil.Process(int(path.stem)) for path in machine.project.glob("*.pid")]


def test_ctrl_c_in_a_map_leaves_nothing_running_and_the_program_can_go_on(machine):
    ending = """
    try:
        sleep.map(range(100))
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    sys.stdin.readline()
    print(remote.remote_function(abs)(-1).get())
    """
    program = machine.spawn(machine.write("main.py", SLEEPER + ending))
    running = sleepers(machine)
    program.send_signal(signal.SIGINT)
    assert program.stdout.readline() == "interrupted\n" and not any(map(is_running, running))
    assert program.communicate("\n", 30)[0] == "1\n" and len(list(machine.project.glob("*.pid"))) == 2


def test_a_program_that_ends_with_an_exception_does_not_wait_for_its_calls(machine):
    program = machine.spawn(machine.write("main.py", SLEEPER + "    [sleep(number) for number in range(9)][0].get()"))
    running = sleepers(machine)
    program.send_signal(signal.SIGINT)
    assert "never read" not in program.communicate(timeout=30)[1] and not any(map(is_running, running))


def test_a_long_queue_of_calls_lets_another_user_have_a_turn_and_loses_no_call(machine):
    machine.start("--cpu_num", 2)
    source = """
        import itertools, pathlib, time, remote

        @remote.remote_function
        def step(number):
            pathlib.Path("begun").touch()
            time.sleep(0.02)
            return number

        remote.connect()
        results = step.map(itertools.takewhile(lambda _: not pathlib.Path("enough").exists(), itertools.count()))
        assert results == list(range(len(results)))
    """
    busy = machine.spawn(machine.write("busy.py", source))
    until(lambda: (machine.project / "begun").exists() and not machine.status()["cpu"]["free"])
    guest = f"""
        import remote

        remote.connect({machine.address!r}, token={machine.add_user("guest")!r})
        print(remote.remote_function(abs, n_cpu=2, start_timeout=60)(-7).get())
    """
    assert machine.script(guest).stdout == "7\n" and busy.poll() is None
    (machine.project / "enough").touch()
    _, errors = busy.communicate(timeout=60)
    assert busy.returncode == 0, errors
    machine.until_all_free()


def test_a_random_generator_that_is_copied_with_a_function_is_warned_of(machine):
    done = machine.script("""
        import random, remote

        def drawing(name, rng):
            def draw(_=None):
                return rng.random()
            draw.__name__ = draw.__qualname__ = name
            return draw

        remote.connect(cpu_num=2, gpu_num=0)
        closure = remote.remote_function(drawing("called", random.Random(0)))
        remote.gather([closure() for _ in range(3)])
        remote.remote_function(drawing("once", random.Random(0)))().get()
        remote.remote_function(drawing("mapped", random.Random(0))).map(range(3))
        remote.remote_function(drawing("library", random._inst)).map(range(3))
        with remote.Executor(1) as executor:
            list(executor.map(drawing("executed", random.Random(0)), range(3)))
    """)
    warned = [line.split()[3] for line in done.stderr.splitlines() if "holds a random generator" in line]
    assert warned == ["called", "mapped", "executed"]


def test_a_changed_variable_reaches_code_that_reads_it_only_through_a_library(machine):
    done = machine.script("""
        import os, subprocess, remote

        def shown():
            return subprocess.getoutput("echo $MODE")

        class Reader:
            def read(self):
                return shown()

        os.environ["MODE"] = "first"
        remote.connect(cpu_num=2, gpu_num=0)
        function, actor = remote.remote_function(shown), remote.remote_class(Reader)()
        for mode in ("first", "second", "third"):
            os.environ["MODE"] = mode
            print(function().get(), actor.read())
    """)
    assert done.stdout.split() == ["first", "first", "second", "second", "third", "third"]
