"""The control messages, in one module for each conversation. Use them as `m.Name`, from this package.

These modules do not postpone their annotations, because every process would then compile each one to build its decoder.
"""

# `framing` comes last, since it builds its decoder from all the messages that exist by then.
# ruff: noqa: F403, I001
from remote.protocol.messages.common import *
from remote.protocol.messages.client_master import *
from remote.protocol.messages.commands import *
from remote.protocol.messages.worker_master import *
from remote.protocol.messages.client_worker import *
from remote.protocol.messages.values import *
from remote.protocol.messages.lending import *
from remote.protocol.messages.invitation import *
from remote.protocol.messages.framing import *
