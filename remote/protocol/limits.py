"""Every bound that a user can run into. docs/reference.md lists them."""

from remote.resources import GIB, MIB

CONTROL_MESSAGE_BYTES = 4 * MIB
"""The largest message that a master or a worker accepts."""

CHUNK_BYTES = MIB
"""Bundles, logs and files travel in pieces of this size."""

BUNDLE_BYTES = 256 * MIB
"""The shipped files of one program, and the stored constructor arguments of one restartable actor."""

COPIED_BYTES = 4 * GIB
"""What comes home from a far actor after one call, or at its end; and one file that such an actor fetches."""

VALUE_BYTES = 64 * GIB
"""The arguments of one call, or one result."""

UNANSWERED_BYTES = 256 * MIB
UNANSWERED_CALLS = 50_000
"""Past either of these, a call to an actor blocks until earlier calls from this process are answered."""

UNSENT_REPLY_BYTES = 256 * MIB
"""Past this, an actor starts no call until its callers have taken their results."""

ENV_BYTES = 64 * 1024
"""The `env` option of one job."""

PACKAGES = 2000
PACKAGES_BYTES = 256 * 1024
"""The requirements of one job, with their hashes."""

PACKAGE_CACHE_BYTES = 20 * GIB
"""Past this, a worker removes the environments that no job uses. `XPARL_PACKAGE_CACHE` changes it."""

FUNCTION_NAMES = 100
"""The functions of one program that the monitor tells apart. Any further ones are counted together."""

QUEUED_JOBS = 200_000
"""Requests that may wait in one cluster."""

ENDED_JOBS = 10_000
ENDED_COMMANDS = 100_000
"""Ended actors, and ended commands, that the master remembers."""

COMMAND_BYTES = 64 * 1024
"""The arguments of one command."""

JOBS_PER_MESSAGE = 1000
"""Commands are submitted, listed and cancelled in pieces, so that the master never pauses for long."""

PREREQUISITES = 100_000
"""The number of commands in one message, times the number of jobs that each waits for."""

LOSSES = 3
"""How often a command in a private folder is queued again because its worker was lost."""

LOG_BYTES = GIB
"""The log of one job. Of a longer log, the start and the end are kept."""

BLOB_STORE_BYTES = 16 * GIB
"""Bundles and constructor arguments that the master holds for live jobs."""

BLOB_CACHE_BYTES = GIB
"""Bundles that no job uses, kept on a master or a worker in case they are needed again."""
