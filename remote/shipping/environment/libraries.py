"""The state of well-known libraries that decides a program's results: random seeds, and a few global switches.

No library is imported for this. An actor gets its state when, and if, the actor imports it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from remote.calls.pickling import definitions, values
from remote.shipping import imports

_TORCH_SWITCHES = (
    ("backends.cudnn", "deterministic"),
    ("backends.cudnn", "benchmark"),
    ("backends.cudnn", "enabled"),
    ("backends.cudnn", "allow_tf32"),
    ("utils.deterministic", "fill_uninitialized_memory"),
)


def _loaded(name: str) -> Any:
    """None while it is still being imported."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := _loaded("numpy.random"):
        states["numpy.random"] = numpy_random.get_state(legacy=False)
    if torch := _loaded("torch"):
        states["torch"] = torch.get_rng_state()
    return states


def seeds() -> dict[str, bytes]:
    """A digest of each generator's state, which is not advanced. If the script has not seeded one, that is random."""
    states = _states()
    if "torch" in states:
        states["torch"] = states["torch"].tolist()
    return {name: hashlib.sha256(values.dump_whole(state)).digest() for name, state in states.items()}


class Streams:
    """In an actor. `number` is one that no other actor of the program has, and that is the same in every run."""

    def __init__(self, digests: dict[str, bytes], number: str) -> None:
        self._digests, self._number = digests, number
        self._thread = threading.local()
        for name in ("numpy.random", "torch"):  # a template may have imported them, and each fork would draw alike
            if name not in digests and name in sys.modules:
                self._seed(name, sys.modules[name])
        for name in digests:
            imports.when_imported(name, functools.partial(self._seed, name))

    def _seed(self, name: str, library: Any) -> None:
        digest = self._digests.get(name)
        seed = hashlib.sha256(digest + self._number.encode()).digest() if digest else os.urandom(32)
        if name == "torch":
            library.manual_seed(int.from_bytes(seed[:8], "big") >> 1)
        else:
            library.seed(seed if name == "random" else memoryview(seed).cast("I").tolist())

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        """A module that seeds at import did so once at home. Here it would give every actor the same numbers."""
        if getattr(self._thread, "importing", False):
            yield
            return
        before, self._thread.importing = _states(), True
        try:
            yield
        finally:
            self._thread.importing = False
        for name in _states():
            library = sys.modules[name]
            if name in before:
                restore = {"random": "setstate", "numpy.random": "set_state", "torch": "set_rng_state"}[name]
                getattr(library, restore)(before[name])
            else:
                self._seed(name, library)


def switches() -> dict[str, Any]:
    """Only plain values, by library."""
    found: dict[str, Any] = {}
    if numpy := _loaded("numpy"):
        found["numpy"] = _numpy_switches(numpy)
    if torch := _loaded("torch"):
        found["torch"] = _torch_switches(torch)
    if sklearn := _loaded("sklearn"):
        found["sklearn"] = sklearn.get_config()
    if decimal := _loaded("decimal"):
        found["decimal"] = decimal.getcontext().prec, decimal.getcontext().rounding
    return found


def environments() -> list[Any]:
    """Those that the program has registered with Gymnasium. Where it can be, an entry point is named as text."""
    gymnasium = _loaded("gymnasium")
    specs = [copy.copy(spec) for spec in gymnasium.registry.values()] if gymnasium else []
    for spec in specs:
        if definitions.is_importable(spec.entry_point) and "." not in spec.entry_point.__qualname__:
            spec.entry_point = f"{spec.entry_point.__module__}:{spec.entry_point.__qualname__}"
    return [spec for spec in specs if not _is_builtin_environment(spec)]


def register_environments(gymnasium: Any, specs: list[Any]) -> None:
    for spec in specs:
        gymnasium.registry.setdefault(spec.id, spec)
    # The module that registered one at home does so again if the actor imports it.
    warnings.filterwarnings("ignore", ".*Overriding environment")


def _is_builtin_environment(spec: Any) -> bool:
    return str(spec.entry_point).startswith("gymnasium.") and spec.id in _builtin_ids()


@functools.cache
def _builtin_ids() -> set[str]:
    """A script may register one of Gymnasium's own classes under a new id, so the class does not tell."""
    source = sys.modules["gymnasium.envs"].__loader__.get_source("gymnasium.envs") or ""  # type: ignore[union-attr]
    return {name for name in sys.modules["gymnasium"].registry if f'"{name}"' in source}


def _numpy_switches(numpy: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    printing = numpy.get_printoptions().items()
    return numpy.geterr(), {name: value for name, value in printing if type(value) in (bool, int, str)}


def _torch_switches(torch: Any) -> dict[str, Any]:
    found = {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.get_deterministic_debug_mode(),
    }
    # Older releases lack some, and newer ones refuse the old TF32 switches once the new ones have been used.
    with contextlib.suppress(RuntimeError):
        found["matmul"] = torch.get_float32_matmul_precision()
    for module, name in _TORCH_SWITCHES:
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            found[f"{module}.{name}"] = getattr(sys.modules[f"torch.{module}"], name)
    return found


def apply_switches(library: str, state: Any, module: Any) -> None:
    if library == "numpy":
        for change, wanted, present in zip(
            (module.seterr, module.set_printoptions), state, _numpy_switches(module), strict=True
        ):
            if wanted != present:
                change(**wanted)
    elif library == "sklearn":
        module.set_config(**{name: state[name] for name in state.keys() & module.get_config().keys()})
    elif library == "decimal":
        module.getcontext().prec, module.getcontext().rounding = state
    else:
        _apply_torch_switches(module, state)


def _apply_torch_switches(torch: Any, wanted: dict[str, Any]) -> None:
    present = _torch_switches(torch)
    for name, value in wanted.items():
        if value == present.get(name, value):
            continue
        if name == "dtype":
            torch.set_default_dtype(getattr(torch, value))
        elif name == "deterministic":
            torch.set_deterministic_debug_mode(value)
        elif name == "matmul":
            torch.set_float32_matmul_precision(value)
        else:
            module, _, attribute = name.rpartition(".")
            setattr(sys.modules[f"torch.{module}"], attribute, value)
