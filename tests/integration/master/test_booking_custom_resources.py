"""`--resources` and `resources=`, from a worker's flag to the jobs that take turns at a licence."""

import pytest
from click.testing import CliRunner

from remote import cli
from tests.support import batch

PROGRAM = """
    import os, time
    import remote
    from remote.exceptions import ResourceError

    def use_licence(number):
        os.mkdir("licence_in_use")
        time.sleep(0.02)
        os.rmdir("licence_in_use")
        return number

    class Solver:
        def solve(self, number):
            return use_licence(number)

    remote.connect()
    with remote.Executor(resources={"fpga": 1}) as executor:
        assert executor._max_workers == 2
    with remote.Executor(3, resources={"licence": 1}) as executor:
        assert list(executor.map(use_licence, range(12))) == list(range(12))
    with remote.Pool(Solver, 3, resources={"licence": 1}) as pool:
        assert pool.map("solve", range(12)) == list(range(12))
    try:
        remote.remote_class(resources={"license": 1})(Solver)()
    except ResourceError as error:
        print(error)
"""


def test_commands_and_actors_take_turns_at_a_licence(machine):
    machine.start("--cpu_num", 4, "--resources", "licence=1", "--resources", '{"fpga": 2}')
    flags = "--resources", "licence=1,fpga=0.5"
    (held,) = batch.submit(machine, *flags, "--", "sh", "-c", batch.HELD, machine.project / "go")
    (waiting,) = batch.submit(machine, *flags, "--", "true")
    assert "with 0.5 of 'fpga' and 1 of 'licence'" in machine.xparl("explain", held).stdout
    assert "'licence' has 0 of 1 free" in machine.xparl("explain", waiting).stdout
    rows = [line.split() for line in machine.xparl("status").stdout.splitlines()]
    assert [row[-2:] for row in rows if row[:1] == ["licence"]] == [["1/1", held]]
    assert machine.status()["resources"]["fpga"] == {"total": 2, "free": 1.5, "booked": 0.5}
    (machine.project / "go").touch()
    assert "no worker offers 'license' (there are: fpga, licence)" in machine.script(PROGRAM).stdout


def test_an_embedded_cluster_offers_what_connect_names(machine):
    offer = 'remote.connect(cpu_num=4, resources={"licence": 1, "fpga": 2})'
    done = machine.script(PROGRAM.replace("remote.connect()", offer))
    assert "4 CPUs, 2 of 'fpga', 1 of 'licence'" in done.stderr and "no worker offers 'license'" in done.stdout


@pytest.mark.parametrize("command", ["connect", "submit"])
@pytest.mark.parametrize("text", ["licence", "a=x", "a=-1", "a=nan", "a=1,a=2", "cpu=1", "=1", '{"a": "1"}', "{a"])
def test_a_bad_flag_is_refused_before_anything_starts(command, text):
    result = CliRunner().invoke(cli.xparl, [command, "--resources", text])
    assert result.exit_code == 2 and "--resources" in result.output
