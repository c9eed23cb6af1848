"""The user's side: connecting, the decorator, handles and futures. Only the two names below are public."""

from remote.client.connect import disconnect, get_global_client

__all__ = ["disconnect", "get_global_client"]
