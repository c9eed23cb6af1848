"""Runs the suites in namespaces of their own, which reach nothing outside, and prints Markdown tables."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    batch,
    between_hosts,
    endurance,
    faults,
    functions,
    iteration,
    many_actors,
    one_host,
    polling,
    pools,
    relay,
    report,
    scale,
    spreading,
    values,
    vector_env,
)
from benchmarks.libraries import LIBRARIES

SUITES = {
    "core": one_host.core,
    "polling": polling.polling,
    "footprint": one_host.footprint,
    "arrays": one_host.arrays,
    "broadcast": one_host.broadcast,
    "real_work": one_host.real_work,
    "vector_env": vector_env.vector_env,
    "between_hosts": between_hosts.between_hosts,
    "spreading": spreading.spreading,
    "scale": scale.scale,
    "many_actors": many_actors.many_actors,
    "endurance": endurance.endurance,
    "faults": faults.faults,
    "commands": batch.commands,
    "batch": batch.batch,
    "relay": relay.relay,
    "pools": pools.pools,
    "functions": functions.functions,
    "values": values.values,
    "iterate": iteration.iteration,
}
CHECKOUT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)} (default: all)")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--chart", type=Path, help="save a picture of the ratios that have a target")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if os.getpid() != 1:
        as_root = ["--map-root-user"] if os.geteuid() else []
        isolated = ["unshare", *as_root, "--net", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]
        os.execvp("unshare", [*isolated, sys.executable, "-m", "benchmarks", *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["hostname", "localhost"], check=True)
    for package in ("remote", "benchmarks"):  # pip has compiled the peers
        compileall.compile_dir(CHECKOUT / package, quiet=1)
    print(report.hardware(), flush=True)
    missed, results = [], {}
    for name in args.suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="xb") as scratch:
            _settle_in(Path(scratch))
            results[name] = rows = SUITES[name](args.libraries)
        print(f"\n{name}\n\n{report.table(rows)}", flush=True)
        missed += [row.work for row in rows if row.ok is False]
    if args.chart:
        report.chart([*results.get("core", ()), *results.get("footprint", ())], args.chart)
    print("\nMissed: " + "; ".join(missed) if missed else "\nNo target was missed.")
    return bool(missed)


def _settle_in(scratch):
    """A scratch home, and the settings that keep Ray from looking up cloud metadata and public addresses."""
    (scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    for name in [name for name in os.environ if name.startswith(("XPARL", "RAY_"))]:
        del os.environ[name]
    os.environ.update(HOME=str(scratch), RAY_TMPDIR=str(scratch), PYTHONPATH=str(CHECKOUT), XPARL_ENGINE="none")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


if __name__ == "__main__":
    sys.exit(main())
