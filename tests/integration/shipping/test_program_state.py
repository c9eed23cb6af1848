"""The program's state in its actors, where a run at home cannot be the measure."""

import contextlib
import re

import pytest

from tests.support.places import Place


@pytest.fixture(scope="module")
def near(tmp_path_factory):
    with contextlib.closing(Place(tmp_path_factory.mktemp("near"), "near")) as place:
        yield place


def test_a_seeded_script_gives_its_actors_distinct_streams_that_repeat(near):
    folder = near.project({"tools.py": "import numpy\nnumpy.random.seed(0)\ndef draw(): return numpy.random.rand()"})
    source = """
        import random, numpy as np, tools
        if sys.argv[1:]:
            random.seed(1)
        else:
            np.random.seed()

        def draw():
            return random.random(), tools.draw()

        before = random.getstate()
        for actor in (Runner(), Runner(), *remote.group(Runner, 2)):
            print(*actor.run(draw))
        assert random.getstate() == before
    """
    first, again, unseeded = (near.run(folder, source, *args).stdout.split() for args in (["seed"], ["seed"], []))
    assert first == again and len({*first, *unseeded}) == 16


def test_a_scripts_own_generator_repeats_in_each_actor_and_that_is_said_once(near):
    source = """
        import random
        rng = random.Random()
        assert len({Runner().run(lambda: rng.random()) for _ in range(3)}) == 1
    """
    assert near.run(near.project(), source).stderr.count("'rng' holds a random generator") == 1


def test_a_global_is_sent_again_only_when_the_client_changes_it(near):
    source = """
        import numpy as np
        seen, DATA, RATE = [], np.zeros(100_000), 1

        def note():
            seen.append(RATE)
            DATA[0] += 1
            return seen, DATA[0]

        assert [there(note) for _ in "ab"] == [([1], 1), ([1, 1], 2)] and seen == []
        RATE = 2
        assert there(note) == ([1, 1, 2], 3)
        seen, DATA[1] = [], 5
        assert there(note) == ([2], 1)
        del RATE
        assert isinstance(error_of(there, note), NameError)
        RATE = (n for n in ())
        assert "global 'RATE'" in str(error_of(there, note))
    """
    near.run(near.project(), source)


def test_a_call_sees_the_globals_of_its_submission_when_retried_restarted_or_run_beside_others(near):
    source = """
        def slow():
            time.sleep(0.05)
            return RATE

        def fragile():
            if not os.path.exists("died"):
                Path("died").touch()
                os._exit(1)
            return RATE

        with remote.Executor(1, retries=1, max_concurrency=3, n_cpu=0) as executor:
            futures = []
            for RATE in range(4):
                futures.append(executor.submit(slow if RATE else fragile))
            assert [future.result() for future in futures] == [0, 1, 2, 3]

        threaded, futures = Runner.options(wait=False, max_concurrency=3)(), []
        for RATE in range(3):
            futures.append(threaded.run(slow))
        assert remote.gather(futures) == [0, 1, 2]

        lasting = Runner.options(max_restarts=1)()
        RATE = 7
        assert lasting.run(slow) == 7
        error_of(lasting.run, os._exit, 1)
        assert lasting.run(slow) == 7
    """
    near.run(near.project(), source)


def test_an_actors_call_to_another_does_not_reset_that_ones_globals(near):
    source = """
        count = 0

        def bump():
            global count
            count += 1
            return count

        other = Runner()
        assert [other.run(bump), other.run(bump), there(lambda other: other.run(bump), other)] == [1, 2, 3]
        assert there(lambda: (bump(), Runner().run(bump))) == (1, 2)
    """
    near.run(near.project(), source)


def test_a_setting_that_cannot_travel_is_an_error_where_it_is_used(near):
    files = {
        "store.py": """
            import sqlite3
            _ready, _database = False, None

            def open_at(path):
                global _ready, _database
                _ready, _database = True, sqlite3.connect(path)

            def is_ready():
                return _ready

            def add(a, b):
                return a + b
        """,
        "model.py": "class Model:\n    source = None",
    }
    source = """
        import model, store
        store.open_at(":memory:")
        model.Model.source = (n for n in ())
        assert there(store.add, 1, 2) == 3
        for use in (store.is_ready, lambda: store._ready):
            assert "changed store._database" in str(error_of(there, use))
        assert "changed model.Model.source" in str(error_of(there, model.Model))
        remote.connect(setup=lambda: store.open_at(":memory:"))
        assert Runner().run(store.is_ready)
    """
    near.run(near.project(files), source)


def test_an_actor_does_not_pay_for_the_scripts_other_imports(near):
    source = """
        import heavy, plugin
        heavy.LIMIT = 2
        assert there(lambda: ["heavy" in sys.modules, "plugin" in sys.modules]) == [False, True]
        assert there(lambda: __import__("heavy").LIMIT) == 2
    """
    near.run(near.project({"heavy.py": "LIMIT = 1", "plugin.py": ""}), source)


def test_code_that_was_edited_before_the_library_saw_it_is_recovered_or_refused(near):
    folder = near.project({"model.py": "def width(): return 1"})
    (folder / "main.py").write_text(
        "import model\nopen('model.py', 'w').write('def width(): return 22')\nimport remote\nremote.connect()\n"
        "print(remote.Executor(1).submit(model.width).result())"
    )
    refused = near.machine.python("-B", "main.py", cwd=folder, check=False)
    assert refused.returncode and "was edited after the program imported it" in refused.stderr
    (folder / "model.py").write_text("def width(): return 1")
    assert near.machine.python("main.py", cwd=folder, env={"PYTHONDONTWRITEBYTECODE": ""}).stdout == "1\n"


