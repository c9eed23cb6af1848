"""What git ignores, read from the `.gitignore` files themselves, since a project need not be a repository."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

Rules = list[tuple[Path, Any]]


def rules_above(root: Path) -> Rules:
    """Return the rules of the folders above the root, from the top of its repository down."""
    for depth, folder in enumerate([root, *root.parents]):
        if (folder / ".git").exists():
            return [rule for above in reversed(root.parents[:depth]) for rule in rules_in(above)]
    return []


def rules_in(folder: Path) -> Rules:
    try:
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    except OSError:
        return []
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        with contextlib.suppress(ValueError):  # Git, too, skips a pattern that it cannot read.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [(folder, GitIgnoreSpec(patterns))]


def is_ignored(path: Path, suffix: str, rules: Rules) -> bool:
    """`suffix` is a slash for a folder. The innermost `.gitignore` with a matching pattern decides."""
    verdicts = (spec.check_file(f"{path.relative_to(folder)}{suffix}").include for folder, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
