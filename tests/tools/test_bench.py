"""`jax-overlap bench` and the scripts in benchmarks/, on a stand-in for the GPU."""

import itertools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from bench_double import (
    CALL_US,
    COPY_US,
    DOT_US,
    HIDDEN_US,
    QUICK,
    Double,
    bench,
    element_index,
    script,
    trace,
)
from jax_overlap import cli
from jax_overlap._measure.results import Row, Timing, read_records, read_traces
from jax_overlap._measure.shapes_file import read_shapes
from jax_overlap.bench import timeline

SHAPES = """name,collective,ranks,m,n,k,class
up,all_gather,4,20,24,16,big
down,reduce_scatter,3,30,72,16,big
wide,all_reduce,4,37,136,8,small
decode,all_reduce,4,2,64,8,small
odd,all_gather,2,4,8,12,small
"""


@pytest.fixture
def double(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("shapes.csv").write_text(SHAPES)
    return Double(monkeypatch)


def test_every_collective_on_every_link(double, capsys):
    status, rows = bench("--link", "all", "--backward")
    printed = capsys.readouterr().out

    assert status == 1 and double.closed
    assert {row["name"]: row["error"] for row in rows if row["error"]} == {
        "odd": "K must be a multiple of 8"
    }
    timed = {(r["name"], r["link"], r["variant"]): r for r in rows if not r["error"]}
    assert len(timed) == 4 * 3 * 2
    for (_, link, _), row in timed.items():
        link_us = COPY_US.get(link, row["link_bytes"] / 340e3)
        assert (row["dot_us"], row["measured_us"]) == (DOT_US, CALL_US[link])
        assert row["link_us"] == pytest.approx(link_us)
        assert row["sequence_us"] == pytest.approx(DOT_US + link_us)
    row = timed["down", "pcie", "forward"]
    assert (row["floor_us"], row["over_dot"], row["over_floor"]) == (200, 2.3, 1.15)
    assert row["hidden"] == pytest.approx(0.7)
    assert {name: row["bytes_moved"] for (name, _, _), row in timed.items()} == {
        "up": 15 * 16 * 2,
        "down": 20 * 72 * 2,
        "wide": 37 * 136 * 2 * 3 // 2,
        "decode": 2 * (3 * 2 * 64 * 2),
    }
    assert timed["decode", "pcie", "forward"]["hidden"] is None
    kept = [timed["up", "card", form]["output_bytes"] for form in ("forward", "backward")]
    assert kept[1] - kept[0] >= 20 * 16 * 2
    for words in ("no link is NVLink", "pcie, big", "Backward form", "FAILED odd (card"):
        assert words in printed


def test_auto_is_timed_beside_the_engine_that_it_chooses(double, capsys):
    status, rows = bench("--only", "big", "--link", "card", "--engine", "fused,auto")
    assert status == 0
    assert [(row["engine"], row["measured_us"]) for row in rows[:2]] == [
        ("fused", CALL_US["card"]),
        ("auto", CALL_US["card"]),
    ]
    assert "auto, card, big" in capsys.readouterr().out


def test_the_hidden_form_is_checked_and_timed_beside_the_token_form(double, capsys):
    Path("shapes.csv").write_text(SHAPES + "uneven,all_gather,3,6,8,16,small\n")
    status, rows = bench("--only", "big,wide,uneven", "--link", "card", "--hidden")
    assert status == 1
    hidden = {r["name"]: r["error"] or r["measured_us"] for r in rows if r["variant"] == "hidden"}
    assert hidden == {
        "up": CALL_US["card"] + HIDDEN_US,
        "down": CALL_US["card"] + HIDDEN_US,
        "uneven": "the ranks cannot split the hidden dimension",
    }
    assert not any(row["error"] for row in rows if row["variant"] == "forward")
    assert "class big fused 1.100" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("scales", ["tensor", "row", "block"])
@pytest.mark.slow
def test_fp8_is_checked_and_timed_beside_xlas_fp8_matmul(double, capsys, scales):
    Path("shapes.csv").write_text(SHAPES + "deep,all_gather,2,8,144+16,272,big\n")
    flags = "--only", "big,wide,decode", "--link", "card", "--dtype", "float8_e4m3fn"
    status, rows = bench(*flags, "--scales", scales)
    assert status == 0 and {(r["scales"], r["dot_us"]) for r in rows} == {(scales, DOT_US)}
    assert [row["link_bytes"] for row in rows[:2]] == [15 * 16, 20 * 72 * 2]
    assert f"with scales by {scales}" in capsys.readouterr().out
    double.tamper = spoil_result
    assert all("wrong result" in row["error"] for row in bench(*flags, "--scales", scales)[1])


def test_a_wrong_column_of_a_hidden_partial_product_is_seen(double):
    def tamper(double, results):
        if results[0].shape[1] == 30:
            double.workspace[element_index(30, 72, owners=3)[4, 50]] += 1

    double.tamper = tamper
    _, (token, hidden) = bench("--only", "down", "--link", "card", "--hidden")
    assert not token["error"]
    assert "in 1 rows of 4..4, 1 columns of 50..50" in hidden["error"]


def test_the_paced_rate_reaches_the_rig_and_the_file_and_older_files_read_as_370(double, capsys):
    _, (row,) = bench("--only", "up", "--link", "paced", "--paced-gb-s", "50")
    assert double.ns_per_byte == 1 / 50 and row["link_us"] == pytest.approx(row["link_bytes"] / 5e4)
    assert row.pop("paced_gb_s") == 50 and "link of 50 GB/s" in capsys.readouterr().out
    Path("old.json").write_text(json.dumps([row]))
    assert read_records(Path("old.json"), [Row])[0].paced_gb_s == 370


def test_under_load_a_program_runs_for_the_time_given(double, capsys):
    calls = itertools.count()
    double.tamper = lambda double, results: next(calls)
    _, (row,) = bench("--only", "up", "--link", "card", "--load-s", "0.01")
    assert (row["measured_us"], row["load_s"]) == (CALL_US["card"], 0.01)
    assert 1 <= next(calls) * CALL_US["card"] / 1e4 <= 1.3
    assert "under 0.01 s of its own load" in capsys.readouterr().out


def test_the_summary_gives_each_class_and_selection_its_means(double, capsys):
    _, (row,) = bench("--only", "up", "--link", "card")
    figures = {"decode-a": (10, 14), "decode-b": (20, 45), "cube": (1, 100)}
    saved = [
        row
        | {"name": name, "category": "latency", "dot_us": dot, "link_us": 5, "measured_us": us}
        | {"over_dot": us / dot, "over_floor": us / max(dot, 5)}
        for name, (dot, us) in figures.items()
    ]
    Path("saved.json").write_text(json.dumps(saved))
    assert cli.main(["bench", "--from-json", "saved.json"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "card, latency 3 6.804 100.000 3.979 20.000 +42.7 +99.0 +37.7 +94.0" in printed
    assert "card, decode-* 2 1.775 2.250 1.775 2.250 +14.5 +25.0 +9.5 +20.0" in printed


def test_drawn_shapes_fill_each_class_by_the_rules_that_the_built_in_ones_obey(tmp_path, capsys):
    draw = script("draw_shapes")
    draw.main(["7", "--count", "4"])
    (tmp_path / "drawn.csv").write_text(capsys.readouterr().out)
    drawn = read_shapes(tmp_path / "drawn.csv")
    real = [shape for shape in read_shapes() if shape.category != "ratio"]
    assert sorted(s.category for s in drawn) == sorted([*{s.category for s in real}] * 4)
    assert [s.name for s in drawn + real if draw.classify(s) != s.category] == []


def test_the_beside_script_times_each_program_with_and_without_the_other_kernel(double):
    beside, crowd = script("beside"), mock.Mock()
    beside.extension.rig().Crowd = lambda device: crowd
    shape = read_shapes(Path("shapes.csv"))[0]
    mirror = beside.Mirror(shape.ranks, 1 << 16, timeout_s=1.0)
    double.use(on_host=False, ns_per_byte=0, latency_ns=0)
    us = beside.measure(mirror, shape, sms=16, rounds=1)
    assert set(us) == {(name, held) for name in ("ours", "dot") for held in (False, True)}
    assert us["ours", True] == CALL_US["card"]
    crowd.hold.assert_called_with(16)


def spoil_result(double, results):
    results[0][0, -1, 5] += 1


def spoil_gathered(double, results):
    results[1][0, 7, 3] = np.nan


def spoil_offer(double, results):
    double.workspace[element_index(30, 72)[29, 70]] = np.nan


def spoil_sum(double, results):
    double.workspace[element_index(37, 136)[1, 130]] += 1


@pytest.mark.parametrize(
    ("name", "tamper", "message"),
    [
        ("up", spoil_gathered, "wrong gathered x: 1 elements (1 NaN) in 1 rows of 7..7"),
        ("down", spoil_offer, "wrong partial product: 1 elements (1 NaN) in 1 rows of 29..29"),
        ("wide", spoil_sum, "wrong workspace: 1 elements (0 NaN) in 1 rows of 1..1"),
        ("up", spoil_result, "wrong result: 1 elements (0 NaN) in 1 rows of 19..19"),
        ("down", spoil_result, "wrong result: 1 elements (0 NaN) in 1 rows of 9..9"),
        ("wide", spoil_result, "wrong result: 1 elements (0 NaN) in 1 rows of 36..36"),
        ("decode", spoil_result, "wrong result: 1 elements (0 NaN) in 1 rows of 1..1"),
    ],
)
def test_a_wrong_result_is_not_timed(double, name, tamper, message):
    double.tamper = tamper
    backward = ["--backward"] if tamper is spoil_gathered else []
    status, rows = bench("--only", name, "--link", "card", *backward)
    assert status == 1
    assert message in rows[-1]["error"]
    assert rows[-1]["measured_us"] is None


def test_a_fault_on_one_link_leaves_the_others(double):
    def tamper(double, results):
        if double.link == "pcie":
            double.fault_text = "rank 2 was silent"

    double.tamper = tamper
    status, rows = bench("--only", "up", "--link", "pcie,card")
    assert status == 1
    assert [(row["error"], row["measured_us"]) for row in rows] == [
        ("rank 2 was silent", None),
        (None, CALL_US["card"]),
    ]


def test_a_fault_during_timing_voids_the_shape_and_the_run_goes_on(double):
    calls = itertools.count()

    def tamper(double, results):
        if next(calls) == 5:
            double.fault_text = "rank 1 was silent"

    double.tamper = tamper
    _, rows = bench("--only", "big", "--link", "card")
    assert "faulted while it was timed: rank 1 was silent" in rows[0]["error"]
    assert rows[1]["measured_us"] == CALL_US["card"]


def test_a_late_host_is_reported(double, capsys):
    double.host_ahead = lambda: False
    _, (row,) = bench("--only", "up", "--link", "card")
    assert row["host_late"] == ["dot", "link", "sequence", "measured"]
    assert "The host was not ahead" in capsys.readouterr().out


def test_a_few_late_samples_are_dropped():
    timing = Timing.of([(10, True), (90, False), (12, True), (14, True)])
    assert (timing.us, timing.host_late) == (12, False)
    assert timing.spread == pytest.approx(2 / 12)


def test_pictures_are_drawn_again_from_saved_files(double, capsys):
    pictures = ["--plot", "a.png", "--timeline", "b.png"]
    assert bench("--only", "up", "--link", "card,pcie", "--traces", "t.npz", *pictures)[0] == 0
    table = capsys.readouterr().out
    traces = read_traces(Path("t.npz"))
    assert [key[:3] for key in traces] == [("up", "forward", "card"), ("up", "forward", "pcie")]
    np.testing.assert_array_equal(next(iter(traces.values())), trace()[:7])

    saved = ["--from-json", "rows.json", "--from-traces", "t.npz"]
    assert cli.main(["bench", *saved, "--plot", "c.png", "--timeline", "d.png"]) == 0
    assert capsys.readouterr().out == table
    assert Path("c.png").read_bytes() == Path("a.png").read_bytes()
    assert Path("d.png").read_bytes() == Path("b.png").read_bytes()


def test_the_timeline_keeps_nanoseconds_and_mends_unwritten_times():
    events = trace()[:2]
    events[0, 3] = events[1, 2] = 0
    events[1, 4] += 1
    assert timeline._microseconds(events).tolist() == [[0, 0, 10], [3, 3, 11.001]]


def test_several_devices_run_real_ranks(double):
    status, rows = bench("--only", "up,down,wide", "--engine", "xla")
    assert status == 1
    assert [(row["link"], row["engine"]) for row in rows] == [("gpus", "xla")] * 3
    assert [row["error"] for row in rows[::2]] == [None, None]
    assert "ranks=3 does not divide the 8 GPUs" in rows[1]["error"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "the benchmark times an NVIDIA GPU|has no CUDA kernels"),
        (["--scales", "row"], "--scales is for FP8 operands, not bfloat16; add --dtype"),
        (["--only", "gpt4"], "no shape has the name or class 'gpt4'"),
        (["--link", "nvlink"], "--link is 'nvlink'; choose from card, pcie, paced"),
        (["--link", "host,card"], "--link host takes a run of its own"),
        (["--plot", "speed.txt"], "end its name in .png"),
        (["--json", "absent/rows.json"], "cannot write absent/rows.json"),
        (["--shapes", "absent.csv"], "cannot read the shapes file absent.csv"),
        (["--from-json", "absent.json"], "cannot read results from absent.json"),
    ],
)
def test_a_bad_request_is_named(flags, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["bench", *flags]) == 2
    error = capsys.readouterr().err
    assert any(words in error for words in message.split("|"))


def test_sweep_times_each_override_beside_the_planner(double, capsys):
    Path("plan.json").write_text('{"decode": [{"hop_bytes": -1}]}')
    flags = ["--shapes", "shapes.csv", "--plan", "plan.json", "--json", "rows.json", *QUICK]
    assert script("sweep").main([*flags, "--link", "paced", "up: movers=0/5,backward"]) == 0
    rows = json.loads(Path("rows.json").read_text())
    assert [(row["name"], row["variant"], row["measured_us"]) for row in rows] == [
        ("up", "forward", 120),
        ("up", "backward", 120),
        ("up", "backward,movers=5", 125),
        ("decode", "forward", 120),
        ("decode", "hop_bytes=-1", 120),
    ]
    assert [row["bytes_moved"] for row in rows[3:]] == [1536, 384]
    assert "1.250" in capsys.readouterr().out


def test_scaling_fails_when_time_grows_faster_than_rows(double, capsys):
    def tamper(double, results):
        if results[0].shape[1] == 200:
            double.clock_us += 10 * CALL_US["card"]

    double.tamper = tamper
    assert script("scaling").main(["--shapes", "shapes.csv", "--only", "up", *QUICK]) == 1
    line = capsys.readouterr().out.splitlines()[-1].split()
    assert (line[4], line[-1]) == ("11.000", "NO")
