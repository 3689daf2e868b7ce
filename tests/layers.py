"""One of each kind of layer, with what it should give."""

import torch
import weights
from checkout import ROOT
from safetensors.torch import load_file

import cutegen
from cutegen import nn

KINDS = {
    "marlin_linear": nn.MarlinLinear,
    "blockwise_linear": nn.BlockwiseLinear,
    "marlin_experts": nn.Experts,
    "blockwise_experts": nn.Experts,
}
TOLERANCE = {"marlin": 0.01, "blockwise": 0.08}  # on a result's relative error
STORED = sorted((ROOT / "tests/data").glob("*-format-*.safetensors"))


def make(kind, seed=0, hidden=256, inner=128, experts=4):
    """The layer, its inputs and its result in fp32, all on the CPU."""
    torch.manual_seed(seed)
    format = "fp8-block" if kind.startswith("blockwise") else "int4"

    def weight(*shape):
        return cutegen.quantize_weight(torch.randn(shape) / shape[-1] ** 0.5, format)

    x = torch.randn(2, 3, hidden).bfloat16()
    if kind.endswith("linear"):
        matrix, bias = weight(inner, hidden), torch.randn(inner)
        return KINDS[kind](matrix, bias), (x,), x.float() @ matrix.dequantize().T + bias
    parts = [
        weight(experts, *shape) for shape in ((inner, hidden), (inner, hidden), (hidden, inner))
    ]
    biases = [torch.randn(part.shape[:2]) for part in parts]
    packed = cutegen.pack_experts(
        *parts, **dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True)),
        activation_dtype=torch.float8_e4m3fn if format == "fp8-block" else None,
    )  # fmt: skip
    gates, ids = torch.randn(2, 3, experts).softmax(-1).topk(2)
    flat = [each.flatten(0, 1) for each in (x, gates, ids)]
    expected = weights.layer(flat[0], parts, *flat[1:], torch.float32, biases=biases)
    return nn.Experts(packed), (x, gates, ids), expected.view(x.shape)


def stored(path, device="cpu"):
    """Return a layer's kind, and then its case, from a file that a release wrote."""
    kind, tensors = path.name.partition("-")[0], load_file(path, device)
    inputs = [tensors.pop(name) for name in sorted(tensors) if name.startswith("input")]
    expected = tensors.pop("expected")
    return kind, KINDS[kind].from_state_dict(tensors), inputs, expected


def assert_close(kind, result, expected):
    assert result.shape == expected.shape
    assert (result.cpu() - expected.cpu()).norm() <= TOLERANCE[kind.split("_")[0]] * expected.norm()
