"""Runs sbatch, squeue and scancel. Each one loads slurmctld, which a whole site shares, so callers keep them rare."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from remote.exceptions import ClusterError
from remote.resources import parse_duration

_TIMEOUT_S = 60.0
_WITHHELD_VARIABLES = (
    *("SQUEUE_", "SCANCEL_"),  # A user's defaults could hide some of the launch's jobs.
    *("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_CLUSTERS"),
    # These are set if the launcher itself runs in an allocation, and a worker would take them for its own.
    *("SLURM_MEM_PER_", "SLURM_JOB_", "SLURM_STEP", "SLURM_GPUS", "SLURM_CPUS_", "CUDA_VISIBLE_DEVICES"),
    "XPARL_TOKEN",
)
_REFUSED_ARGUMENTS = {
    r"-J.*|--job-name(=.*)?": "the name is how xparl tells its allocations from your others",
    r"-[oe].*|--(output|error)(=.*)?": "xparl reads a worker's output, and puts what matters in its own log",
    r"-N(?!1$).*|--nodes(?!=1$)(=.*)?|-a.*|--array(=.*)?|:": "each allocation is one node; use --workers for more",
    r"-M.*|--clusters?(=.*)?": "set SLURM_CLUSTERS instead, which squeue and scancel heed too",
    r"-W|--wait|--wrap(=.*)?|--test-only": "xparl writes the script, and follows the job",
}
_GPU_RESOURCE = re.compile(r"(^|,)(gres[:/])?(gpu|mps|shard)([:=,]|$)")


class SlurmJobState(NamedTuple):
    state: str
    reason: str = ""


def check_arguments(arguments: Sequence[str]) -> None:
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word in ("-N", "--nodes") and following == "1":
            continue
        for pattern, why in _REFUSED_ARGUMENTS.items():
            if re.fullmatch(pattern, word, re.DOTALL):
                raise ValueError(f"sbatch cannot be given {word}: {why}")


def with_gpus(arguments: Sequence[str], count: int | str) -> list[str]:
    """Return the arguments with a request for `count` GPUs added, unless they ask for GPUs already."""
    gres = _last_value(arguments, "--gres") or os.environ.get("SBATCH_GRES", "")
    named = f"{_last_value(arguments, '--gres')},{_last_value(arguments, '--tres-per-task')}"
    if _GPU_RESOURCE.search(named) or any(word.startswith(("-G", "--gpus")) for word in arguments):
        return list(arguments)
    if not isinstance(count, int):
        raise ValueError("Say how many GPUs each worker asks of Slurm: --gpu_num N.")
    # Only the last --gres counts, so the added one must repeat the user's other resources.
    others = [one for one in gres.split(",") if one.lower() not in ("", "none") and not _GPU_RESOURCE.match(one)]
    return [*arguments, "--gres=" + ",".join([*others, f"gpu:{count}"])]


def _last_value(arguments: Sequence[str], flag: str) -> str:
    value = ""
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, attached = word.partition("=")
        if name == flag:
            value = attached if equals else following
    return value


def seconds_left(job: str) -> float | None:
    """Return None if the job has no time limit."""
    text = _run(["squeue", "--noheader", f"--jobs={job}", "--format=%L"]).strip().partition("\n")[0]
    if not text[:1].isdigit():
        return None
    return parse_duration(text if text.count(":") == 2 else f"0:{text:0>5}", "the time that squeue gave")


class SlurmJobs:
    """This user's Slurm jobs of one name. The name also finds a job whose id sbatch never reported."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._filters = [f"--user={os.getuid()}", f"--name={name}"]

    def submit(self, script: Path, arguments: Sequence[str], cwd: bytes, held: bool = False) -> str:
        """Return the new job's id. Its output goes to ID.log beside the script. A `held` job never starts."""
        log = f"{str(script.parent).replace('%', '%%')}/%j.log"
        fixed = ["--parsable", f"--job-name={self.name}", "--nodes=1", f"--output={log}", f"--error={log}"]
        fixed += ["--hold"] * held
        # The fixed options come first in case a stray argument ends the options, and last so that none is overridden.
        output = _run(["sbatch", "--no-requeue", *fixed, *arguments, *fixed, str(script)], cwd)
        match = re.search(r"^([0-9]+)(;.*)?$", output, re.MULTILINE)
        if not match:
            raise ClusterError(f"sbatch gave no job id, but {output.strip()!r}")
        return match[1]

    def states(self) -> dict[str, SlurmJobState]:
        """Return each job's state by id. Slurm still lists a job for some minutes after its end."""
        output = _run(["squeue", "--noheader", "--all", "--states=all", "--format=%i|%T|%r", *self._filters])
        rows = (line.split("|", 2) for line in output.splitlines() if line.count("|") >= 2)
        return {job: SlurmJobState(state, "" if reason == "None" else reason) for job, state, reason in rows}

    def cancel(self, jobs: Sequence[str] = (), only_pending: bool = False) -> None:
        """Cancel the given jobs, or all if none is given."""
        _run(["scancel", "--quiet", *self._filters, *["--state=PENDING"] * only_pending, *jobs])


def _run(command: list[str], cwd: bytes | None = None) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD_VARIABLES)}
    try:
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} got no answer from Slurm in {_TIMEOUT_S:g} s") from None
    except OSError as error:
        raise ClusterError(f"Slurm's {command[0]} cannot be run here: {error}") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        output = "; ".join(line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in lines)
        raise ClusterError(f"{command[0]} failed: {output or f'exit code {done.returncode}'}")
    return done.stdout.decode(errors="replace")
