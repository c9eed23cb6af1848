"""The CartPole example, as a user runs it."""

import shutil

from tests.support.machine import CHECKOUT


def run_example(machine, *args, **options):
    return machine.python(shutil.copy(CHECKOUT / "examples/cartpole.py", machine.project), *args, **options)


def progress(result):
    return [line for line in result.stdout.splitlines() if line.startswith("generation")]
