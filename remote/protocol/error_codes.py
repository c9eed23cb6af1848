"""Why the master or a worker refuses a request. Programs decide by the code; the text is only for people."""

from typing import Literal

from remote.exceptions import ClusterError

ErrorCode = Literal[
    "revoked",  # The connection's token will never work again.
    "forbidden",  # The caller may not do this.
    "not_found",  # There is no such job, worker, user or file.
    "name_taken",  # A live actor of the same user has that name.
    "conflict",  # The present state of a job, a worker or a token rules the request out.
    "invalid",  # The request is malformed, ambiguous or too large, so repeating it cannot help.
    "unavailable",  # The request may succeed later, as when a disk or the queue is full.
    "internal",  # The receiver met an error that it did not expect.
]


class Refusal(ClusterError):
    """A daemon's handler raises this to refuse a request, and the session that asked raises it again."""

    def __init__(self, code: ErrorCode, text: str) -> None:
        super().__init__(code, text)
        self.code, self.text = code, text

    def __str__(self) -> str:
        return self.text
