"""Marks the programs that are to be rewritten, and rewrites them when XLA has partitioned them.

The partitioned module does not say which devices it is for, so lowering, which knows, marks it.
The mark is part of the module, and so of the persistent cache's key.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax.extend.xla

from jax_overlap._base import extension
from jax_overlap._base.state import GroupInfo
from jax_overlap._engines import identity, passes
from jax_overlap._engines.choice import FallbackWarning
from jax_overlap._hlo.module import Module
from jax_overlap._rewrite import deferred, rules

MARK = "jax_overlap_rewrite"
_OWN_STREAMS = b"_xla_stream_annotation"

_marked: dict[str, Sequence[GroupInfo]] = {}


def mark_for(groups: Sequence[GroupInfo]) -> str:
    """A digest of all that decides the pass's result. It is the same in every process."""
    _register()
    facts = [
        (dataclasses.replace(group, meshes=frozenset()), sorted(map(repr, group.tuned)))
        for group in groups
    ]
    mark = hashlib.sha256(f"{_own_digest()} {facts}".encode()).hexdigest()[:32]
    _marked[mark] = groups
    return mark


def groups_in(module: Module) -> Sequence[GroupInfo]:
    """Those that a program which this process lowered is marked for."""
    return _marked.get(module.attributes().get(MARK, ""), ())


@functools.cache
def _own_digest() -> str:
    package = Path(__file__).parents[1]
    patterns = "_rewrite/*.py", "_engines/*.py", "_hlo/*.py", "_base/**/*.py"
    sources = sorted(source for pattern in patterns for source in package.glob(pattern))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


@functools.cache
def _register() -> None:
    if not extension.missing():
        extension.register_handlers()
    passes.register()  # Not from within a compilation.
    add = functools.partial(jax.extend.xla.register_hlo_module_transformation, platforms="cuda")
    add(lambda serialized: _safely(run, serialized), name=MARK)
    after = jax.extend.xla.PipelineStage.POST_SCHEDULER
    add(lambda serialized: _safely(_reorder, serialized), name=f"{MARK}_order", stage=after)


def _reorder(serialized: bytes) -> bytes | None:
    if _OWN_STREAMS in serialized:
        return None
    module = Module(serialized)
    return module.serialize() if deferred.bring_forward(module) else None


def _safely(step: Callable[[bytes], bytes | None], serialized: bytes) -> bytes | None:
    """XLA passes it every program of the process. A fault of ours must not fail a compilation."""
    if MARK.encode() not in serialized:
        return None
    try:
        return step(serialized)
    except FallbackWarning:
        raise  # The user made warnings errors.
    except Exception as error:
        message = (
            f"jax_overlap could not rewrite a program, which runs as XLA made it ({error!r}); "
            "report it, with the version of JAX"
        )
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return None


def run(serialized: bytes) -> bytes | None:
    module = Module(serialized)
    groups = groups_in(module)
    if not groups or not rules.holders(module):
        return None
    if module.is_scheduled or b"__cublas$" in serialized:
        raise RuntimeError("this XLA calls the pass after it has chosen its matmuls")
    ban = "the program puts work on streams of its own" * (_OWN_STREAMS in serialized)
    reduces = any(holder == module.entry for holder, _ in module.find("all-reduce"))
    plain = rules.rewrite(module, groups, ban)
    if reduces and not ban:
        other = Module(serialized)
        if (spared_ns := rules.split_tokens(other, groups)) is not None:
            module = other if rules.rewrite(other, groups, ban, spared_ns).beats(plain) else module
    identity.number_calls(module)
    return module.serialize()
