"""The variables of a job that look like secrets. They are kept apart from its spec, and only while it can start."""

from __future__ import annotations

from msgspec.structs import replace

from remote.protocol.records import JobSpec, Variables
from remote.protocol.secret_names import looks_secret


def set_apart(spec: JobSpec, inherited: Variables = ()) -> tuple[JobSpec, Variables]:
    """Gives the spec without secrets, and the secrets. The job's own variables go above the `inherited` ones."""
    if not (spec.env or inherited):
        return spec, ()
    plain = {name: value for name, value in dict(spec.env).items() if not looks_secret(name, value)}
    secrets = tuple(pair for pair in dict(inherited + spec.env).items() if pair[0] not in plain)
    return replace(spec, env=tuple(plain.items())), secrets
