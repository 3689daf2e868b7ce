"""One of each kind of layer, with what it should give."""

import re

import torch
import weights
from checkout import ROOT
from safetensors.torch import load_file

import cutegen
from cutegen import nn

KINDS = {
    "marlin_linear": nn.MarlinLinear,
    "blockwise_linear": nn.BlockwiseLinear,
    "fp8_linear": nn.ScaledLinear,
    "int8_linear": nn.ScaledLinear,
    "marlin_experts": nn.Experts,
    "blockwise_experts": nn.Experts,
    "fp8_experts": nn.Experts,
    "int8_experts": nn.Experts,
    "plain_experts": nn.Experts,
}
# The bounds on a result's relative error.
TOLERANCE = {"marlin": 0.01, "blockwise": 0.08, "fp8": 0.08, "int8": 0.04, "plain": 0.01}
_FORMATS = {
    "marlin": ("int4", 128),
    "blockwise": ("fp8-block", 128),
    "fp8": ("fp8", None),
    "int8": ("int8", None),
    "plain": (None, None),
}
_OPERANDS = {"fp8-block": torch.float8_e4m3fn, "fp8": torch.float8_e4m3fn, "int8": torch.int8}
STORED = sorted((ROOT / "tests/data").glob("*-format-*.safetensors"))


def make(kind, seed=0, hidden=256, inner=128, experts=4):
    """The layer, its inputs and its result in fp32, all on the CPU."""
    torch.manual_seed(seed)
    format, group_size = _FORMATS[kind.split("_")[0]]

    def weight(*shape):
        values = torch.randn(shape) / shape[-1] ** 0.5
        if format is None:
            return values.bfloat16()
        return cutegen.quantize_weight(values, format, group_size=group_size)

    x = torch.randn(2, 3, hidden).bfloat16()
    if kind.endswith("linear"):
        matrix, bias = weight(inner, hidden), torch.randn(inner)
        static = {"input_scale": x.abs().max().float() / 448} if format == "fp8" else {}
        layer = KINDS[kind](matrix, bias, **static)
        return layer, (x,), x.float() @ matrix.dequantize().T + bias
    parts = [
        weight(experts, *shape) for shape in ((inner, hidden), (inner, hidden), (hidden, inner))
    ]
    biases = [torch.randn(part.shape[:2]) for part in parts]
    packed = cutegen.pack_experts(
        *parts, **dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True)),
        activation_dtype=_OPERANDS.get(format),
        activation_scales=(0.02, 0.1) if format == "fp8" else None,
    )  # fmt: skip
    gates, ids = torch.randn(2, 3, experts).softmax(-1).topk(2)
    flat = [each.flatten(0, 1) for each in (x, gates, ids)]
    expected = weights.layer(flat[0], parts, *flat[1:], torch.float32, biases=biases)
    return nn.Experts(packed), (x, gates, ids), expected.view(x.shape)


def stored(path, device="cpu"):
    """Return a layer's kind, and then its case, from a file that a release wrote."""
    kind, tensors = path.name.partition("-")[0], load_file(path, device)
    inputs = [tensors.pop(name) for name in sorted(tensors) if re.fullmatch(r"input.?\d", name)]
    expected = tensors.pop("expected")
    return kind, KINDS[kind].from_state_dict(tensors), inputs, expected


def assert_close(kind, result, expected):
    assert result.shape == expected.shape
    assert (result.cpu() - expected.cpu()).norm() <= TOLERANCE[kind.split("_")[0]] * expected.norm()
