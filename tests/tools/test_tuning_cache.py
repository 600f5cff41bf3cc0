"""The tuning cache: its format, what a bad file costs, and how its entries guide a call."""

import concurrent.futures
import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest

from jax_overlap._base.state import CallShape, Refusal, Winner
from jax_overlap._engines import cache
from op_support import Layer, cuda_text, described_calls, make_mesh, stand_in_group, trace_call

# Never change this file: it stands for the caches that users have.
VERSION_1 = Path(__file__).parents[1] / "support/tuning_cache_v1.json"
SHAPE = CallShape("all_gather", "bfloat16", False, 4, 32, 16, 8)

pytestmark = pytest.mark.filterwarnings("error")


def entry(engine="xla", **shape):
    return cache.Entry("card", "nvlink", SHAPE._replace(**shape), Winner(engine))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def test_a_file_of_format_version_1_opens():
    first, *others = cache.read(VERSION_1)
    shape = CallShape("all_gather", "bfloat16", False, 2, 16, 64, 64)
    assert first == cache.Entry("Test double", "nvlink", shape, Winner.of("pipelined", by_shard=1))
    assert [e.winner.engine for e in others] == ["xla", "xla", "fused"]
    assert others[-1].shape.transposed and len(others[-1].winner.knobs) == 6


