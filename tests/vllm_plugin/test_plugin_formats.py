"""The formats that reach cutegen through another of vLLM's methods, or with 8-bit activations."""

import pytest
from engine_cases import Case
from test_plugin_models import error

# Each format's model, and the label of its layers in the plug-in's report.
_STATIC = " with static scales"
FORMATS = {
    "fp8_dynamic": ("qwen3_moe", "FP8, W8A8"),
    "fp8_static": ("qwen3_moe", "FP8, W8A8" + _STATIC),
    "fbgemm": ("llama", "FP8, W8A8"),
    "modelopt_fp8": ("qwen3_moe", "FP8, W8A8" + _STATIC),
    "modelopt_fp8_channel": ("llama", "FP8, W8A8"),
    "modelopt_mxfp8": ("qwen3_moe", "MXFP8, W8A16"),
    "ct_fp8_channel": ("qwen3_moe", "FP8, W8A8"),
    "ct_fp8_static": ("qwen3_moe", "FP8, W8A8" + _STATIC),
    "ct_int8": ("qwen3_moe", "int8, W8A8"),
    "ct_int8_static": ("llama", "int8, W8A8" + _STATIC),
    "ct_mxfp8": ("qwen3_moe", "MXFP8, W8A16"),
    "ct_mxfp4_fp8": ("qwen3_moe", "MXFP4, W4A8 in FP8"),
    "auto_round_mxfp4": ("qwen3_moe", "MXFP4, W4A16"),
    "auto_round_gptq": ("qwen3_moe", "GPTQ, W4A16"),
    "auto_round_awq": ("qwen3_moe", "AWQ, W4A16"),
    "modelopt_w4a16": ("qwen3_moe", "NVFP4, W4A16"),
    "modelopt_mixed": ("qwen3_moe", "NVFP4, W4A16"),
    "modelopt_blocks": ("llama", "FP8 blocks, W8A8"),
    "modelopt_w8a16": ("llama", "FP8, W8A16"),
    "ct_w4a8_fp8": ("qwen3_moe", "compressed-tensors, W4A8 in FP8"),
    "ct_w4a8_int8": ("llama", "compressed-tensors, W4A8 in int8"),
}


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_matches_its_reference(format, checkpoint, load, launched):
    model_type, label = FORMATS[format]
    folder, reference = checkpoint(model_type, format)
    loaded, served = (
        load(folder, allow_deprecated_quantization=True),
        Case(model_type, format).served,
    )
    assert {part: len(loaded.served(part)) for part in served} == served, [
        x for x in loaded.report if not x.served and "not quantized" not in x.detail
    ]
    assert {x.detail for x in loaded.report if x.served and x.part in ("linear", "moe")} == {label}
    assert error(loaded, reference) < (0.25 if "A8" in label else 0.05)
    assert launched <= loaded.preloaded
    assert all(
        ("tokens" in x) == ("W4A8" in label) for x in launched if x.startswith("marlin_gemm")
    )
