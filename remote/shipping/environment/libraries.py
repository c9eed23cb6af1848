"""The global settings of well-known libraries that affect a program's results, such as torch's default dtype.

No library is imported for this. An actor applies a library's settings when, and if, it imports the library.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import warnings
from typing import Any

from remote.calls.pickling import definitions, values

_TORCH_SWITCHES = (
    ("backends.cudnn", "deterministic"),
    ("backends.cudnn", "benchmark"),
    ("backends.cudnn", "enabled"),
    ("backends.cudnn", "allow_tf32"),
    ("utils.deterministic", "fill_uninitialized_memory"),
)


def loaded(name: str) -> Any:
    """Return a library, or None unless its import has finished."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def switches() -> dict[str, Any]:
    """Return the settings of each library that is imported, as plain values."""
    found: dict[str, Any] = {}
    if numpy := loaded("numpy"):
        found["numpy"] = _numpy_switches(numpy)
    if torch := loaded("torch"):
        found["torch"] = _torch_switches(torch)
    if sklearn := loaded("sklearn"):
        found["sklearn"] = sklearn.get_config()
    if decimal := loaded("decimal"):
        found["decimal"] = decimal.getcontext().prec, decimal.getcontext().rounding
    return found


def environments() -> list[Any]:
    """Return the environments that the program has registered with Gymnasium, with entry points as text if possible."""
    gymnasium = loaded("gymnasium")
    specs = [copy.copy(spec) for spec in gymnasium.registry.values()] if gymnasium else []
    for spec in specs:
        if definitions.is_importable(spec.entry_point) and "." not in spec.entry_point.__qualname__:
            spec.entry_point = f"{spec.entry_point.__module__}:{spec.entry_point.__qualname__}"
    return [spec for spec in specs if not _is_builtin_environment(spec)]


def register_environments(specs: values.Payload, gymnasium: Any) -> None:
    for spec in values.load(*specs):
        gymnasium.registry.setdefault(spec.id, spec)
    # The module that registered an environment in the client registers it again if the actor imports that module.
    warnings.filterwarnings("ignore", ".*Overriding environment")


def _is_builtin_environment(spec: Any) -> bool:
    return str(spec.entry_point).startswith("gymnasium.") and spec.id in _builtin_ids()


@functools.cache
def _builtin_ids() -> set[str]:
    """Find Gymnasium's own ids in its source, since a script may register one of Gymnasium's classes under a new id."""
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
    # Older releases of torch lack some switches, and newer ones refuse the old TF32 switches after use of the new ones.
    with contextlib.suppress(RuntimeError):
        found["matmul"] = torch.get_float32_matmul_precision()
    for module, name in _TORCH_SWITCHES:
        with contextlib.suppress(AttributeError, KeyError, RuntimeError):
            found[f"{module}.{name}"] = getattr(sys.modules[f"torch.{module}"], name)
    return found


def apply_switches(library: str, state: Any, module: Any) -> None:
    if library == "numpy":
        (errors, printing), (present_errors, present_printing) = state, _numpy_switches(module)
        if errors != present_errors:
            module.seterr(**errors)
        if printing != present_printing:
            module.set_printoptions(**printing)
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
