"""A pool whose master has died."""

import psutil

from tests.support.console import Console
from tests.support.faults import QUICK, kill


def test_a_pool_without_actors_blames_an_absent_master_and_not_the_room(machine):
    machine.start("--cpu_num", 1, *QUICK)
    client = Console(machine)
    pid = client("""
        import os
        class Hand:
            def pid(self, _):
                return os.getpid()
        pool = remote.Pool(Hand, 1, start_timeout=3)
        pool.map("pid", [0])[0]
    """)
    kill(*machine.daemons("master"), psutil.Process(pid))
    said = client("""
        try:
            pool.map("pid", [0], retries=1)
        except remote.exceptions.ResourceError as error:
            said = str(error)
        said
    """)
    assert "lost all its actors" in said and said.endswith("is absent")
    client.exit()
