"""Python and C++ each list a call's fields, the knobs and the limits once. The lists must agree."""

import dataclasses

import pytest

from jax_overlap._base import extension, limits
from jax_overlap._base.state import CallShape
from jax_overlap._engines import registry
from jax_overlap._engines.kinds import COLLECTIVES, KINDS
from jax_overlap._engines.problem import Format, Problem
from jax_overlap._engines.scaling import FP8, SCALINGS

pytestmark = pytest.mark.skipif(bool(extension.missing()), reason="this is a build without CUDA")

PROBLEM = Problem.from_shape(CallShape("all_reduce", "bfloat16", False, 4, 16, 64, 64))
ENGINES = pytest.mark.parametrize("engine", registry.ON_PEERS.values(), ids=registry.ON_PEERS)


def test_both_languages_list_the_same_knobs():
    assert sorted(registry.KNOBS) == sorted(extension.load().KNOBS)


def test_both_languages_state_the_same_limits():
    stated = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert stated == extension.load().LIMITS


def test_both_languages_know_the_same_engines_and_collectives():
    assert list(registry.ON_PEERS) == list(extension.load().ENGINES)
    assert {*registry.FFI_TARGETS, "jax_overlap_gate"} == set(extension.load().handlers())
    assert list(KINDS) == extension.load().KINDS
    assert list(SCALINGS) == extension.load().SCALINGS


@ENGINES
def test_an_engine_takes_the_same_dtypes_in_both(engine):
    def takes(dtype):
        return not engine.call_refusal(Problem.from_shape(PROBLEM.shape._replace(dtype=dtype)))

    assert tuple(filter(takes, extension.load().DTYPES)) == (*engine.dtypes, *FP8)


@ENGINES
def test_an_engines_candidates_use_only_its_own_knobs(engine):
    for collective in COLLECTIVES:
        for m in (16, 4096):
            problem = Problem.from_shape(PROBLEM.shape._replace(collective=collective, m=m))
            first, *others = engine.candidates(problem, "nvlink")
            assert first == {} and others
            assert {knob for tuning in others for knob in tuning} <= set(engine.knobs)


@ENGINES
def test_a_knob_reaches_the_engine_by_its_name(engine):
    assert engine.needs(PROBLEM).one_hop and not engine.needs(PROBLEM, {"hop_bytes": -1}).one_hop
    with pytest.raises(ValueError, match="a knob that this version lacks"):
        engine.needs(PROBLEM, {"leaps": 1})


@pytest.mark.parametrize("name", PROBLEM.attributes())
def test_each_field_is_required_by_its_name(name):
    attributes = PROBLEM.attributes()
    del attributes[name]
    with pytest.raises(ValueError, match=f"no attribute {name} "):
        extension.load().ENGINES["fused"].refusal(attributes)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"scale": 1}, "an attribute that this version lacks"), ({"w_dtype": "int4"}, "unknown w_")],
)
def test_what_the_native_code_lacks_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        extension.load().ENGINES["fused"].refusal(PROBLEM.attributes() | change)


@ENGINES
@pytest.mark.parametrize("array", ["x", "w", "out"])
def test_no_array_is_taken_for_another_ones_dtype(engine, array):
    mixed = dataclasses.replace(PROBLEM, **{array: Format("float16")})
    assert "of one dtype" in engine.call_refusal(mixed)
