"""Rewritten programs on 4 processes. One launch serves all the tests that are selected."""

from pathlib import Path

import pytest

from example_support import check_losses
from launching import launch
from rewrite_models import MODELS

_WORKER = Path(__file__).with_name("rewrite_worker.py")


def parts(kind, arguments, quick):
    marks = {argument: [pytest.mark.long] * (argument not in quick) for argument in arguments}
    return pytest.mark.parametrize(
        "part", [pytest.param(f"{kind}:{each}", marks=marks[each]) for each in arguments]
    )


@pytest.fixture(scope="module")
def run(request):
    items = [item for item in request.session.items if item.parent is request.node]
    selected = [item.callspec.params["part"] for item in items]
    return launch(_WORKER, 4, *selected, gpu=True, timeout_s=300, check=False)


@pytest.fixture
def found(run, part, show):
    """What each process reports."""
    if part == "model:lora":
        pytest.importorskip("qwix")
    assert all(run.results(part)), run.output
    reports = [each for (each,) in run.results(part)]
    show(str({name: value for name, value in reports[0].items() if type(value) is not list}))
    return reports


@parts("model", MODELS, quick=["einsum", "decoding"])
def test_a_model_is_as_close_to_float32_as_its_stock_program(found):
    for each in found:
        assert each["calls"] > 0 and each["stock"] < 0.1, each
        assert 0 < each["ours"] <= 1.5 * each["stock"], each


@parts("program", range(8), quick=[0, 1])
def test_a_random_program_keeps_its_results(found):
    assert all(each["same"] and each["calls"] > 0 for each in found), found


@parts("stack", ["forward", "gradient"], quick=["forward", "gradient"])
def test_a_scan_over_stacked_bfloat16_weights_keeps_its_results(found):
    assert all(each["same"] and each["calls"] >= 2 for each in found), found


@parts("gated", ["inputs", "nothing"], quick=["inputs"])
def test_a_checkpointed_scan_keeps_its_results_with_stacks_and_guests_in_our_calls(found, part):
    for each in found:
        assert each["same"] and each["guests"] > 0, each
        assert each["stacks"] == 2 * part.endswith("inputs"), each


@parts("ragged", ["rows", "columns"], quick=["rows"])
def test_a_ragged_dot_and_its_gradients_are_exact(found):
    assert all(each["same"] and each["calls"] == 3 for each in found), found


@parts("offload", [0, 2], quick=[0, 2])
def test_state_in_host_memory_stays_there(found, part):
    for each in found:
        assert each["same"] and each["calls"] == int(part[-1]), each
        assert each["kinds"] == ["pinned_host", "device"] and each["layout"] == [1, 0], each


@parts("training", [200], quick=[])
def test_the_stock_llama_trains_within_1_percent(found):
    assert found[0]["calls"] > 0
    check_losses(found[0]["ours"], found[0]["stock"])
