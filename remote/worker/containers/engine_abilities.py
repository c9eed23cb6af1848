"""What a container engine can do for this user, as its `info` command says."""

from __future__ import annotations

import json
from typing import NamedTuple

INFO = "info", "--format={{json .}}"


class Abilities(NamedTuple):
    rootless: bool = False
    limits_cpu: bool = True
    limits_memory: bool = True
    """Without the cgroup controller for it, an engine refuses or ignores a limit."""
    keeps_groups: bool = False
    """A rootless container can be left the user's other groups, which only Podman with crun does."""


def read(info: str) -> Abilities:
    """Raises `ValueError` if the engine does not work. Docker can say so here and still exit with 0."""
    try:
        said = json.loads(info)
        if host := said.get("host"):
            if not host["security"]["rootless"]:
                return Abilities()
            controllers = (host.get("cgroupControllers") or ()) if host["cgroupVersion"] == "v2" else ()
            keeps_groups = host["ociRuntime"]["name"] == "crun" and not host.get("serviceIsRemote")
            return Abilities(True, "cpu" in controllers, "memory" in controllers, keeps_groups)
        if errors := said.get("ServerErrors"):
            raise ValueError(str(errors[0])[:300])
        rootless = "name=rootless" in (said["SecurityOptions"] or ())
        return Abilities(rootless, bool(said["CpuCfsQuota"]), bool(said["MemoryLimit"]))
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its answer cannot be read: {error!r}") from None


def remarks(engine: str, abilities: Abilities) -> list[str]:
    lacks = {"--n_cpu": not abilities.limits_cpu, "--max_memory": not abilities.limits_memory and engine == "docker"}
    flags = " or ".join(flag for flag, lacking in lacks.items() if lacking)
    return [f"Containers here are not held to {flags}: {engine} lacks the cgroup controllers for it."] if flags else []
