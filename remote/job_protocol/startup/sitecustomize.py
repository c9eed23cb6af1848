"""Starts counting PyTorch's optimizer steps, and then runs the `sitecustomize` that this one hides, if any."""

import importlib.machinery
import importlib.util
import os
import sys

importlib.import_module("xparl_steps").watch_optimizers()

_here = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _here]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