def test_a_near_actor_has_the_clients_variables_less_those_of_a_machine_or_job(near):
    env = {
        "API_KEY": "k",
        "PLAIN": "1",
        "DISPLAY": ":9",
        "SLURM_PROCID": "3",
        "CUDA_VISIBLE_DEVICES": "5",
        "PYTHONHASHSEED": "3",
    }
    source = """
        names = "API_KEY", "PLAIN", "DISPLAY", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES", "MKL_NUM_THREADS"
        actor = Runner.options(env={"PLAIN": "2", "OMP_NUM_THREADS": "3"})()
        os.environ["PLAIN"] = "changed"
        assert actor.run(lambda: list(map(os.getenv, names))) == ["k", "2", None, None, "", "3"]
        assert actor.run(hash, "text") == hash("text")
    """
    near.run(near.project(), source, env=env)


def test_a_failing_setup_or_initializer_is_reported(near):
    source = """
        assert isinstance(error_of(lambda: remote.Executor(1, initializer=int, initargs=["x"])), ValueError)
        remote.connect(setup=lambda: 1 / 0)
        assert "setup function raised ZeroDivisionError" in str(error_of(Runner))
    """
    near.run(near.project(), source)


def test_threads_get_the_grace_period_and_one_that_is_cut_short_is_named(near):
    source = """
        import concurrent.futures, threading

        def start():
            global pool
            pool = concurrent.futures.ThreadPoolExecutor()
            pool.submit(lambda: (time.sleep(0.2), Path("late.txt").touch()))
            threading.Thread(target=time.sleep, args=[600], name="endless").start()

        actor = Runner.options(max_concurrency=2)()
        actor.run(start)
        remote.disconnect(timeout=1)
        assert Path("late.txt").exists()
    """
    assert re.search(r"cuts short endless, .* of 1 s", near.run(near.project(), source).stderr)


def test_a_process_that_an_actor_spawns_finds_a_guarded_scripts_functions(near):
    source = """
        import multiprocessing, remote

        def square(n):
            return n * n

        def squares():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(square, [2, 3])

        if __name__ == "__main__":
            remote.connect()
            print(remote.Executor(1).submit(squares).result())
    """
    assert near.machine.python("main.py", cwd=near.project({"main.py": source})).stdout == "[4, 9]\n"


@pytest.mark.long
def test_torch_is_seeded_and_switched_as_in_the_script(near):
    pytest.importorskip("torch")
    source = """
        import torch
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.benchmark = True

        def look():
            return torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark, torch.get_num_threads()

        actors = Runner.options(env={"OMP_NUM_THREADS": "2"})(), Runner()
        assert actors[0].run(look) == (1, True, 2)
        print(*(actor.run(lambda: torch.rand(1).item()) for actor in actors))
    """
    first, again = (near.run(near.project(), source).stdout.split() for _ in range(2))
    assert first == again and len(set(first)) == 2


def test_code_that_autoreload_patches_into_a_function_reaches_old_and_new_actors(near):
    """As IPython does it, which leaves the module as it is."""
    source = """
        import lib
        sys.modules["IPython.extensions.autoreload"], _ih = lib, []
        assert there(lib.version) == "old"
        Path("lib.py").write_text(text := "def version(): return 'new'")
        _ih.append("pass")
        assert there(lib.version) == "old"
        lib.version.__code__ = compile(text, "<string>", "exec").co_consts[0]
        _ih.append("pass")
        assert there(lib.version) == Runner().run(lib.version) == "new"
    """
    near.run(near.project({"lib.py": "def version(): return 'old'"}), source)


def test_an_array_over_a_multiprocessing_array_stays_shared(near):
    source = """
        import multiprocessing, numpy as np
        counts = np.frombuffer(multiprocessing.RawArray("d", 4))
        there(np.copyto, counts[1:], 1)
        assert counts.tolist() == [0, 1, 1, 1]
    """
    near.run(near.project(), source)


def test_a_program_whose_folder_was_removed_can_still_make_actors(near):
    source = """
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        assert there(abs, -1) == 1
    """
    near.run(near.project(), source)


def test_a_constructor_that_was_stored_in_format_1_still_builds_its_actor(near):
    """The bytes are what that release stored for `Counter("abb", c=3)`."""
    stored = (
        b"\x80\x05\x95=\x00\x00\x00\x00\x00\x00\x00C&\x80\x05\x95\x1b\x00\x00\x00\x00\x00\x00\x00\x8c\x0bcollections"
        b"\x94\x8c\x07Counter\x94\x93\x94.\x94\x8c\x03abb\x94\x85\x94}\x94\x8c\x01c\x94K\x03s\x87\x94."
    )
    source = f"""
        import collections
        from remote.shipping import startup
        startup.pack = lambda *_: ({stored!r}, ())
        counter = remote.remote_class(max_restarts=1)(collections.Counter)()
        assert counter.most_common() == [("c", 3), ("b", 2), ("a", 1)]
    """
    near.run(near.project(), source)
