"""What `--help` says."""

import click
import pytest
from click.testing import CliRunner

from remote import cli


def commands(group=cli.xparl, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def test_every_command_and_flag_is_described():
    for path, command in commands():
        flags = [param for param in command.params if isinstance(param, click.Option)]
        assert command.help and all(flag.help and not flag.help.startswith("[") for flag in flags), path


@pytest.mark.parametrize(
    "command, flag", [("launch ssh", "--foreground"), ("launch slurm", "--advertise"), ("launch slurm", "--gpu ")]
)
def test_a_flag_that_a_command_refuses_is_not_offered_there(command, flag):
    def listed(words):
        return CliRunner().invoke(cli.xparl, [*words.split(), "--help"]).output

    assert flag in listed("connect") and "--cpu_num" in listed(command) and flag not in listed(command)
