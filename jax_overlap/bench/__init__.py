"""The tables and pictures of `jax-overlap bench`.

The modules that measure are in `_measure`, and can be imported from here too.
"""

import importlib as _importlib
import sys as _sys

_SHARED = (
    "arguments mirror mirror_case native ranks_case reference results session shapes stopwatch"
)

for _name in _SHARED.split():
    _module = _importlib.import_module(f"jax_overlap._measure.{_name}")
    globals()[_name] = _sys.modules[f"{__name__}.{_name}"] = _module
