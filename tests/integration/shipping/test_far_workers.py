"""What is particular to a worker that does not share the client's folder."""

import contextlib
import os
import re
import subprocess

import pytest

from tests.support.places import Place, git
from tests.support.waiting import until


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    with contextlib.closing(Place(tmp_path_factory.mktemp("far"), "far")) as place:
        yield place


def test_only_small_tracked_files_and_configuration_are_sent_before_they_are_read(far):
    files = {
        "tracked.txt": "t",
        "new.cfg": "c",
        "loose.txt": "l",
        "secret.yaml": "s",
        ".env": "e",
        ".gitignore": "secret.*",
    }
    folder = far.project(files | {"large.txt": "x" * (2 << 20)})
    git(folder, "init", "--quiet")
    git(folder, "add", "tracked.txt", "large.txt", ".env")
    source = """
        def look():
            found = subprocess.check_output("find -type f", shell=True, text=True)
            return sorted(found.split()), sorted(os.listdir())
        print(*there(look), sep="\\n")
    """
    sent, listed = far.run(folder, source).stdout.splitlines()
    assert sent == "['./main.py', './new.cfg', './tracked.txt']"
    assert listed == str(sorted(os.listdir(folder)))


def test_a_module_that_is_imported_again_gets_the_files_that_it_reads(far):
    module = "TEXTS = [open(name).read() for name in ('words.txt', 'settings.cfg')]\ndef texts(): return TEXTS"
    folder = far.project({"words.txt": "fetched", "settings.cfg": "old", "vocabulary.py": module})
    source = """
        there(os.getpid)
        Path("settings.cfg").write_text("new")
        import vocabulary
        assert there(vocabulary.texts) == ["fetched", "new"]
    """
    far.run(folder, source)
    assert (folder / "settings.cfg").read_text() == "new"


def test_a_file_that_must_stay_home_is_an_error_that_oserror_does_not_swallow(far):
    folder = far.project({".env": "KEY=1", ".named": "yes", "data.bin": "whole"})
    with (folder / "huge.bin").open("wb") as file:
        file.truncate(5 << 30)
    source = """
        import ctypes
        remote.connect(distributed_files=[".named"])

        def attempt(action, name):
            try:
                action(name)
            except OSError:
                pass

        for name in (".env", "huge.bin"):
            for action in (open, lambda name: open(name, "a"), lambda name: os.rename(name, "moved")):
                assert "distributed_files" in str(error_of(there, attempt, action, name))
        assert there(os.path.getsize, "huge.bin") == 5 << 30 and there(Path(".named").read_text) == "yes"
        assert there(lambda: ctypes.CDLL(None).open(b"data.bin", os.O_RDONLY)) == -1
        assert there(lambda: subprocess.run("cat $(echo dat)a.bin", shell=True, capture_output=True).returncode) == 1
        there(lambda: subprocess.run("echo more >> .env; mv .env moved; cp -r . ../copy", shell=True))
        there(Path("huge.bin").write_text, "anew")
    """
    far.run(folder, source)
    left = {path.name: path.read_text() for path in folder.iterdir() if path.name != "main.py"}
    assert left == {".env": "KEY=1", ".named": "yes", "data.bin": "whole", "huge.bin": "anew"}


def test_deletions_stay_there_and_of_two_versions_both_are_kept(far):
    folder = far.project({"notes.txt": "first", "old.txt": "old", "best.pt": "none"})
    source = """
        import socket, threading
        one, other = Runner(), Runner()
        one.run(os.remove, "old.txt")
        assert not one.run(os.path.exists, "old.txt")
        Path("notes.txt").write_text("edited at home")
        for text in ("by the actor", "by the actor again"):
            one.run(Path("notes.txt").write_text, text)
        assert one.run(Path("notes.txt").read_text) == "by the actor again"
        one.run(Path("best.pt").write_text, "one")
        other.run(Path("best.pt").write_text, "other")
        assert one.run(Path("best.pt").read_text) == "other"
        one.run(Path("best.pt").write_text, "one, having read the other")

        def write_when_told(port):
            with socket.create_connection(("127.0.0.1", port)) as home:
                home.recv(1)
            Path("plan.txt").write_text("by the actor")

        with socket.create_server(("127.0.0.1", 0)) as server:
            call = threading.Thread(target=one.run, args=(write_when_told, server.getsockname()[1]))
            call.start()
            with server.accept()[0]:
                time.sleep(0.05)  # a file's time is coarse
                Path("plan.txt").write_text("edited during the call")
            call.join()
        print(remote.info(one).id)
    """
    result = far.run(folder, source)
    job = result.stdout.strip()
    assert {path.name: path.read_text() for path in folder.iterdir() if path.name != "main.py"} == {
        "old.txt": "old",
        "notes.txt": "by the actor again",
        f"notes.before-{job}.txt": "edited at home",
        "plan.txt": "edited during the call",
        f"plan.{job}.txt": "by the actor",
        "best.pt": "one, having read the other",
        f"best.{job}.pt": "one",
    }
    assert [result.stderr.count(f"{name}{job}.") for name in ("notes.before-", "plan.", "best.")] == [1, 1, 1]


