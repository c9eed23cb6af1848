"""A class for groups, which meets its peers as a collective library would."""

import os
import socket
import time

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
AT_IMPORT = {name: os.environ.get(name) for name in NAMES}


class Rank:
    """No constructor returns before all have begun. `trouble` is run first by the last rank."""

    def __init__(self, trouble=None):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if trouble and rank == size - 1:
            trouble()
        elif rank:
            with _dial(address) as sock:
                sock.recv(1)
        else:
            with socket.socket() as server:
                server.bind(address)
                server.listen()
                for sock in [server.accept()[0] for _ in range(1, size)]:
                    sock.close()

    def place(self):
        return AT_IMPORT

    def variables(self):
        return dict(os.environ)

    def worker(self):
        return os.environ.get("WORKER")


def _dial(address):
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.01)
