"""A default build holds only CUDA 12's device code and runtime, which driver 525 can run."""

import os
import re
from pathlib import Path

import pytest

from jax_overlap._base import extension

pytestmark = [
    pytest.mark.skipif(bool(extension.missing()), reason="this is a build without CUDA"),
    pytest.mark.skipif(
        any(map(os.getenv, ("CUDACXX", "JAX_OVERLAP_CUDA_HOME"))), reason="another CUDA was chosen"
    ),
]

# A 64-bit ELF header for the machine EM_CUDA. The group is its flags.
_CUBIN = re.compile(rb"\x7fELF\x02\x01\x01.{11}\xbe\x00.{28}(.{4})", re.DOTALL)


@pytest.fixture(scope="module")
def library():
    return Path(extension.load().__file__).read_bytes()


def test_the_runtime_is_cuda_12s_and_linked_in(library):
    assert extension.load().CUDA_VERSION // 1000 == 12
    assert not re.search(rb"libcudart\.so|libnvrtc\.so", library)


def test_all_device_code_is_from_cuda_12_and_covers_ampere_to_blackwell(library):
    assert set(re.findall(rb"Cuda compilation tools, release (\d+)", library)) == {b"12"}
    assert set(re.findall(rb"^\.version (\d+)", library, re.MULTILINE)) == {b"8"}
    # Blackwell's files have another layout, with the architecture in the second byte.
    found = {flags[0] if flags[0] >= 80 else flags[1] for flags in _CUBIN.findall(library)}
    assert found == {80, 89, 90, 100, 120}
