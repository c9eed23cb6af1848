"""The rows for actors on another host. Ray may run only where it reaches nothing, so the link is TCP on loopback."""

from benchmarks.harness import compare, measure, xparl
from benchmarks.one_host import CORE, WORKLOADS

CALLS = ("calls", "pipelined")
NAMES = (*CALLS, "argument_1", "result_1", "argument_100", "result_100", "broadcast")
APART = {"BENCHMARK_APART": "1"}
TARGETS = {"calls/s": (1, "Ray"), "GB/s": (0.8, "bare pyzmq"), "ms": (1.2, "Ray")}
"""For each unit, the least ratio, and the peer that it is over."""


def between_hosts(libraries):
    ray = measure(WORKLOADS, "Ray", *NAMES, env=APART) if "Ray" in libraries else {}
    bare = measure("benchmarks.bare_zmq", "unencrypted")
    curve, sealed = measure("benchmarks.bare_zmq", "encrypted"), measure("benchmarks.bare_sealed")
    # Encrypted calls are set against encrypted pyzmq, but encrypted arrays against unencrypted pyzmq.
    encrypted = {"bare pyzmq": bare | {"calls": curve["calls"]}, "bare AES-GCM": sealed}
    rows = []
    # Large arrays are sealed in either mode, so only small calls are measured twice.
    for mode, flags, names, others in (
        ("encrypted", (), NAMES, encrypted),
        ("unencrypted", ("--no_encryption",), CALLS, {"bare pyzmq": bare}),
    ):
        xparl("start", "--host", "127.0.0.1", *flags)
        found = {"xparl": measure(WORKLOADS, "xparl", *names, env=APART), "Ray": ray, **others}
        for name, work, unit, _ in (*CORE, ("broadcast", "Broadcast of 100 MiB to 8 actors", "ms", None)):
            if name in names:
                values = {key: results[name] for key, results in found.items() if name in results}
                least, peer = (0.8, "bare pyzmq") if (name, mode) == ("calls", "encrypted") else TARGETS[unit]
                rows.append(compare(f"{work}, {mode} (over {peer})", unit, values, least, unit == "ms", peers=[peer]))
    return rows
