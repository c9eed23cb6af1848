"""Replaces a text in all the strings of a pickle, without loading the pickle."""

from __future__ import annotations

_STRINGS = ("SHORT_BINUNICODE", "BINUNICODE")
_BINUNICODE = b"X"


def replace_in_strings(body: bytes, old: str, new: str) -> bytes:
    if old.encode(errors="surrogatepass") not in body:
        return body
    import pickletools  # Only a far actor needs this, so other processes save the import.

    operations = list(pickletools.genops(body))
    ends = [position for _, _, position in operations[1:]] + [len(body)]
    pieces: list[bytes] = []
    for (operation, argument, start), end in zip(operations, ends, strict=True):
        if operation.name in _STRINGS and argument and old in argument:
            text = argument.replace(old, new).encode(errors="surrogatepass")
            pieces += _BINUNICODE, len(text).to_bytes(4, "little"), text
        elif operation.name != "FRAME":  # A frame's length would now be wrong, and frames are optional.
            pieces.append(body[start:end])
    return b"".join(pieces)
