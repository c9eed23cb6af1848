"""Reads what a container engine can do for this user from the output of its `info` command."""

from __future__ import annotations

import json
from typing import NamedTuple

INFO = "info", "--format={{json .}}"


class Abilities(NamedTuple):
    rootless: bool = False
    limits_cpu: bool = True
    limits_memory: bool = True
    """An engine that lacks the cgroup controller for a limit refuses or ignores that limit."""
    keeps_groups: bool = False
    """Whether a rootless container can keep the user's other groups, which only Podman with crun allows."""


def read(info: str) -> Abilities:
    """Raise `ValueError` if the engine does not work. Docker can say so in `info` and still exit with 0."""
    try:
        report = json.loads(info)
        if host := report.get("host"):  # Only Podman's report has this key.
            if not host["security"]["rootless"]:
                return Abilities()
            controllers = (host.get("cgroupControllers") or ()) if host["cgroupVersion"] == "v2" else ()
            keeps_groups = host["ociRuntime"]["name"] == "crun" and not host.get("serviceIsRemote")
            return Abilities(True, "cpu" in controllers, "memory" in controllers, keeps_groups)
        if errors := report.get("ServerErrors"):
            raise ValueError(str(errors[0])[:300])
        rootless = "name=rootless" in (report["SecurityOptions"] or ())
        return Abilities(rootless, bool(report["CpuCfsQuota"]), bool(report["MemoryLimit"]))
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its answer cannot be read: {error!r}") from None


def remarks(engine: str, abilities: Abilities) -> list[str]:
    lacks = {"--n_cpu": not abilities.limits_cpu, "--max_memory": not abilities.limits_memory and engine == "docker"}
    flags = " or ".join(flag for flag, lacking in lacks.items() if lacking)
    return [f"Containers here are not held to {flags}: {engine} lacks the cgroup controllers for it."] if flags else []
