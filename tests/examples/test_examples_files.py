"""The files that the examples read and write: large ones, endless ones and wrong ones."""

import os
import subprocess
import sys

import pytest

from example_support import EXAMPLES, run_main, write_random_checkpoint
from launching import worker_environment

# isort: split
import generate
import train_llama

SHORT = "--steps", 1, "--batch", 4, "--sequence", 8, "--layers", 1, "--dtype", "float32"


def write_6_gb(path):
    with open(path, "wb") as file:
        file.truncate(6 << 30)
    return path


def train_under_a_cap(option, folder):
    arguments = [EXAMPLES / "train_llama.py", "--text", write_6_gb(folder / "text"), *SHORT]
    return subprocess.run(
        ["sh", "-c", f'ulimit {option} {3 << 20} && exec "$@"', "sh", sys.executable]
        + [str(argument) for argument in arguments],
        # Every thread's stack counts towards the cap.
        preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2]),
        cwd=folder,
        env=worker_environment({"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": 1}),
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_text_of_6_gb_trains_in_3_gb_of_memory(tmp_path):
    done = train_under_a_cap("-d", tmp_path)
    assert done.returncode == 0 and "largest difference" in done.stdout, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_text_past_the_address_space_is_refused_with_the_remedy(tmp_path):
    done = train_under_a_cap("-v", tmp_path)
    assert done.returncode == 2 and "ulimit -v" in done.stderr, done.stderr


def test_an_endless_text_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_main(train_llama, "--text", "/dev/zero")
    assert "/dev/zero is not a file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "said"),
    [("out.txt", "'txt' is not supported"), ("folder.png", "directory"), ("x" * 300, "too long")],
    ids=["format", "folder", "name"],
)
def test_a_plot_that_cannot_be_written_is_refused_before_training(tmp_path, capsys, name, said):
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(SystemExit, match="2"):
        run_main(train_llama, "--plot", tmp_path / name, *SHORT)
    errors = capsys.readouterr().err
    assert said in errors and "jax_overlap.nnx" not in errors


@pytest.mark.parametrize("earlier", [None, b"an earlier plot"])
def test_a_refused_run_leaves_the_plot_as_it_was(tmp_path, earlier):
    plot = tmp_path / "loss.svg"
    if earlier:
        plot.write_bytes(earlier)
    with pytest.raises(SystemExit, match="2"):
        run_main(train_llama, "--plot", plot, "--tensor", 3)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier] * bool(earlier)


@pytest.mark.parametrize(
    ("name", "make", "said"),
    [
        ("config.json", write_6_gb, "config.json is larger than 256 MiB"),
        ("tokenizer.json", write_6_gb, "tokenizer.json is larger than 256 MiB"),
        ("model.safetensors", os.mkfifo, "model.safetensors is not a file"),
    ],
)
def test_a_checkpoint_with_a_huge_or_endless_file_is_refused(tmp_path, capsys, name, make, said):
    (write_random_checkpoint(tmp_path) / name).unlink()
    make(tmp_path / name)
    with pytest.raises(SystemExit, match="1"):
        run_main(generate, "--model", tmp_path)
    assert said in capsys.readouterr().err
