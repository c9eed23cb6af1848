import gc
import weakref

from remote.client.threads.stuck import is_stuck


class Handle:
    pass


def test_looking_at_the_threads_keeps_none_of_their_variables_alive():
    def look():
        handle = Handle()
        is_stuck((), is_actor=True)
        return weakref.ref(handle)

    gc.disable()
    try:
        assert look()() is None
    finally:
        gc.enable()
