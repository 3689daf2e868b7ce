"""Whole models from folders that the quantization tools wrote, against those tools' own logits.

`tool_checkpoints.py` made the folders.
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import stand_ins
import torch
from safetensors.torch import load_file
from tool_checkpoints import CASES, IDS

from cutegen import CheckpointError, nn
from cutegen.cli.options import Request
from cutegen.nn import _scaled_linear
from cutegen.nn._packed_module import PackedModule

DATA = Path(__file__).parent / "data" / "tools"
FOLDERS = [DATA / name for name in CASES]
if more := os.environ.get("CUTEGEN_TEST_CHECKPOINTS"):
    FOLDERS += sorted(Path(more).iterdir())
ATTENTION = "model.layers.0.self_attn"


def distance(logits, folder):
    """Return the relative error of some logits, less each token's mean, which no softmax sees."""
    both = logits.float().cpu(), torch.from_numpy(np.load(folder / "logits.npy")).float()
    ours, expected = (x - x.mean(-1, keepdim=True) for x in both)
    return float((ours - expected).norm() / expected.norm())


def rounding_limit(folder):
    """Return the bound on the logits' error where the layers round their activations as asked."""
    if (folder / "rounded.npy").exists():  # The tool's own error with 8-bit activations is known.
        return 1.5 * distance(torch.from_numpy(np.load(folder / "rounded.npy")), folder)
    is_rounded = re.search("w4a8|w4afp8|(?<!mx)fp8|fbgemm|mixed", folder.name)
    return 0.12 if is_rounded else 0.015


def error(folder, device):
    model = nn.from_pretrained(folder, device=device, dtype=torch.float16)
    assert any(isinstance(x, PackedModule) for x in model.modules())
    return distance(model(IDS.to(device)).logits, folder)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_model_has_its_tools_logits(folder, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    assert error(folder, "cpu") < 0.01


@pytest.mark.parametrize(
    "folder", [x for x in FOLDERS if (x / "rounded.npy").exists()], ids=lambda folder: folder.name
)
def test_w8a8_linear_layers_round_no_worse_than_their_tool(folder, monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    monkeypatch.setattr(_scaled_linear, "scaled_quantize", stand_ins.scaled_quantize)
    monkeypatch.setattr(_scaled_linear, "scaled_gemm", stand_ins.scaled_gemm)
    assert error(folder, "cpu") < rounding_limit(folder)


@pytest.mark.parametrize("name", CASES)
def test_a_model_takes_only_the_kernels_that_its_config_lists(name, dry):
    model = nn.from_pretrained(DATA / name, device="cpu")
    for tokens in (1, 40, 600):
        model(torch.ones(1, tokens, dtype=torch.int64))
    assert any(spec.op not in ("attention", "decode") for spec in dry)
    assert set(dry) <= set(Request(model=DATA / name).select())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("compressed_w4a8", torch.int8),
        ("compressed_w4afp8", torch.float8_e4m3fn),
        ("modelopt_w4a8_mxfp4", torch.float8_e4m3fn),
        ("modelopt_mxfp4", None),
        ("compressed_quip", None),
    ],
)
def test_w4a8_checkpoints_quantize_their_activations(name, dtype):
    model = nn.from_pretrained(DATA / name, device="cpu")
    layers = [x for x in model.modules() if isinstance(x, nn.MarlinLinear)]
    assert [x.activation_dtype for x in layers] == [dtype] * 7


def test_modelopts_calibrated_scales():
    folder = DATA / "modelopt_fp8_with_cache"
    checkpoint, stored = nn.Checkpoint(folder), load_file(folder / "model.safetensors")
    expected = {f"{x}_scale": stored[f"{ATTENTION}.{x}_proj.{x}_scale"].view(1) for x in "kv"}
    torch.testing.assert_close(checkpoint.kv_scales(ATTENTION), expected)
    scale = checkpoint.input_scale(f"{ATTENTION}.o_proj")
    assert scale.tolist() == [stored[f"{ATTENTION}.o_proj.input_scale"].item()]
    with pytest.raises(CheckpointError, match=r"kv_cache_scheme .* not for a torch\.int8 cache"):
        checkpoint.kv_scales(ATTENTION, torch.int8)
