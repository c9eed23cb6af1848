"""A drop folder on a `Machine`, and its watcher."""

import json
import subprocess

from tests.support.waiting import until


class Drop:
    def __init__(self, machine, name="drop"):
        self.machine, self.root = machine, machine.project / name
        self.root.mkdir()
        self._log = machine.project / f"{name}.log"
        self.process = None

    def watch(self, *args, pattern="*.in", settle=0.1, program=("-m", "remote"), **options):
        with self._log.open("a") as log:
            arguments = "watch", self.root, "--pattern", pattern, "--settle", settle, *args
            self.process = self.machine.spawn(*program, *arguments, stdout=log, stderr=subprocess.STDOUT, **options)
        return self.process

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def put(self, name, text="x"):
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def said(self):
        return self._log.read_text()

    def until(self, condition, what, timeout=60):
        def holds():
            assert self.process.poll() is None, self.said()
            return condition()

        try:
            return until(holds, what, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}. The watcher said:\n{self.said()}") from None

    def until_said(self, text, times=1):
        self.until(lambda: self.said().count(text) >= times, repr(text))

    def result(self, name):
        """The text of each file in the result, as it is at the first sight of the folder."""
        folder = self.root / name
        self.until(folder.exists, name)
        return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}

    def jobs(self, item):
        """The jobs that ever were submitted for inputs of that name."""
        return [job for job in self.machine.status()["jobs"] if job["item"] == item]


def record_of(result):
    return json.loads(result["job.json"])
