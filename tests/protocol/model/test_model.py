"""Checks the two models exhaustively with Spin, and that the check needs each safeguard."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

FETCHED = Path(__file__).parents[3] / "build/bin/spin"
DEFAULTS = dict(RANKS=2, CLUSTERS=1, CALLS=3, PIECES=1, COMBINES=1, SPARES=0)
DEFAULTS |= dict(MISMATCHES=0, TIMEOUTS=0, WITHOUT="NOTHING")

PULLED_SIZES = [
    dict(PIECES=2, CALLS=4),
    dict(CLUSTERS=2, COMBINES=0),
    dict(CLUSTERS=2, CALLS=1),
    dict(CLUSTERS=2, CALLS=2, COMBINES=0, SPARES=1),
    dict(RANKS=3, PIECES=2),
    dict(MISMATCHES=1, TIMEOUTS=1),
    dict(CLUSTERS=2, CALLS=1, MISMATCHES=1),
    dict(CLUSTERS=2, CALLS=1, TIMEOUTS=1),
    dict(RANKS=3, CALLS=2, MISMATCHES=1, COMBINES=0),
    dict(RANKS=3, CALLS=2, TIMEOUTS=1, COMBINES=0),
]
SERVING_SIZES = [
    dict(CALLS=4),
    dict(CLUSTERS=2),
    dict(RANKS=3),
    dict(MISMATCHES=1, TIMEOUTS=1),
    dict(CLUSTERS=2, CALLS=1, MISMATCHES=1, TIMEOUTS=1),
    dict(RANKS=3, CALLS=2, MISMATCHES=1),
]
SIZES = {"protocol": PULLED_SIZES, "serving": SERVING_SIZES}

DEADLOCK = "invalid end state"
WRONG_WORKSPACE = r"assertion violated.*workspace"
WRONG_INBOX = r"assertion violated.*inbox"
WRONG_SUM = r"assertion violated.*sums"
NUMBERS_FROM_A_MISMATCH = r"assertion violated.*sequence<mismatched_call"

# A safeguard, what happens without it, and what it takes for that to happen.
PULLED_SAFEGUARDS = [
    ("STORER_SIGNATURE_WAIT", WRONG_WORKSPACE, {}),
    ("STAGER_SIGNATURE_WAIT", WRONG_WORKSPACE, {}),
    ("MOVER_SIGNATURE_WAIT", NUMBERS_FROM_A_MISMATCH, dict(MISMATCHES=1)),
    ("STAGED_WAIT", WRONG_WORKSPACE, {}),
    ("ARRIVAL_WAIT", r"assertion violated.*arrived", {}),
    ("TILES_WAIT", r"assertion violated.*arrived", {}),
    ("PARTIAL_WAIT", WRONG_WORKSPACE, {}),
    ("INBOX_WAIT", WRONG_INBOX, {}),
    ("SECOND_HOP_WAIT", WRONG_SUM, {}),
    ("CLEARING", WRONG_INBOX, {}),
    ("SECOND_HOP_CLEARING", WRONG_SUM, {}),
    ("SUMMED_WAIT", WRONG_WORKSPACE, {}),
    ("SECOND_SIGNATURE_SLOT", DEADLOCK, {}),
    ("SECOND_INBOX", WRONG_INBOX, {}),
    ("SIGNATURE_COMPARISON", NUMBERS_FROM_A_MISMATCH, dict(MISMATCHES=1)),
    ("ABORT", DEADLOCK, dict(TIMEOUTS=1)),
    ("QUEUE_ORDER", DEADLOCK, dict(PIECES=2)),
    ("FIRST_MOVER", DEADLOCK, {}),
    ("FIRST_STAGER", DEADLOCK, {}),
    ("FIRST_MULTIPLIER", DEADLOCK, dict(CLUSTERS=2, SPARES=1)),
    ("INDEPENDENT_EXIT", DEADLOCK, dict(CLUSTERS=2)),
]
WRONG_LINE = r"assertion violated.*tails"
WRONG_SPLIT = r"assertion violated.*spill"
NOT_IN_PLACE = r"assertion violated.*in_place"
SERVING_SAFEGUARDS = [
    ("TAIL_WAIT", WRONG_LINE, {}),
    ("CELL_MARKS", WRONG_LINE, {}),
    ("TAIL_CLEARING", WRONG_LINE, {}),
    ("CELL_CLEARING", WRONG_LINE, {}),
    ("SECOND_INBOX", WRONG_LINE, {}),
    ("GREETING", NUMBERS_FROM_A_MISMATCH, dict(MISMATCHES=1)),
    ("SIGNATURE_COMPARISON", NUMBERS_FROM_A_MISMATCH, dict(MISMATCHES=1)),
    ("SPLIT_WAIT", WRONG_SPLIT, dict(CLUSTERS=2)),
    ("SPLIT_CLEARING", WRONG_SPLIT, dict(CLUSTERS=2)),
    ("LAST_SPLIT_JOINS", DEADLOCK, {}),
    ("STRIP_WAIT", NOT_IN_PLACE, {}),
    ("WHOLE_ROW_WAIT", NOT_IN_PLACE, dict(CLUSTERS=2)),
    ("FACTOR_WAIT", r"assertion violated.*factor", {}),
    ("ERRAND_ORDER", DEADLOCK, {}),
    ("ABORT", DEADLOCK, dict(TIMEOUTS=1)),
]
SAFEGUARDS = {"protocol": PULLED_SAFEGUARDS, "serving": SERVING_SAFEGUARDS}


def source_of(model):
    return Path(__file__).with_name(f"{model}.pml")


def find_spin():
    """PyPI has another program of that name."""
    for spin in filter(None, map(shutil.which, (FETCHED, "spin"))):
        if subprocess.run([spin, "-V"], capture_output=True).stdout.startswith(b"Spin Version"):
            return spin
    give_up = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
    give_up("the protocol's model needs Spin; run `make spin`, or put Spin on the PATH")


def verify(folder, model, settings, *, optimize, options=()):
    defines = [f"-D{name}={value}" for name, value in (DEFAULTS | settings).items()]
    subprocess.run([find_spin(), *defines, "-a", source_of(model)], cwd=folder, check=True)
    # Storing states as they are halves the time, for 2 GB at the largest size.
    flags = ["-O2", "-DNOCOMP"] if optimize else ["-O0"]
    subprocess.run(["gcc", *flags, "-w", "-DSAFETY", "-o", "pan", "pan.c"], cwd=folder, check=True)
    command = ["./pan", "-n", "-w24" if optimize else "-w22", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def name_of(value):
    if isinstance(value, dict):
        return "-".join(f"{name.lower()}={size}" for name, size in value.items())
    return value


def sized(model, size):
    is_large = model == "protocol" and size.keys() & {"CLUSTERS", "RANKS"}
    return pytest.param(model, size, marks=[pytest.mark.slow] if is_large else [])


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "size"), [sized(m, size) for m in SIZES for size in SIZES[m]], ids=name_of
)
def test_no_deadlock_no_wrong_read_and_no_numbers_from_a_mismatch(tmp_path, model, size):
    report = verify(tmp_path, model, size, optimize=True)
    print(report)
    assert "errors: 0" in report
    assert "Search not completed" not in report
    assert "max search depth too small" not in report


@pytest.mark.parametrize(
    ("model", "safeguard", "failure", "size"),
    [
        pytest.param(m, *row, id=f"{m}-{row[0].lower()}")
        for m in SAFEGUARDS
        for row in SAFEGUARDS[m]
    ],
)
def test_the_check_fails_without(tmp_path, model, safeguard, failure, size):
    # A protocol that reads wrongly may also deadlock; -E and -A ignore the other kind of failure.
    only = "-A" if failure == DEADLOCK else "-E"
    report = verify(tmp_path, model, size | dict(WITHOUT=safeguard), optimize=False, options=[only])
    assert re.search(f"pan:1: {failure}", report), report


@pytest.mark.parametrize("model", SAFEGUARDS)
def test_every_safeguard_of_the_model_is_tried(model):
    named = set(re.findall(r"LACKS\(([A-Z_]+)\)", source_of(model).read_text()))
    assert named == {row[0] for row in SAFEGUARDS[model]}
