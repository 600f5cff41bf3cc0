"""Our engines' numbers, across processes. One launch serves all cases of a rank count.

Select with `-k`, as in `-k "2-ranks and (options or accuracy)"`: only those cases are launched.
"""

import pytest

from gpu import numbers_experts, numbers_forms, numbers_fp8  # noqa: F401 (register their cases)
from gpu.numbers_cases import cases_for
from numbers_report import run_worker


def marks(ranks, case):
    """On a shared GPU each wait costs a turn of every process, and a pipelined call has several."""
    slow = not case.startswith("fused-") and ranks > 3
    slow |= case.endswith("command_buffers") and (ranks, case) != (2, "fused-command_buffers")
    slow |= "experts" in case and ranks > 2
    return [pytest.mark.long] * slow


PARAMETERS = [
    pytest.param(ranks, case, id=f"{ranks}-ranks-{case}", marks=marks(ranks, case))
    for ranks in (2, 3, 4, 8)
    for case in cases_for(ranks)
]

# With one connection, all of a process's streams share one queue on the GPU.
ENVIRONMENTS = {3: {"CUDA_DEVICE_MAX_CONNECTIONS": 1}}
SECONDS_PER_CASE = 20


@pytest.fixture(scope="module")
def reports():
    return {}


@pytest.mark.parametrize(("ranks", "case"), PARAMETERS)
def test_numbers(ranks, case, reports, request, capsys):
    if ranks not in reports:
        items = [item for item in request.session.items if item.parent is request.node.parent]
        selected = [item.callspec.params for item in items]
        cases = [params["case"] for params in selected if params["ranks"] == ranks]
        reports[ranks] = run_worker(
            ranks,
            cases,
            gpu=True,
            timeout_s=min(30 + SECONDS_PER_CASE * len(cases), 240),
            env=ENVIRONMENTS.get(ranks),
        )
        with capsys.disabled():
            print(f"\n{reports[ranks].summary()}", flush=True)
    reports[ranks].check(case)
