import pytest

from tests.support.browser import chromium
from tests.support.machine import Machine
from tests.support.waiting import until

_TALKER = """
    import os, sys, time
    import remote

    @remote.remote_class(n_cpu=0, name=sys.argv[1], max_memory="1GiB")
    class Talker:
        def say(self, text):
            os.write(1, text)
        def crash(self):
            os.write(2, b"last words")
            os._exit(3)
        def ponder(self):
            time.sleep(3600)

    remote.connect(show_logs=False)
    talker = Talker()
    print(remote.info(talker).id, flush=True)
    for line in sys.stdin:
        print(eval(line), flush=True)
"""


class Program:
    """A client with one named actor, `talker`."""

    def __init__(self, machine, name, token=None):
        script = machine.write("talk.py", _TALKER)
        self.process = machine.spawn(script, name, env={"XPARL_TOKEN": token} if token else {})
        self.job = self.process.stdout.readline().strip()
        assert self.job, self.process.stderr.read()

    def run(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.process.stderr.read()
        return answer.strip()

    def say(self, data):
        self.run(f"talker.say({data!r})")


@pytest.fixture
def program():
    """Starts `Program`s, and sees that they and their actors end with the test."""
    started = []

    def start(machine, name, token=None):
        started.append((machine, Program(machine, name, token)))
        return started[-1][1]

    yield start
    for _, one in started:
        one.process.kill()
        one.process.wait()
    for machine in {machine for machine, _ in started if machine.daemons("master")}:
        until(lambda machine=machine: not machine.status()["job_counts"]["running"], "the actors to end")


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A cluster for the whole module."""
    machine = Machine(tmp_path_factory.mktemp("head"))
    try:
        machine.start("--cpu_num", 2, monitor=True)
        yield machine
    finally:
        machine.close()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens the monitor. The test fails if a script does, or if the page loads again or asks anyone else."""
    context, errors = browser.new_context(), []

    def open_page(visitor, fragment=""):
        page, origin = context.new_page(), f"http://{visitor.where}/"
        page.on("pageerror", errors.append)
        page.on("console", lambda note: "Content Security Policy" in note.text and errors.append(note.text))
        page.on("request", lambda request: request.url.startswith(origin) or errors.append(request.url))
        page.goto(visitor.url + fragment)
        page.on("load", lambda _: errors.append("the page was loaded again"))
        assert visitor.key not in page.url
        return page

    yield open_page
    context.close()
    assert not errors
