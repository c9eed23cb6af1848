"""Replies that an actor sent before it ended are never lost, however late the caller looks."""

import pytest

SOURCE = """
    import ctypes, remote

    @remote.remote_class(wait=False, n_cpu=0)
    class Slow:
        def answer(self, size):
            import time
            time.sleep(0.2)
            return bytes(size)

    remote.connect()
    actors = [Slow(), Slow()]
    remote.gather(actor.answer(0) for actor in actors)
    futures = [actor.answer(size) for actor, size in zip(actors, (1, 300_000))]
    del actors
    remote.wait(futures, n=2, timeout=0.1)
    ctypes.PyDLL(None).sleep(2)  # holds the GIL while the actors answer and end
    print([len(result) for result in remote.gather(futures)])
"""


@pytest.mark.parametrize("transport", ["", "tcp"])
def test_a_busy_caller_gets_the_answers_of_actors_that_have_since_ended(machine, transport):
    assert machine.script(SOURCE, env={"XPARL_TRANSPORT": transport}).stdout == "[1, 300000]\n"
