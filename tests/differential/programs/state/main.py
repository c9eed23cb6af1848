"""Changes globals, settings and the process's state, in the ways that scripts do."""
# ruff: noqa: E402, I001

import early

early.LIMIT = 20
early.NAMES["b"] = 2

import importlib
import logging
import os
import sys
import warnings
from pathlib import Path

import numpy as np

import remote
import settings
import before
import model
import plugin
import registry
import silent_plugin  # noqa: F401
from settings import CFG, PID

settings.SCALE = 2
import after

RATE = 0.1
SCHEDULE = {"warmup": [1, 2]}
DATA = np.zeros(100_000)
SHARED = [0]
HOLDER = {"shared": SHARED}
UNSET = object()
rng = np.random.default_rng(0)
loaded = None
loads = 0
ready = False


def prepare():
    global ready
    ready = True


def predict():
    global loaded, loads
    if loaded is None:
        loaded, loads = "model", loads + 1
    return loaded, loads, rng.integers(1000)


def look(value=UNSET):
    return RATE, SCHEDULE, DATA.sum(), HOLDER["shared"] is SHARED, SHARED, value is UNSET, Trial.factor, ready


def warn():
    try:
        warnings.warn("loss is nan", stacklevel=1)
    except UserWarning as error:
        return str(error)


def process():
    logging.getLogger("train").debug("hidden")
    logging.getLogger("train").info("epoch %d", 41)
    os.umask(mask := os.umask(0))
    return sys.argv[1:], mask, os.environ.get("SPLIT"), os.environ.get("TRIAL"), np.geterr()["divide"], warn()


@remote.remote_class(n_cpu=0)
class Trial:
    factor = 1

    def run(self, function):
        return function()

    def rate(self):
        return RATE * self.factor, CFG.lr, os.getpid() == PID

    def item(self, number):
        return number * RATE


def start(value):
    global offset
    offset = value


remote.connect(setup=prepare)
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(name)s says %(message)s")
warnings.simplefilter("error", UserWarning)
np.seterr(divide="raise")
os.umask(0o027)
os.environ["SPLIT"] = "valid"
settings.CFG.lr = 0.003
settings.CFG.layers.append(16)
settings.TABLE.update(b=2)
settings.WEIGHTS[1] = 5
settings.Defaults.momentum = 0.5
print(settings.query(), plugin.__name__)

trial = Trial()
print(trial.run(settings.read), trial.run(settings.query), trial.run(before.scale), trial.run(after.scale))
print(trial.run(lambda: (early.LIMIT, early.NAMES, sorted(registry.KNOWN))), trial.run(process))
print([trial.run(predict) for _ in range(3)])
for RATE in (0.2, 0.3):
    SCHEDULE["warmup"].append(RATE)
    DATA[0] += 1
    SHARED[0] += 1
    Trial.factor += 1
    CFG.lr *= 2
    settings.TABLE[RATE] = True
    os.environ["SPLIT"] = f"fold {RATE}"
    print(trial.rate(), trial.run(look), trial.run(settings.read), trial.run(process)[2])

with remote.Executor(2, initializer=start, initargs=(100,), n_cpu=0) as executor:
    futures = []
    for RATE in range(8):
        futures.append(executor.submit(lambda: offset + RATE))  # noqa: B023
    print([future.result() for future in futures], executor.submit(model.width).result())
    Path("model.py").write_text("def width():\n    return 222\n")
    print("edited", executor.submit(model.width).result(), Trial().run(model.width))
    importlib.reload(model)
    print("reloaded", executor.submit(model.width).result(), Trial().run(model.width))
with remote.Pool(Trial, 2, n_cpu=0) as pool:
    for RATE in (2, 3):  # noqa: B007
        print(pool.map("item", range(5)))