@pytest.mark.parametrize("ending", ["os._exit(3)", "raise", "destroy", "restart"])
def test_files_that_are_still_open_come_home_at_any_end(far, ending):
    folder = far.project({"log.txt": "0\n"})
    source = f"""
        @remote.remote_class(n_cpu=0, max_restarts={int(ending == "restart")})
        class Writer:
            def write(self):
                self.files = open("open.txt", "w"), open("log.txt", "a")
                for file in self.files:
                    print(1, file=file, flush=True)

            def die(self):
                print(2, file=self.files[1], flush=True)
                os._exit(3)

        writer = Writer()
        writer.write()
        assert Path("log.txt").read_text() == "0\\n1\\n"
        if {ending!r} == "raise":
            raise ValueError
        if {ending!r} == "destroy":
            remote.destroy(writer)
            assert Path("open.txt").read_text() == "1\\n"
        else:
            error_of(writer.die)
        if {ending!r} == "restart":
            assert not hasattr(writer, "files")
    """
    result = far.run(folder, source, check=ending != "raise")
    assert "wait" not in result.stderr and sorted(os.listdir(folder)) == ["log.txt", "main.py", "open.txt"]
    assert (folder / "open.txt").read_text() == "1\n"
    assert (folder / "log.txt").read_text() == ("0\n1\n" if ending in ("raise", "destroy") else "0\n1\n2\n")


def test_past_the_limit_or_without_their_client_files_wait_and_can_be_fetched(far):
    folder = far.project()
    source = """
        remote.protocol.limits.COPIED_BYTES = 1000
        keeper = Runner.options(name="keeper", detached=True)()
        keeper.run(lambda: (Path("large.bin").write_bytes(bytes(2000)), Path("small.bin").write_text("s")))
        print(remote.info(keeper).id)
    """
    first = far.run(folder, source)
    job = first.stdout.strip()
    assert re.search(f"large.bin .* waits on .*`xparl fetch {job}`", first.stderr)
    second = far.run(folder, "remote.get_actor('keeper').run(Path('later.txt').write_text, 'later'); time.sleep(0.2)")
    assert f"`xparl fetch {job}`" in second.stderr
    assert sorted(os.listdir(folder)) == ["main.py", "small.bin"]
    far.machine.xparl("cancel", "keeper")
    until(lambda: far.machine.status()["workers"][0]["unfetched_bytes"] == 2005)
    far.machine.xparl("fetch", "keeper", cwd=folder)
    assert sorted(os.listdir(folder / job)) == ["large.bin", "later.txt"]


def test_a_file_that_cannot_be_written_at_home_fails_its_call_and_stays_on_the_worker(far):
    source = """
        os.symlink("/proc/nowhere/result.txt", "result.txt")
        assert "could not be brought home" in str(error_of(there, Path("result.txt").write_text, "kept"))
        assert there(Path("result.txt").read_text) == "kept"
        print(remote.info(runner()).id)
    """
    folder = far.project()
    job = far.run(folder, source).stdout.strip()
    far.machine.xparl("fetch", job, cwd=folder)
    assert (folder / job / "result.txt").read_text() == "kept"


