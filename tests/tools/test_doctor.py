"""`jax-overlap doctor`, with no GPU and on the CUDA double."""

import json
from pathlib import Path

import psutil
import pytest

import cuda_double
from jax_overlap._base import extension
from jax_overlap._doctor import checks, children
from jax_overlap._launch import placement
from jax_overlap.cli import main
from launching import worker_environment


def report_of(capsys, *arguments):
    status = main(["doctor", "--json", *arguments])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["healthy"] else 1)
    return report, {f["check"]: f["detail"] for f in report["findings"] if f["status"] == "fault"}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


@pytest.fixture
def two_cards(monkeypatch):
    if extension.missing():
        pytest.skip("this is a build without CUDA")
    monkeypatch.setenv("CUDA_DOUBLE", str(cuda_double.build()))
    monkeypatch.setenv("PYTHONPATH", worker_environment()["PYTHONPATH"])
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.setattr(placement, "find_gpus", lambda: placement.Gpus(2))
    monkeypatch.setattr(
        children, "COMMAND", [str(Path(__file__).parents[1] / "peers/doctor_child.py")]
    )


def test_no_gpu_is_no_fault(no_gpu, capsys):
    report, faults = report_of(capsys)
    assert not faults and report["engines"] == ["xla"] and "jaxlib" in report["versions"]
    assert main(["doctor"]) == 0
    assert "JAX_PLATFORMS is cpu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("versions", "phrase"),
    [({"jax": "0.9.0"}, "is not supported"), ({"jax-cuda13-plugin": "0.4.1"}, "does not fit")],
)
def test_versions_that_do_not_fit_are_a_fault(no_gpu, monkeypatch, capsys, versions, phrase):
    versions = checks.installed_versions() | versions
    monkeypatch.setattr(checks, "installed_versions", lambda: versions)
    assert phrase in report_of(capsys)[1]["versions"]


def test_a_gpu_that_jax_cannot_use_is_a_fault(monkeypatch, capsys):
    monkeypatch.setattr(placement, "find_gpus", lambda: placement.Gpus(0, "JAX has no CUDA plugin"))
    assert report_of(capsys)[1] == {"gpus": "JAX has no CUDA plugin"}


def test_a_healthy_machine_shows_its_matrix(two_cards, capsys):
    status = main(["doctor"])
    text = capsys.readouterr().out
    assert status == 0 and "4 of 4 proven" in text and text.count("came out exact") == 3, text
    assert "at the speed of nvlink" in text and "one process with all GPUs gets the same" in text
    rows = [line.split() for line in text.splitlines()[-2:]]
    assert [row[1::2] for row in rows] == [["self", "nvlink"], ["nvlink", "self"]]


def test_a_machine_without_peer_access_is_healthy_on_the_host_transport(
    two_cards, monkeypatch, capsys
):
    monkeypatch.setenv("LINK", "none")
    report, faults = report_of(capsys)
    assert not faults and (report["transport"], report["engines"]) == ("host", ["pipelined", "xla"])
    assert "threads" in {finding["check"] for finding in report["findings"]}


def test_a_silent_link_and_a_hanging_nccl_are_found(two_cards, monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "lost_stores")
    run, before = children.run, set(psutil.Process().children(recursive=True))

    def impatient(trial, processes, timeout_s, **variables):
        return run(
            trial, processes, 1 if (trial, variables) == ("nccl", {}) else timeout_s, **variables
        )

    monkeypatch.setattr(children, "run", impatient)
    report, faults = report_of(capsys)
    assert [link["proven"] for link in report["links"]] == [True, False, False, True]
    assert "advertised but does not work" in faults["links"] and "stores from" in faults["fused"]
    assert "did not finish in 1 s; it works with NCCL_P2P_DISABLE=1" in faults["xla"]
    assert set(psutil.Process().children(recursive=True)) <= before