def test_the_place_of_the_cache(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    for variable, xdg, expected in [
        ("~/mine.json", "/xdg", "/home/me/mine.json"),
        ("", "/xdg", "/xdg/jax_overlap/tuning.json"),
        ("", "relative", "/home/me/.cache/jax_overlap/tuning.json"),
    ]:
        monkeypatch.setenv(cache.VARIABLE, variable)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert cache.location() == Path(expected)


def test_a_missing_cache_is_silent_and_is_created(tmp_path):
    path = tmp_path / "new" / "tuning.json"
    assert cache.read(path) == []
    cache.store(path, [entry()])
    assert cache.read(path) == [entry()]


UNREADABLE = {
    "truncated": (VERSION_1.read_bytes()[:300], "cut short"),
    "binary": (b"\x80\x81\xff\xfe\x00", "not JSON"),
    "deep": (b"[" * 100_000, "not JSON"),
    "foreign": (b'{"version": 1, "entries": []}', "something else"),
    "list": (b"[1]", "something else"),
    "newer": (VERSION_1.read_bytes().replace(b'"version": 1', b'"version": 2'), "version 2"),
    "hollow": (b'{"format": "jax_overlap tuning", "version": 1}', "no list of entries"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_cache_costs_one_warning_and_is_kept(path, name):
    data, phrase = UNREADABLE[name]
    path.write_bytes(data)
    with pytest.warns(RuntimeWarning, match=f"{phrase}.*calls are untuned") as caught:
        assert cache.read(path) == []
    with pytest.raises(cache.Unusable, match=phrase):
        cache.store(path, [entry()])
    assert (len(caught), path.read_bytes(), list(path.parent.iterdir())) == (1, data, [path])


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_path_that_is_no_file_is_left_alone(path, make):
    make(path)
    with pytest.warns(RuntimeWarning, match="not a regular file"):
        assert cache.read(path) == []
    with pytest.raises(cache.Unusable):
        cache.store(path, [entry()])
    assert path.exists() and not path.is_file()


@pytest.mark.parametrize(
    "change",
    [
        {"engine": "quantum"},
        {"engine": ["fused"]},
        {"knobs": {"experiment": 1}},
        {"knobs": {"movers": 1 << 40}},
        {"knobs": {"movers": "2"}},
        {"knobs": None},
        {"m": 32.5},
        {"n": [32, "32"]},
        {"k": []},
    ],
    ids=str,
)
def test_a_stale_entry_is_passed_over_and_survives_a_merge(path, change):
    document = json.loads(VERSION_1.read_text()) | {"remark": "mine"}
    document["entries"][0] |= change
    path.write_text(json.dumps(document))
    cache.store(path, [entry()])
    with pytest.warns(RuntimeWarning, match=r"cannot use \(1 of 5\)"):
        assert cache.read(path) == [*cache.read(VERSION_1)[1:], entry()]
    document["entries"].append(entry().to_json())
    assert json.loads(path.read_text()) == document


def test_storing_replaces_one_key_and_keeps_the_files_link_and_mode(path):
    link = path.with_name("link.json")
    link.symlink_to(path)
    cache.store(link, [entry(), entry(m=64)])
    path.chmod(0o640)
    cache.store(link, [entry("fused")])
    assert cache.read(path) == [entry(m=64), entry("fused")]
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_a_tuple_of_weights_has_a_key_of_its_own(path):
    cache.store(path, [entry(), entry(n=(8, 8)), entry(dtype="float16")])
    cache.store(path, [entry("fused", n=(8, 8))])
    assert cache.read(path) == [entry(), entry(dtype="float16"), entry("fused", n=(8, 8))]
    assert json.loads(path.read_text())["version"] == 1


def test_a_write_that_fails_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    cache.store(path, [entry()])
    before = sorted(path.parent.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(cache.Unusable, match="No space left"):
        cache.store(path, [entry("fused")])
    assert cache.read(path) == [entry()] and sorted(path.parent.iterdir()) == before


def test_writers_at_the_same_time_lose_nothing(path):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: cache.store(path, [entry(m=m)]), range(32)))
    assert sorted(e.shape.m for e in cache.read(path)) == list(range(32))


@pytest.mark.parametrize(
    ("winner", "arguments", "refused", "engine", "tuned"),
    [
        ("pipelined", {}, None, "pipelined", True),
        ("pipelined", dict(x=(8, 8)), None, "pipelined", True),
        ("xla", {}, None, "xla", True),
        ("xla", dict(engine="fused"), None, "fused", False),
        ("pipelined", {}, "pipelined", "fused", False),
        ("pipelined", dict(w=(8, 24)), None, "fused", False),
        ("pipelined", dict(w=[(8, 16)] * 2), None, "fused", False),
        ("pipelined", dict(dtype=np.float16), None, "fused", False),
    ],
)
def test_which_calls_an_entry_guides(winner, arguments, refused, engine, tuned):
    mesh, refusals = make_mesh(tp=4), ((refused, Refusal("no")),) if refused else ()
    with stand_in_group(mesh, refusals=refusals, tuned=[(SHAPE, Winner(winner))]):
        (call,) = trace_call(mesh, **arguments)
    assert (call.engine, "jax-overlap tune chose" in call.reason) == (engine, tuned)


@pytest.mark.parametrize(("engine", "strips"), [("auto", 2), ("fused", 2), ("pipelined", 0)])
def test_an_entrys_knobs_reach_its_own_engine(engine, strips):
    mesh, layer = make_mesh(tp=4), Layer("all_gather", (2, 4))
    inputs = layer.place_inputs(mesh, layer.inputs(mesh, np.ones))
    with stand_in_group(mesh, tuned=[(SHAPE, Winner.of("fused", tile_strips=2))]):
        ((_, _, knobs),) = described_calls(cuda_text(layer.function(mesh, engine=engine), *inputs))
    assert knobs == ({"tile_strips": strips} if strips else {})


def test_a_cache_past_the_limit_is_refused_and_kept(path):
    data = VERSION_1.read_bytes().ljust((32 << 20) + 1)
    path.write_bytes(data)
    with pytest.warns(RuntimeWarning, match="limit of 32 MiB"):
        assert cache.read(path) == []
    with pytest.raises(cache.Unusable, match="limit of 32 MiB"):
        cache.store(path, [entry()])
    assert path.read_bytes() == data


def test_an_endless_cache_is_refused():
    with pytest.warns(RuntimeWarning, match="not a regular file"):
        assert cache.read(Path("/dev/zero")) == []


def test_a_cache_never_grows_past_what_can_be_read(path):
    cache.store(path, [entry()])
    with pytest.raises(cache.Unusable, match="limit of 32 MiB"):
        cache.store(path, [dataclasses.replace(entry(m=64), measured={"name": "x" * (32 << 20)})])
    assert cache.read(path) == [entry()]


def test_a_caches_escape_codes_stay_out_of_the_warning(path):
    path.write_text(json.dumps({"format": cache.FORMAT, "version": "\x1b[2J"}))
    with pytest.warns(RuntimeWarning, match=r"version '\\x1b\[2J'"):
        cache.read(path)
