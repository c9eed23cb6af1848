"""Commands handed straight to a master, and what their worker says of them."""

import os

import msgspec

from remote.credentials import tokens
from remote.credentials.tokens import Token
from remote.files import bundle
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec
from remote.resources import UNIT, Resources
from remote.system.host import Address
from remote.transport.session import Session
from tests.support.waiting import until


def _pairs(variables):
    return tuple((os.fsencode(name), os.fsencode(value)) for name, value in dict(variables).items())


class Commands:
    def __init__(self, machine, address=None):
        self.machine = machine
        self._address, self._token = (
            Address.parse(address or machine.address),
            Token.parse(machine.token(), "the token"),
        )
        with machine.in_its_network():
            self.master = Session.with_master(self._address, self._token)

    def _store(self, data):
        self.master.upload(bundle.digest_of(data), data)
        return bundle.digest_of(data)

    def submit(self, *argv, cwd="", environment=None, env=(), files=(), item="", resources=(), packages=(), **command):
        resources = Resources(**{"cpu": UNIT, "container": "image" in command, **dict(resources)})
        spec = JobSpec(
            tokens.new_id(),
            "test",
            resources,
            env=_pairs(env),
            cwd=os.fsencode(cwd),
            packages=packages,
            bundle=self._store(bundle.pack({path.name: path for path in files})) if files else None,
            command=Command(
                environment=environment and self._store(msgspec.msgpack.encode(_pairs(environment))), **command
            ),
        )
        task = m.Task(spec.id, tuple(map(os.fsencode, argv)), os.fsencode(item))
        self.master.ask(m.SubmitCommands(spec, [task]), m.Queued)
        return spec.id

    def explain(self, job):
        return self.master.ask(m.Explain(job), m.Explanation)

    def wait(self, job):
        until(lambda: not self.explain(job).job.is_live, f"the end of job {job}", 60)
        return self.explain(job).job

    def cancel(self, job):
        self.master.ask(m.CancelJobs([job]), m.Message)

    def ask_worker(self, question, kind):
        holder = until(lambda: self.explain(question.job).holder, "the job's worker")
        with self.machine.in_its_network(), Session.with_worker(holder, self._address, self._token.secret) as worker:
            return worker.ask(question, kind)

    def output(self, job, stream=1, offset=0):
        pieces = self.ask_worker(m.ReadLog(job, offset), m.Log).pieces
        return os.fsdecode(b"".join(data for fd, data in pieces if fd == stream))

    def until_said(self, job, text):
        until(lambda: text in self.output(job), f"job {job} to print {text!r}")

    def run(self, *argv, **options):
        """The output of a command that has to succeed."""
        job = self.wait(self.submit(*argv, **options))
        assert job.state == "succeeded", (job.reason, self.output(job.id, 2))
        return self.output(job.id)

    def files(self, job):
        names = [entry.name for entry in self.ask_worker(m.ListFiles(job), m.Files).files]
        return {os.fsdecode(name): self.ask_worker(m.ReadFile(job, name), m.FileChunk).data for name in names}

    def close(self):
        self.master.close()
