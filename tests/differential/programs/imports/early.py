"""Imported, and changed, before `remote` is."""

import os
import time
from pathlib import Path

STEPS = 10 * 10
ROOT = os.path.join("data", "train")
MAPS = Path("data") / "maps"
STARTED = time.time()
OPTIONS = {"seed": os.getpid()}


def show():
    return STEPS, ROOT, MAPS, STARTED, OPTIONS, globals().get("ADDED")
