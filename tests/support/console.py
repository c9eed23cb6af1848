"""A client in a process of its own, which a test drives line by line, and can kill, freeze or put on a test host.

client = Console(machine)
client("a = Subject()")
assert client("a.add(1)") == 1
"""

import json
import select
import shutil
import sys
import textwrap
import traceback
from pathlib import Path


class Raised(Exception):
    """The console's code raised. The text starts with the name of the error's type."""


class Console:
    """It is connected, and has `remote`, `os`, `time` and the names in subject.py."""

    def __init__(self, machine, connect="remote.connect()", env=()):
        shutil.copy(Path(__file__).with_name("subject.py"), machine.project)
        script = shutil.copy(__file__, machine.project)
        self.machine, self._output = machine, machine.folder / f"console-{id(self)}.txt"
        with self._output.open("w") as output:
            self.process = machine.spawn(script, stderr=output, env=env)
        self(f"import os, time, remote\nfrom subject import *\n{connect}\nNone")

    @property
    def output(self):
        """All that it has printed."""
        return self._output.read_text(errors="replace")

    def __call__(self, source, timeout=60):
        """Run the source, and give the value of its last line if that is an expression."""
        self.begin(source)
        return self.finish(timeout)

    def begin(self, source):
        print(json.dumps(textwrap.dedent(source)), file=self.process.stdin, flush=True)

    def finish(self, timeout=60):
        assert select.select([self.process.stdout], [], [], timeout)[0], f"it hangs:\n{self.output[-3000:]}"
        line = self.process.stdout.readline()
        assert line and "internal error" not in self.output, self.output[-3000:]
        raised, value = json.loads(line)
        if raised:
            raise Raised(value)
        return value

    def error(self, source, timeout=60):
        """The text of the error that the source must raise."""
        try:
            value = self(source, timeout)
        except Raised as error:
            return str(error)
        raise AssertionError(f"{source} gave {value!r}")

    def exit(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0, self.output[-3000:]


def _serve():
    import ast

    answers, sys.stdout, names = sys.stdout, sys.stderr, {}
    for line in sys.stdin:
        tree = ast.parse(json.loads(line))
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.parse("None").body[0].value
        try:
            exec(compile(tree, "<console>", "exec"), names)
            answer = False, eval(compile(ast.Expression(last), "<console>", "eval"), names)
        except Exception as error:
            traceback.print_exc()
            answer = True, f"{type(error).__name__}: {error}"
        print(json.dumps(answer, default=repr), file=answers, flush=True)
        del answer


if __name__ == "__main__":
    _serve()
