"""Starts MaxText with no cloud, no data set and no checkpoints, so that nothing is contacted."""

from __future__ import annotations

import argparse
import importlib.abc
import importlib.machinery
import os
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

LAYOUTS = ("ici_tensor_sequence_parallelism", "ici_tensor_parallelism")
EXPERT_LAYOUT = "ici_expert_parallelism"
_SETTINGS = """
    model_name=llama3-8b attention=dot_product hardware=gpu dataset_type=synthetic
    skip_jax_distributed_system=true enable_checkpointing=false enable_goodput_recording=false
    monitor_goodput=false enable_tensorboard=false log_config=false run_name=offline jax_cache_dir=
    megablox=false
"""
# MaxText imports these for the cloud, for data, for checkpoints and for other kernels.
_UNUSED = """
    google.cloud pathwaysutils grain tiktoken sentencepiece drjax tokamax sympy
    maxtext.checkpoint_conversion orbax huggingface_hub tokenizers transformers
    torch triton
"""


class Blank(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives blank modules in the place of `unused` ones, so that they need not be installed."""

    def __init__(self, unused: str) -> None:
        self._unused = unused.split()

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if any(f"{name}.".startswith(f"{unused}.") for unused in self._unused):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        module.__getattr__ = _attribute  # type: ignore[method-assign]


class _Anything(mock.MagicMock):
    """MaxText may derive a class from it, too."""

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        return ()


def _attribute(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {"__init__": lambda *_, **__: None}) if name[0].isupper() else _Anything()


def prepare(parser: argparse.ArgumentParser) -> None:
    """Comes before any import of MaxText."""
    import jax

    if jax.__version_info__ < (0, 11):
        parser.error("rewrite=True needs JAX 0.11; run `make clean`, and pass PYTHON=python3.12")
    cut_off()


def cut_off() -> None:
    """It does not import JAX, so that an interpreter can call it as it starts."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    sys.meta_path.insert(0, Blank(_UNUSED))


def arguments(*settings: str) -> list[str]:
    """MaxText's command line for its Llama 3. Of two settings with one name, the later counts."""
    import maxtext

    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    by_name = {each.partition("=")[0]: each for each in (*_SETTINGS.split(), *settings)}
    return ["", str(base), *by_name.values()]


def axis_of(layout: str) -> str:
    return layout.removeprefix("ici_").removesuffix("_parallelism")
