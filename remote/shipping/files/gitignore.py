"""What git ignores, read from the `.gitignore` files themselves, since a project need not be a repository."""

from __future__ import annotations

from pathlib import Path
from typing import Any

Rules = list[tuple[Path, Any]]


def rules_above(root: Path) -> Rules:
    """Those of the folders between the root and the top of its repository."""
    above = next((root.parents[: n + 1] for n, folder in enumerate(root.parents) if (folder / ".git").exists()), ())
    return [] if (root / ".git").exists() else [rule for folder in reversed(above) for rule in rules_in(folder)]


def rules_in(folder: Path) -> Rules:
    try:
        lines = (folder / ".gitignore").read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    except OSError:
        return []
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []
    for line in lines:
        try:
            patterns += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:  # git, too, passes over a pattern that it cannot read
            continue
    return [(folder, GitIgnoreSpec(patterns))]


def is_ignored(path: Path, suffix: str, rules: Rules) -> bool:
    verdicts = (spec.check_file(f"{path.relative_to(folder)}{suffix}").include for folder, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
