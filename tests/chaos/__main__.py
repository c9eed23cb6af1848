import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import SkipTest

from tests.chaos.run import run

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=sys.modules[__package__].__doc__)
parser.add_argument("--seed", type=int, default=0, help="chooses the faults and the workload, but not the timing")
parser.add_argument("--faults", type=int, default=200)
args = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="chaos-"))
try:
    summary = run(folder, args.seed, args.faults)
except SkipTest as reason:
    folder.rmdir()
    sys.exit(str(reason))
print(summary)
if summary.problems:
    sys.exit(f"The logs are kept in {folder}")
shutil.rmtree(folder)
