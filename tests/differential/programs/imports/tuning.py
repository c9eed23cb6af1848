"""Keeps settings in unusual places."""

import threading

TABLE = dict.fromkeys(range(30_000), 0)


def _setting():
    rate = 0.1

    def set_rate(value):
        nonlocal rate
        rate = value

    return set_rate, lambda: rate


def _on_demand():
    is_made, lock = False, None

    def get():
        nonlocal is_made, lock
        if not is_made:
            is_made, lock = True, threading.Lock()
        return lock

    return get


set_rate, get_rate = _setting()
get_lock = _on_demand()


def scaled():
    with get_lock():
        return get_rate() * scaled.factor + TABLE[5]


scaled.factor = 1