def test_a_folder_beyond_the_walk_is_looked_into_when_it_is_needed(far):
    folder = far.project(
        {f"many/{n}.txt": str(n) for n in range(30)} | {"../beside/a.txt": "a", "deep/lazy.py": "X = 1"}
    )
    source = """
        from remote.shipping.files import tree
        tree.WALKED_ENTRIES = 2
        assert there(Path("many/7.txt").read_text) == "7" and len(there(os.listdir, "many")) == 30
        Path("many/new.txt").write_text("new")
        assert there(Path("many/new.txt").read_text) == "new" and len(there(os.listdir, "many")) == 31
        assert there(lambda: __import__("deep.lazy").lazy.X) == 1
        there(lambda: Path("../beside/b.txt").write_text(Path("../beside/a.txt").read_text()))

        def list_with_a_low_limit():
            from remote.job.actor.mirror import on_demand
            on_demand.tree.LISTED_ENTRIES = on_demand._SHOWN_ENTRIES = 10
            return os.path.exists("many/3.txt") and os.listdir("many")

        assert "distributed_files" in str(error_of(Runner().run, list_with_a_low_limit))
    """
    far.run(folder, source)
    assert (folder.parent / "beside/b.txt").read_text() == "a"


def test_files_come_home_without_inotify_and_from_an_actors_own_actor(far):
    folder = far.project({"input.bin": "in"})
    source = """
        import gc
        there(lambda: [each.close() for each in gc.get_objects() if type(each).__name__ == "FolderWatch"][0])
        there(Path("plain.txt").write_text, "plain")
        assert Path("plain.txt").read_text() == "plain"
        there(lambda: Runner().run(lambda: Path("nested.txt").write_text(Path("input.bin").read_text())))
        assert Path("nested.txt").read_text() == "in"
    """
    far.run(folder, source)


def test_a_far_worker_gets_only_named_variables_and_no_secret(far):
    env = {"NAMED": "1", "UNNAMED_7": "2", "IN_CONFIG": "3", "WANDB_API_KEY": "k-90c1d7", "DB_URL": "x://a:b@c"}
    source = """
        os.environ.update(SET_HERE="4", HF_TOKEN="t", HOME="/nowhere")
        names = "NAMED", "UNNAMED_" + str(7), "in_config".upper(), "SET_HERE", "HF_TOKEN", "DB_URL"
        assert there(lambda: [os.environ.get(name) for name in names]) == ["1", None, "3", "4", None, None]
        assert there(os.getenv, "HOME") != "/nowhere"
        error = error_of(Runner.options(max_restarts=1)().run, lambda: os.environ["WANDB_API_KEY"])
        assert "env={'WANDB_API_KEY'" in str(error)
        assert Runner.options(env={"HF_TOKEN": "given"})().run(os.getenv, "HF_TOKEN") == "given"
        remote.destroy(Runner.options(detached=True)())
    """
    far.run(far.project({"run.yaml": "data: ${oc.env:IN_CONFIG}"}), source, env=env)
    assert not [path for path in far.machine.home.rglob("*") if path.is_file() and b"k-90c1d7" in path.read_bytes()]


def test_shared_memory_is_refused_and_a_read_only_memmap_is_sent(far):
    source = """
        import numpy as np
        np.save("data.npy", np.arange(100_000))
        assert there(np.sum, np.load("data.npy", mmap_mode="r")[::2]) == sum(range(0, 100_000, 2))
        assert "Send a copy" in str(error_of(there, np.sum, np.load("data.npy", mmap_mode="r+")))
    """
    far.run(far.project(), source)


_OTHER_MACHINE = (
    "cat /proc/sys/kernel/random/uuid > {projects}.boot; mount --bind {projects}.boot /proc/sys/kernel/random/boot_id"
)
VIEWS = {
    "another machine's copy": (
        [_OTHER_MACHINE, "cp -a {projects} {projects}.copy; mount --bind {projects}.copy {projects}"],
        False,
    ),
    "another machine's mount": ([_OTHER_MACHINE], True),
    "read-only": (["mount --bind -o ro {projects} {projects}"], False),
}


@pytest.mark.parametrize(("mounts", "is_shared"), VIEWS.values(), ids=VIEWS)
def test_the_same_path_is_no_proof_of_the_same_folder(tmp_path, mounts, is_shared):
    mounts = ["mkdir {projects}/'project 1'", *mounts]
    with contextlib.closing(Place(tmp_path, "far", mounts)) as place:
        folder = place.projects / "project 1"
        source = """
            for actor in (Runner(), Runner()):
                actor.run(Path("result.txt").write_text, "here")
                print(actor.run(lambda: os.getcwd()[::-1]) == os.getcwd()[::-1])
        """
        assert place.run(folder, source).stdout.split() == [str(is_shared)] * 2
    assert sorted(os.listdir(folder)) == ["main.py", "result.txt"]
    assert not subprocess.check_output(["find", tmp_path, "-name", ".xparl-*"])
