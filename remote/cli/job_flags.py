"""The flags that describe a batch job. `submit`, `run` and `watch` share them."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from remote.batch.command_spec import CommandSpec
from remote.cli.flags import TEXT, Parsed, duration, resources_option
from remote.cli.output import warn
from remote.options import actor_options
from remote.shipping.files import selection

COMMAND_LAST = {"allow_interspersed_args": False}
"""With these `context_settings`, every word after the program's name goes to the program, even without `--`."""

_MULTI_WORD_FLAGS = ("--each", "--files", "--after", "--packages")
_CHECKED_AS_FOR_ACTORS = (
    "n_cpu",
    "n_gpu",
    "gpu_memory",
    "gpu_model",
    "host",
    "max_memory",
    "resources",
    "priority",
    "name",
)


class JobCommand(click.Command):
    """Lets a flag take all the words that a shell's glob gives it, up to the next flag or `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Click gives a flag one value, so `--each a b` is rewritten as `--each a --each=b`.
        flags = {name for param in self.get_params(ctx) for name in param.opts if name.startswith("-")}
        end = args.index("--") if "--" in args else len(args)
        spread: list[str] = []
        open_flag, position = "", 0
        while position < end:
            word = args[position]
            name = word.partition("=")[0]
            if open_flag and name not in flags and (not word.startswith("-") or os.path.lexists(word)):
                spread.append(f"{open_flag}={word}")
            elif word.startswith("-"):
                if name == "--each" and end == len(args):
                    raise click.UsageError("Put `--` between the files of --each and the command.", ctx)
                open_flag = name if name in _MULTI_WORD_FLAGS and end < len(args) else ""
                spread.append(word)
                if name == word:
                    position += 1
                    spread += args[position : position + 1]
            elif ctx.allow_interspersed_args:
                spread.append(word)
            else:
                break
            position += 1
        return super().parse_args(ctx, spread + args[position:])


def _time_limit(text: str) -> float:
    try:
        float(text)
    except ValueError:
        seconds = duration(text)
    else:
        raise ValueError(f"{text!r} needs a unit, as in 90s, 90m or 2:00:00, since Slurm would read it as minutes")
    if not seconds:
        raise ValueError("it must be above zero. Leave it out for no limit")
    return seconds


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise ValueError(f"{text!r} is neither NAME=VALUE nor the name of a variable that is set")
    return name, value if equals else os.environ[name]


def _image(text: str) -> str:
    if text.startswith("-") or len(text.split()) != 1 or not text.isprintable() or len(text) > 1000:
        raise ValueError(f"{text!r} is not the name of an image")
    return text


_IMAGE = Parsed("IMAGE", _image)
_FLAGS = (
    click.option(
        "--name", metavar="NAME", help="A name to use in place of the jobs' ids. [default: the program's name]"
    ),
    click.option("--n_cpu", type=float, metavar="N", help="CPUs for each job. [default: 1, or 0 with a GPU]"),
    click.option("--n_gpu", type=float, metavar="N", help="Whole GPUs, or a fraction of one."),
    click.option("--gpu_memory", metavar="SIZE", help="GPU memory to book, such as 8GiB."),
    click.option("--gpu_model", metavar="TEXT", help="Run only on a GPU whose name contains this."),
    click.option("--host", metavar="NAME", help="Run only on the worker with this host name."),
    click.option("--max_memory", metavar="SIZE", help="Memory to book. A job that uses more is ended."),
    resources_option(help="Custom resources to book, such as licence=1. Repeatable."),
    click.option("--priority", metavar="high|normal|low", help="A low job uses idle resources, and can be preempted."),
    click.option("--env", type=Parsed("NAME=VALUE", _variable), multiple=True, help="Set a variable. Repeatable."),
    click.option("--time_limit", type=Parsed("TIME", _time_limit), help="For each attempt, with a unit: 90m, 2:00:00."),
    click.option(
        "--retries", type=click.IntRange(0, 1_000_000), default=0, metavar="N", help="More attempts if a job fails."
    ),
    click.option("--after", type=TEXT, metavar="ID...", multiple=True, help="Start once these jobs have succeeded."),
    click.option(
        "--files", metavar="GLOB...", multiple=True, help="Ship these, and run in a private folder instead of this one."
    ),
    click.option(
        "--packages",
        metavar="REQUIREMENT...",
        multiple=True,
        help="Install these first, such as timm==1.0.9 or requirements.txt.",
    ),
    click.option("--image", type=_IMAGE, help="Run in a container of this image."),
    click.option("--data_image", type=_IMAGE, help="An image that runs first, to fill the container's /data."),
    click.argument("command", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED),
)


def job_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Add the flags and, as the last argument, the command. The function gets them all as `command_spec`."""

    @functools.wraps(function)
    def with_command_spec(**given: Any) -> None:
        command_spec = _take_command_spec(given)
        function(command_spec=command_spec, **given)

    for flag in reversed(_FLAGS):
        flag(with_command_spec)
    return with_command_spec


def _take_command_spec(given: dict[str, Any]) -> CommandSpec:
    argv, image, data_image = given.pop("command"), given.pop("image"), given.pop("data_image")
    if not argv or not argv[0]:
        raise click.UsageError("There is no command to run. Give it last, after `--`.")
    if len(argv) == 1 and " " in argv[0] and not os.path.lexists(argv[0]):
        warn(f"no shell splits {argv[0]!r}, so all of it is the program's name. Leave out the quotes, or use `sh -c`.")
    if data_image and not image:
        raise click.UsageError("--data_image needs --image.")
    packages = given.pop("packages")
    if packages and image:
        raise click.UsageError("--packages cannot be used with --image. Install the packages in the image instead.")
    with warnings.catch_warnings(record=True) as remarks:
        warnings.simplefilter("always")
        wanted = {name: given.pop(name) for name in _CHECKED_AS_FOR_ACTORS}
        checked = actor_options.merge({}, actor_options.check(wanted | {"env": dict(given.pop("env"))}))
    for remark in remarks:
        warn(f"--{remark.message}")
    patterns = given.pop("files")
    files = selection.named_files(patterns, Path.cwd(), "--files")
    if patterns and not files:
        raise click.UsageError("--files matches only empty folders.")
    return CommandSpec(
        argv=argv,
        resources=actor_options.resources(checked),
        name=checked.get("name", ""),
        env=checked["env"],
        files=files,
        time_limit_s=given.pop("time_limit") or 0.0,
        retries=given.pop("retries"),
        after=given.pop("after"),
        image=image or "",
        data_image=data_image or "",
        packages=actor_options.check({"packages": packages})["packages"] if packages else (),
    )
