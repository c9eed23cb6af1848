"""It is imported, and changed, before the library is."""

LIMIT = 10
NAMES = {"a": 1}
