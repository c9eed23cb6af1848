"""A broadcast to eight test hosts, each with a link of limited bandwidth. Run as `python -m`, on the sender's host."""

import socket
import statistics
import sys
import tempfile
import time

import numpy as np

import remote
from benchmarks.harness import MIB, check, compare
from benchmarks.subject import Subject, stamp
from tests.support.hosts import Network

HOSTS = 8
LINK_MBIT = 500
SIZE = 100 * MIB
PORT = 5591


def spreading(libraries):
    with tempfile.TemporaryDirectory() as folder, Network(folder) as network:
        head, *nodes = hosts = [network.host(f"host{number}") for number in range(HOSTS + 1)]
        head.start("--cpu_num", 0)
        for node in nodes:
            node.join(head, "--cpu_num", 1)
        for host in hosts:
            host.run(*f"tc qdisc add dev eth0 root tbf rate {LINK_MBIT}mbit burst 256kb latency 20ms".split())
        nodes[0].spawn("-m", "benchmarks.spreading", "receive").stdout.readline()
        output = head.python("-m", "benchmarks.spreading", "send", nodes[0].ip).stdout
    ours, separately, one_copy = map(float, output.split()[-3:])
    work = f"100 MiB to {HOSTS} hosts, on links of {LINK_MBIT} Mbit/s"
    values = {"xparl": ours, "a call to each": separately, "one copy over TCP": one_copy}
    return [compare(f"{work} (over a call to each)", "s", values, None, True, peers=["a call to each"])]


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def receive():
    with socket.create_server(("", PORT)) as listener:
        print(flush=True)
        with listener.accept()[0] as sock:
            sock.recv_into(bytearray(SIZE), 0, socket.MSG_WAITALL)


def send(ip):
    remote.connect()
    weights, actor_class = np.ones(SIZE, np.uint8), remote.remote_class(n_cpu=1, wait=False)(Subject)
    actors = [actor_class() for _ in range(HOSTS)]
    remote.gather(actor.pid() for actor in actors)

    def load(number, start):
        check(remote.gather(start(stamp(weights, number))) == [(SIZE // 4096, number)] * HOSTS)

    def broadcast(array):
        return remote.broadcast(actors, "load", array)

    def copy_once():
        with socket.create_connection((ip, PORT)) as sock:
            sock.sendall(weights)
            sock.recv(1)

    ours = statistics.median(seconds(lambda number=number: load(number, broadcast)) for number in range(3))
    separately = seconds(lambda: load(3, lambda array: [actor.load(array) for actor in actors]))
    print(ours, separately, seconds(copy_once))


if __name__ == "__main__":
    {"receive": receive, "send": send}[sys.argv[1]](*sys.argv[2:])
