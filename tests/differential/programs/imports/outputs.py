"""Prepares its files as it is imported."""

import logging
import os
import shutil
import uuid
from pathlib import Path

shutil.rmtree("out", ignore_errors=True)
os.makedirs("out")
Path("table.csv").write_text("step\n")
log = logging.getLogger("outputs")
log.addHandler(logging.FileHandler("outputs.log", "w"))
log.propagate = False
RUN = f"runs/1-{uuid.uuid4().hex}"
os.makedirs(RUN)
MODE = os.environ.get("MODE", "first")


def save(step):
    Path("out", str(step)).touch()
    Path(RUN, str(step)).touch()
    with open("table.csv", "a") as table:
        print(step, file=table)
    log.error("saved %s in mode %s", step, MODE)
