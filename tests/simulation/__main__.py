"""python -m tests.simulation --seeds N --first K"""

import argparse
import contextlib
import sys
import time
import traceback

from tests.simulation.lending import LendingWorld
from tests.simulation.planted import BUGS, LENDING_BUGS
from tests.simulation.values import ValueWorld
from tests.simulation.values_planted import VALUE_BUGS
from tests.simulation.world import World


def main():
    bugs = BUGS | LENDING_BUGS | VALUE_BUGS
    parser = argparse.ArgumentParser(description="Run the master, workers and clients under seeded faults.")
    parser.add_argument("--seeds", type=int, default=300, help="how many runs")
    parser.add_argument("--first", type=int, default=0, help="the first run's seed")
    parser.add_argument("--plant", choices=bugs, help="plant this bug first")
    parser.add_argument("--lending", action="store_true", help="run programs that wait on themselves")
    parser.add_argument("--values", action="store_true", help="run programs with shared values and dependent calls")
    options = parser.parse_args()
    failed = steps = faults = starts = 0
    began = time.process_time()
    with bugs[options.plant][1] if options.plant else contextlib.nullcontext():
        for seed in range(options.first, options.first + options.seeds):
            world = (LendingWorld if options.lending else ValueWorld if options.values else World)(seed)
            try:
                world.run()
            except Exception as error:
                failed += 1
                print(f"seed {seed}, at {world.clock.now:.2f} s, after {', '.join(world.faults)}: {error!r}")
                if options.seeds == 1:
                    traceback.print_exc()
            steps, faults, starts = steps + world.clock.steps, faults + len(world.faults), starts + len(world.starts)
    print(
        f"{failed} of {options.seeds} seeds failed: {steps} steps, {faults} faults and {starts} attempts "
        f"in {time.process_time() - began:.1f} s of CPU"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
