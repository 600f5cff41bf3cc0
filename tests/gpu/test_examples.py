"""The examples on our engines: one launch trains, and one generates."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from example_support import (
    EXAMPLES,
    check_half_precision,
    check_losses,
    check_multihost,
    check_same_tokens,
    launch_worker,
    write_random_checkpoint,
)
from launching import launch
from op_support import described_calls

pytestmark = pytest.mark.usefixtures("show_figures")


@pytest.fixture
def show_figures(capsys, show):
    yield
    show(capsys.readouterr().out)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """Both at once: generation spends most of its time on the host, importing and compiling."""
    folder = write_random_checkpoint(tmp_path_factory.mktemp("llama"))
    with ThreadPoolExecutor() as pool:
        start = functools.partial(pool.submit, launch_worker, gpu=True, timeout_s=240, check=False)
        return (
            start("training_worker.py", 4, 200),
            start("generate_worker.py", 3, folder, "float32", "bfloat16", "float16", "host"),
        )


@pytest.fixture
def training(launches):
    return launches[0].result()


@pytest.fixture
def generation(launches):
    return launches[1].result()


def test_200_steps_on_a_2x2_mesh_stay_within_1_percent_of_the_stock_layers(training):
    print(dict(training.results("seconds")[0]))
    ours, stock = training.results("ours"), training.results("stock")[0]
    assert all(ours) and stock, training.output
    assert ours[0][0]["engines"] == ["fused"] * 4 and len(ours[0][0]["losses"]) == 200
    check_losses(ours[0][0]["losses"], stock[0])


@pytest.mark.long
@pytest.mark.xdist_group("fp8_training")
def test_200_steps_with_each_fp8_recipe_stay_within_3_percent_of_bfloat16():
    recipes = "tensor", "row", "block"
    done = launch_worker("training_worker.py", 2, 200, *recipes, gpu=True, timeout_s=240)
    (found,), (stock,) = done.results("quantized")[0], done.results("stock")[0]
    for recipe in recipes:
        run = found[recipe]
        assert (run["engines"], run["dtypes"]) == (["fused"] * 4, ["float8_e4m3fn"])
        difference = np.abs(np.divide(run["losses"], stock) - 1).max()
        print(f"{recipe}: loss {run['losses'][-1]:.3f}, within {difference:.2%} of bfloat16's")
        assert len(stock) == 200 and difference <= 0.03


@pytest.mark.long
@pytest.mark.parametrize("split", ["features", "experts"])
def test_200_steps_of_experts_on_the_fused_engine_stay_within_1_percent_of_plain_jax(
    split, tmp_path
):
    env = {"JAX_DUMP_IR_TO": tmp_path}
    run = launch(EXAMPLES / "train_moe.py", 2, "--split", split, gpu=True, env=env, timeout_s=120)
    print(printed := run.stdout[0])
    calls = [call for path in tmp_path.glob("*.mlir") for call in described_calls(path.read_text())]
    assert {(call[0], call[1]["kind"]) for call in calls} == {
        ("fused", kind) for kind in ("dispatch", "combine", "tokens_by_rows", "rows_by_tokens")
    }
    assert 0 < float(re.search(r"largest difference ([\d.]+)%", printed)[1]) < 1


def test_multihost_with_4_processes(training):
    printed = training.results("several_hosts")
    assert all(printed), training.output
    check_multihost(printed[0][0], 4, "fused")


def test_generate_gives_the_tokens_of_transformers(generation):
    check_same_tokens(generation)
    first = generation.results("float32")[0][0]
    engines = [engine for collective, engine in first["prefill"] + first["decode"] if collective]
    assert engines == ["pipelined"] * 6, first


def test_generate_gives_the_same_tokens_through_host_memory(generation):
    peer, host = (generation.results(name)[0] for name in ("float32", "host"))
    assert host[0]["link"] == "host" != peer[0]["link"]
    assert [answer["tokens"] for answer in host] == [answer["expected"] for answer in peer]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_generate_decodes_on_the_fused_all_reduce(generation, dtype):
    check_half_precision(generation, dtype)
    steps = generation.results(dtype)[0][0]["steps"]
    assert any(each[:2] == ["residual", "norm"] and "gated silu" in each[-1] for each in steps), (
        steps
    )


AUTOTUNED = "--xla_gpu_autotune_level=4 --xla_gpu_shard_autotuning=true"


@pytest.mark.xdist_group("quickstart")
@pytest.mark.parametrize(
    "flags",
    [None, pytest.param(AUTOTUNED, marks=pytest.mark.long)],
    ids=["as-launched", "autotuned"],
)
def test_the_quickstart_runs_on_the_fused_engine(flags, gpu_count):
    printed = launch(EXAMPLES / "quickstart.py", 2, gpu=True, env={"XLA_FLAGS": flags}).stdout[0]
    assert ("sharing a GPU" in printed) == (gpu_count == 1)
    assert re.findall(r"over 'tp' \(size 2\).*?: (\w+) \(", printed) == ["fused"] * 4
