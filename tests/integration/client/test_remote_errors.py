"""What a caller is told when a call fails, and that the actor carries on."""

import builtins
import errno
import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback

import pytest

import remote
from remote import exceptions
from remote.exceptions import ActorDiedError, RemoteDeserializeError, RemoteError, RemoteSerializeError
from tests.support.probe import LazyProbe, Probe


@pytest.fixture(scope="module")
def shared(embedded):
    return Probe()


@pytest.fixture
def probe(shared):
    yield shared
    assert shared.echo("still here") == "still here"


@pytest.fixture
def error_from(probe):
    """Gives the error that the caller sees when the actor raises `make()`."""

    def run(make):
        def deep_inside():
            raise make()

        with pytest.raises(RemoteError) as raised:
            probe.run(deep_inside)
        shown = "".join(traceback.format_exception(raised.value))
        assert "in deep_inside" in shown and "raise make()" in shown
        return raised.value

    return run


def test_a_plain_error_arrives_with_its_type_text_place_and_cause(error_from, probe):
    error = error_from(lambda: KeyError("lr"))
    assert isinstance(error, KeyError) and error.args == error.cause.args == ("lr",) and type(error.cause) is KeyError
    assert str(error).startswith(
        f"Probe.run raised KeyError: 'lr' (actor {remote.info(probe).id} on {socket.gethostname()})"
    )
    assert "remote/job" not in str(error)
    twin = pickle.loads(pickle.dumps(error))
    assert isinstance(twin, KeyError) and isinstance(twin, RemoteError) and str(twin) == str(error)


def test_errors_that_pickle_cannot_rebuild(error_from):
    class TwoArguments(Exception):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at {step}")
            self.step = step

    class Locked(ValueError):
        def __init__(self):
            super().__init__("held")
            self.lock, self.code = threading.Lock(), 7

    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    error = error_from(lambda: TwoArguments(3, 0.5))
    assert isinstance(error, TwoArguments) and error.step == 3 and "TwoArguments: loss 0.5 at 3" in str(error)
    error = error_from(Locked)
    assert isinstance(error, Locked) and error.code == 7 and "Locked: held" in str(error)
    assert isinstance(error_from(Mute), Mute)


def test_errors_keep_their_fields(error_from):
    error = error_from(lambda: OSError(errno.EACCES, "denied", "/data"))
    assert isinstance(error, PermissionError) and (error.errno, error.filename) == (errno.EACCES, "/data")
    assert error_from(lambda: subprocess.CalledProcessError(3, "make")).returncode == 3
    assert error_from(lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad")).reason == "bad"
    assert error_from(lambda: SyntaxError("bad", ("config.py", 4, 1, "x ="))).lineno == 4


@pytest.mark.parametrize(
    "kind",
    [StopIteration, StopAsyncIteration, SystemExit, KeyboardInterrupt, GeneratorExit, exceptions.ResourceError,
     exceptions.ClusterError, exceptions.FutureObjectEmpty, ActorDiedError],
)  # fmt: skip
def test_some_types_are_never_taken_on(error_from, kind):
    error = error_from(lambda: kind("why"))
    assert type(error) is RemoteError and isinstance(error.cause, kind) and f"{kind.__name__}: why" in str(error)


def test_the_traceback_arrives_whatever_the_error_is_chained_to(error_from):
    def chained():
        error = RuntimeError("outer")
        error.__cause__ = ValueError("never raised")
        return error

    assert "never raised" in str(error_from(chained))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_an_exception_group_arrives_with_its_members(error_from):
    error = error_from(lambda: builtins.ExceptionGroup("tasks", [ValueError("one")]))
    assert "ValueError: one" in str(error) and type(error.exceptions[0]) is ValueError


def test_an_error_keeps_its_type_through_two_actors(probe):
    with pytest.raises(ZeroDivisionError) as raised:
        probe.run(lambda: Probe().run(lambda: 1 / 0))
    assert isinstance(raised.value.cause.cause, ZeroDivisionError)
    headline = str(raised.value).splitlines()[0]
    assert "ZeroDivisionError: division by zero" in headline and remote.info(probe).id in headline


def test_values_that_cannot_cross_fail_that_call_and_name_the_side(probe):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(RemoteSerializeError, match=r"argument of echo could not be pickled in the caller.*lock"):
        probe.echo(threading.Lock())
    with pytest.raises(RemoteSerializeError, match=r"could not pickle its result in the actor.*lock"):
        probe.run(lambda: threading.Lock())
    with pytest.raises(RemoteDeserializeError, match=r"could not load its arguments in the actor.*not a number"):
        probe.echo(Unloadable())
    with pytest.raises(RemoteDeserializeError, match=r"could not be loaded in the caller.*not a number"):
        probe.run(Unloadable)


def test_a_missing_module_or_file_is_named_with_its_host_and_the_fix():
    probe = Probe.options(private_folder=True)()
    for function, name in ((__import__, "no_such_module"), (open, "no_such_file.csv")):
        with pytest.raises(RemoteError) as raised:
            probe.run(function, name)
        assert all(part in str(raised.value) for part in (name, socket.gethostname(), "distributed_files"))


def test_a_failed_constructor_raises_at_the_call_or_in_every_future(embedded):
    @remote.remote_class
    class Broken:
        def __init__(self):
            raise ValueError("bad config")

        def step(self): ...

    with pytest.raises(ValueError, match=r"Broken\.__init__ raised ValueError: bad config"):
        Broken()
    broken = Broken.options(wait=False)()
    with pytest.raises(ValueError):
        broken.step().get()
    remote.destroy(broken)
    with pytest.raises(ValueError):
        broken.step().get()
    with pytest.raises(TypeError, match="positional argument"):
        Broken(1)


def test_a_death_names_the_actor_host_code_and_last_words(embedded):
    def die():
        os.write(2, b"last words\n")
        os._exit(3)

    probe = LazyProbe()
    job = remote.info(probe).id
    for future in (probe.run(die), probe.pid()):
        with pytest.raises(ActorDiedError) as raised:
            future.get()
        assert all(part in str(raised.value) for part in ("Probe", job, socket.gethostname(), "code 3", "last words"))


def test_the_names_for_programs_from_parl():
    assert exceptions.FutureFunctionError is RemoteError
    assert issubclass(exceptions.FutureGetRepeatedlyError, Exception)
