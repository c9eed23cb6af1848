"""With this folder on its path, a worker's logs hold 16 MiB, so that a test can fill one."""

from remote.protocol import limits

limits.LOG_BYTES = 16 << 20
