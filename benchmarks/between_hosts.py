"""The rows for actors on another host. Ray may run only where it reaches nothing, so the link is TCP on loopback."""

from benchmarks.harness import compare, measure, xparl
from benchmarks.one_host import CORE, WORKLOADS

NAMES = ("calls", "pipelined", "argument_1", "result_1", "argument_100", "result_100", "broadcast")
APART = {"BENCHMARK_APART": "1"}


def between_hosts(libraries):
    ray = measure(WORKLOADS, "Ray", *NAMES, env=APART) if "Ray" in libraries else {}
    rows = []
    for mode, flags in (("encrypted", ()), ("unencrypted", ("--no_encryption",))):
        bare = measure("benchmarks.bare_zmq", mode)
        xparl("start", "--host", "127.0.0.1", *flags)
        ours = measure(WORKLOADS, "xparl", *NAMES, env=APART)
        for name, work, unit, _ in (*CORE, ("broadcast", "Broadcast of 100 MiB to 8 actors", "ms", None)):
            if name in NAMES:
                found = {"xparl": ours, "Ray": ray, "bare pyzmq": bare}
                values = {key: results[name] for key, results in found.items() if name in results}
                least, peer = {"GB/s": (0.8, "bare pyzmq"), "calls/s": (1, "Ray"), "ms": (None, "Ray")}[unit]
                rows.append(compare(f"{work}, {mode} (over {peer})", unit, values, least, unit == "ms", peers=[peer]))
    return rows
