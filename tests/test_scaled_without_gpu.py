"""What scaled_gemm and scaled_quantize plan, and what they refuse."""

import re

import pytest
import torch
from operands import E4M3

import cutegen
from cutegen import archs, scaled_gemm, scaled_quantize
from cutegen.generator import plan


def meta(*shape, dtype=E4M3):
    return torch.empty(shape, dtype=dtype, device="meta")


def floats(*shape):
    return meta(*shape, dtype=torch.float32)


GEMM = {"a": meta(5, 64), "a_scale": floats(5, 1), "b": meta(16, 64), "b_scale": floats(16, 1)}
LONG = dict.fromkeys("ab", meta(8, 131072, dtype=torch.int8)) | {"a_scale": 1.0, "b_scale": 1.0}


@pytest.mark.parametrize("arch", archs.ARCHS)
@pytest.mark.parametrize(("dtype", "word"), [(E4M3, "e4m3"), (torch.int8, "int8")])
def test_a_gemm_is_one_launch_on_every_target(arch, dtype, word):
    for m in (1, 4096):
        a, b = meta(m, 4096, dtype=dtype), meta(6144, 4096, dtype=dtype)
        (name,) = plan(scaled_gemm, a, floats(m, 1), b, 0.5, arch=arch).kernels
        assert name.startswith(f"scaled_gemm_{arch}_{word}_")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": meta(16, 64, dtype=torch.int8)}, "b is torch.int8; it must be torch.float8_e4m3fn"),
        ({"a": floats(5, 64)}, "a is torch.float32"),
        ({"b": meta(16, 48)}, "b has shape [16, 48]"),
        ({"a_scale": floats(5)}, "a_scale has shape [5]; it must have one element, or be [M, 1]"),
        ({"b_scale": floats(1, 16)}, "b_scale has shape [1, 16]"),
        ({"b_scale": meta(16, 1, dtype=torch.bfloat16)}, "b_scale is torch.bfloat16"),
        ({"a_scale": None}, "a_scale is None"),
        ({"b_scale": "1"}, "b_scale is '1'"),
        ({"bias": floats(5)}, "bias has shape [5]"),
        (LONG, "K = 131072; for int8 it must be at most 131056"),
    ],
)
def test_a_bad_gemm_is_refused(changes, message):
    with pytest.raises(cutegen.ArgumentError, match=re.escape(message)):
        plan(scaled_gemm, **GEMM | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": floats(2, 3, 64)}, "x has shape [2, 3, 64]; it must be [M, K]"),
        ({"x": floats(2, 24)}, "x has K = 24"),
        ({"dtype": torch.uint8}, "dtype is torch.uint8"),
        ({"scale": 0.0}, "scale is 0.0"),
        ({"scale": floats(4, 1)}, "scale has shape [4, 1]; it must have one element"),
        ({"out": meta(4, 64, dtype=torch.int8)}, "out is torch.int8"),
    ],
)
def test_a_bad_quantization_is_refused(changes, message):
    with pytest.raises(cutegen.ArgumentError, match=re.escape(message)):
        plan(scaled_quantize, **{"x": floats(4, 64)} | changes)


def test_a_dynamic_scale_for_the_tensor_is_not_batch_invariant():
    with cutegen.override(batch_invariant=True):
        assert plan(scaled_quantize, floats(4, 64), scale=0.5, per_tensor=True).kernels
        with pytest.raises(cutegen.ArgumentError, match="under batch_invariant"):
            plan(scaled_quantize, floats(4, 64), per_tensor=True)
