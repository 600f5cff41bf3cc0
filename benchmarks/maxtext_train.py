"""Runs MaxText's own training module with `python` and with `jax-overlap run`, and compares them.

`make maxtext-train` installs MaxText as PyPI has it, and runs this. Nothing of MaxText is patched.
Its absent cloud and data libraries are blank, through a `sitecustomize` that this writes. It needs
a Hopper GPU, which the 4 processes of each run may share. It fails unless our calls are printed,
the loss falls, and the losses agree within 1% at every step.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import maxtext_offline

_PROCESSES, _TOLERANCE, _LEAST_FALL = 4, 0.01, 0.1
_MODULE = "maxtext.trainers.pre_train.train"
# MaxText's synthetic data is one batch of random tokens, which the model learns by heart. Threefry
# gives both runs the same first weights, however they are compiled.
_SETTINGS = """
    override_model_config=true base_num_decoder_layers=2 base_emb_dim=512 base_mlp_dim=2048
    base_num_query_heads=8 base_num_kv_heads=4 head_dim=64 vocab_size=2048
    scan_layers=true weight_dtype=bfloat16 per_device_batch_size=1 max_target_length=256
    steps=20 learning_rate=3e-4 prng_impl=threefry2x32 ici_fsdp_parallelism=1 num_slices=1
"""
_MIXTRAL = "model_name=mixtral-8x7b base_moe_mlp_dim=2048"
_START_UP = "import maxtext_offline\n\nmaxtext_offline.cut_off()\n"


def train(
    folder: Path, name: str, starter: list[str], settings: list[str]
) -> tuple[list[float], list[str]]:
    """The losses, and the lines that we printed."""
    own = f"base_output_directory={folder / name}"
    _, *arguments = maxtext_offline.arguments(*_SETTINGS.split(), own, *settings)
    launcher = [
        sys.executable,
        "-m",
        "jax_overlap",
        "launch",
        "-n",
        str(_PROCESSES),
        "--timeout",
        "900",
    ]
    paths = folder, Path(__file__).parent, os.environ.get("PYTHONPATH", ".")
    done = subprocess.run(
        [*launcher, *starter, "-m", _MODULE, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stderr}\nThe {name} run failed.")
    by_step = dict(
        re.findall(r"completed step: (\d+),.*? loss: ([^,\s]+)", done.stdout + done.stderr)
    )
    losses = [float(by_step[step]) for step in sorted(by_step, key=int)]
    return losses, [line for line in done.stderr.splitlines() if line.startswith("jax_overlap:")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="for MaxText")
    parser.add_argument(
        "--layout", choices=maxtext_offline.LAYOUTS, default="ici_tensor_parallelism"
    )
    parser.add_argument("--mixtral", action="store_true", help="in the place of the Llama")
    args = parser.parse_args()
    maxtext_offline.prepare(parser)
    settings = [f"{args.layout}={_PROCESSES}", *_MIXTRAL.split() * args.mixtral, *args.settings]
    wanted = "local matmul on fused" if args.mixtral else " on fused"
    run = ["-m", "jax_overlap", "run", "--axis", maxtext_offline.axis_of(args.layout)]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        (Path(name) / "sitecustomize.py").write_text(_START_UP)
        starters = {"stock": [], "rewritten": run}
        runs = [pool.submit(train, Path(name), *each, settings) for each in starters.items()]
        (stock, _), (ours, said) = (each.result() for each in runs)
    differences = [abs(b / a - 1) for a, b in zip(stock, ours, strict=True)]
    print(*said, sep="\n")
    fall = f"{len(ours)} steps, loss {ours[0]:.3f} -> {ours[-1]:.3f}"
    print(f"{fall}, at most {max(differences):.3%} from stock's")
    conditions = {  # Each is false for a NaN.
        "no program has a fused call": any(wanted in line for line in said),
        f"the loss falls by less than {_LEAST_FALL:.0%}": ours[-1] <= (1 - _LEAST_FALL) * ours[0],
        f"the losses differ by more than {_TOLERANCE:.0%}": all(
            d <= _TOLERANCE for d in differences
        ),
    }
    sys.exit("; ".join(failure for failure, holds in conditions.items() if not holds) or None)


if __name__ == "__main__":
    main()
