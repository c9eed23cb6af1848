"""A package outside the script's folder, as in an editable install."""

from importlib import resources
from pathlib import Path


def defaults():
    return resources.files(__name__).joinpath("defaults.txt").read_text()


def note(text):
    (Path(__file__).parent / "note.txt").write_text(text)
