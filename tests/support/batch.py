"""The batch commands, as a user types them."""

import json
import sys

from tests.support.waiting import until

HELD = 'echo "attempt $XPARL_ATTEMPT"; until [ -e "$0" ]; do sleep 0.02; done'
"""A shell script that runs until the file named by its first argument exists."""


def python(source):
    return sys.executable, "-S", "-c", source


def submit(machine, *args, **options):
    return machine.xparl("submit", *args, **options).stdout.splitlines()


def listed(machine, *flags):
    """All jobs, by id, in the order of submission."""
    return {job["id"]: job for job in json.loads(machine.xparl("queue", "--all", "--json", *flags).stdout)}


def until_printed(machine, job, text):
    until(lambda: text in machine.xparl("logs", job, check=False).stdout, f"job {job} to print {text!r}")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
