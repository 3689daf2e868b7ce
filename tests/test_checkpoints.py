"""The importers, against tensors that each format's own package wrote and dequantized.

Each file in data/checkpoints holds raw bytes, and under "about" their types and shapes, the
importer's options and the package's name and version.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.quant.weight import QuantizedWeight

FOLDER = Path(__file__).parent / "data" / "checkpoints"
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))


class Checkpoint:
    def __init__(self, name):
        with np.load(FOLDER / f"{name}.npz") as stored:
            about = json.loads(str(stored["about"]))
            self.tensors = {
                key: torch.from_numpy(stored[key]).view(getattr(torch, dtype)).reshape(shape)
                for key, (dtype, shape) in about["tensors"].items()
            }
        self.expected = self.tensors.pop("expected")
        self.importer, self.options = about["importer"], about["options"]

    def load(self, **changes):
        return getattr(QuantizedWeight, self.importer)(**self.tensors | self.options | changes)

    def confirm(self, weight, columns=slice(None)):
        # NVFP4's two scales may be applied in either order, which moves the last bit.
        rtol = 2 * torch.finfo(self.expected.dtype).eps if weight.format == "nvfp4" else 0
        actual = weight.dequantize().to(self.expected.dtype)
        torch.testing.assert_close(actual, self.expected[..., columns], rtol=rtol, atol=0)


def test_every_importer_has_a_checkpoint():
    importers = {name for name in dir(QuantizedWeight) if name.startswith("from_")}
    assert {Checkpoint(name).importer for name in NAMES} == importers


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_formats_own_package_and_leaves_its_tensors_alone(name):
    checkpoint = Checkpoint(name)
    checkpoint.confirm(checkpoint.load())
    checkpoint.confirm(checkpoint.load())


@pytest.mark.parametrize("name", NAMES)
def test_strided_tensors(name):
    checkpoint = Checkpoint(name)
    strided = {key: torch.stack([t, t], -1)[..., 1] for key, t in checkpoint.tensors.items()}
    checkpoint.confirm(checkpoint.load(**strided))


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"mxfp4_gpt_oss"}))
def test_stacked_experts_equal_each_one_alone(name):
    checkpoint = Checkpoint(name)
    first = checkpoint.tensors
    second = {
        key: t if key == "weight_shape" or not t.ndim else t.flip(0) for key, t in first.items()
    }
    second |= {key: second[key] * 2 for key in {"global_scale", "scale"} & set(first)}
    stacked = checkpoint.load(**{key: torch.stack([first[key], second[key]]) for key in first})
    alone = [checkpoint.load(**tensors).dequantize() for tensors in (first, second)]
    assert not torch.equal(*alone)
    assert torch.equal(stacked.dequantize(), torch.stack(alone))


@pytest.mark.parametrize(
    ("name", "format", "group_size", "has_zeros", "has_g_idx"),
    [
        ("gptq_int4_symmetric", "int4", 32, False, False),
        ("gptq_int4_act_order", "int4", 32, True, True),
        ("gptq_int4_per_channel", "int4", None, True, False),
        ("gptq_int8", "int8", 32, True, False),
        ("compressed_int8_per_tensor", "int8", None, False, False),
        ("fp8_ragged_blocks", "fp8", 128, False, False),
        ("fp8_per_group", "fp8", 32, False, False),
    ],
)
def test_what_is_inferred(name, format, group_size, has_zeros, has_g_idx):
    weight = Checkpoint(name).load()
    assert (weight.format, weight.group_size) == (format, group_size)
    assert (weight.zeros is not None, weight.g_idx is not None) == (has_zeros, has_g_idx)


@pytest.mark.parametrize("word", [0, -1, 0x88888888 - 2**32, 0x12345678])
def test_symmetric_gptq_ignores_the_stored_zero_points(word):
    checkpoint = Checkpoint("gptq_int4_symmetric")
    qzeros = torch.full_like(checkpoint.tensors["qzeros"], word)
    checkpoint.confirm(checkpoint.load(qzeros=qzeros, sym=True))


@pytest.mark.parametrize("name", ["gptq_int4_act_order", "gptq_int4_symmetric"])
@pytest.mark.parametrize(("start", "stop"), [(0, 8), (0, 48), (48, 96), (40, 56)])
@pytest.mark.parametrize("group_size", [None, 32])
def test_a_gptq_shard_of_k_with_every_groups_scales(name, start, stop, group_size):
    checkpoint = Checkpoint(name)
    weight = checkpoint.load(
        qweight=checkpoint.tensors["qweight"][start // 8 : stop // 8],
        g_idx=checkpoint.tensors["g_idx"][start:stop],
        group_size=group_size,
    )
    checkpoint.confirm(weight, slice(start, stop))


def test_compressed_tensors_with_unpacked_zero_points_and_an_unset_g_idx():
    checkpoint = Checkpoint("compressed_int4_zero_points")
    signed = checkpoint.load().zeros.to(torch.int8) - 8
    unset = torch.full((64,), -1, dtype=torch.int32)
    checkpoint.confirm(checkpoint.load(weight_zero_point=signed, weight_g_idx=unset))


def test_other_spellings_of_the_same_tensors():
    fp8 = Checkpoint("fp8_per_tensor")
    fp8.confirm(fp8.load(scale=float(fp8.tensors["scale"])))
    fp8 = Checkpoint("fp8_per_channel")
    fp8.confirm(fp8.load(scale=fp8.tensors["scale"].flatten()))
    mx = Checkpoint("mxfp4_gpt_oss")
    blocks = mx.tensors["blocks"].flatten(-2).view(torch.float4_e2m1fn_x2)
    mx.confirm(mx.load(blocks=blocks, scales=mx.tensors["scales"].view(torch.float8_e8m0fnu)))


def test_an_ambiguous_group_size_must_be_given():
    weight, scale = torch.zeros(2, 768, dtype=torch.uint8), torch.ones(2, 2)
    with pytest.raises(ArgumentError, match=r"which of \[384, 512, 640\]"):
        QuantizedWeight.from_fp8(weight, scale)
    assert QuantizedWeight.from_fp8(weight, scale, group_size=512).group_size == 512


@pytest.mark.parametrize("name", NAMES)
def test_a_malformed_tensor_is_named(name):
    checkpoint = Checkpoint(name)
    for key, tensor in checkpoint.tensors.items():
        with pytest.raises(ArgumentError, match=rf"^{key} (has shape|is \[)"):
            checkpoint.load(**{key: tensor.expand(3, 3, 3, *tensor.shape)})
        with pytest.raises(ArgumentTypeError, match=rf"^{key} has dtype"):
            checkpoint.load(**{key: torch.ones(tensor.shape, dtype=torch.bool)})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq_int8", {"bits": 3}, "bits is 3; it must be 4 or 8"),
        ("gptq_int8", {"bits": 4}, r"g_idx has shape \[64\].* = \[128\]"),
        ("gptq_v2_int4", {"group_size": 64}, r"scales has shape \[2, 32\].* = \[1, 32\]"),
        ("gptq_int8", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq_int8", {"sym": "yes"}, "sym is 'yes'"),
        ("gptq_int8", {"sym": False, "qzeros": None}, "qzeros is None"),
        ("gptq_int8", {"g_idx": torch.arange(64)}, "g_idx holds 63; its values must be 0 to 1"),
        ("gptq_v2_int4", {"scales": torch.ones(3, 32)}, "scales has 3 groups for K = 64"),
        ("awq_int4", {"bits": 8}, "bits is 8; it must be 4"),
        ("awq_int4", {"scales": torch.ones(32, 2)}, r"scales has shape \[32, 2\]"),
        ("compressed_int8_zero_points", {"bits": 4}, r"weight_packed has shape \[10, 16\]"),
        ("mxfp4_flat", {"scales": torch.ones(8, 4, dtype=torch.uint8)}, r" = \[8, 2\]"),
        ("nvfp4_modelopt", {"global_scale": None}, "global_scale is None"),
        ("fp8_ragged_blocks", {"scale": torch.ones(3, 2)}, r"or \[2, 3\] per 128 x 128 block"),
    ],
)
def test_refusals(name, changes, message):
    checkpoint = Checkpoint(name)
    with pytest.raises(ArgumentError, match=message):
        checkpoint.load(**changes)
