"""The folders that the quantization tools wrote, through vLLM's loaders and the plug-in."""

import pytest
from test_tool_checkpoints import DATA, distance, rounding_limit
from tool_checkpoints import IDS

# vLLM refuses most of the other folders, or their small sizes, before the plug-in sees them.
NAMES = [
    "auto_round_awq", "auto_round_mxfp4", "auto_round_mxfp8", "compressed_fp8",
    "compressed_fp8_static_experts", "compressed_mxfp4_fp8", "compressed_mxfp8", "compressed_quip",
    "compressed_w8a8", "compressed_w8a8_experts", "compressed_w8a8_static", "modelopt_fp8",
    "modelopt_fp8_channel", "modelopt_fp8_with_cache", "modelopt_mixed", "modelopt_mxfp8",
    "modelopt_fp8_experts", "modelopt_w4a16_nvfp4", "transformers_fbgemm",
]  # fmt: skip
_UNFUSED_MLPS = ("compressed_quip", "transformers_fbgemm")  # with transforms, or bounded scales
_ONLY_BF16 = ("modelopt_mxfp8",)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_has_its_tools_logits(name, load, launched):
    dtype = "bfloat16" if name in _ONLY_BF16 else "float16"
    loaded = load(DATA / name, dtype=dtype, allow_deprecated_quantization=True)
    left = [x for x in loaded.report if not x.served and "not quantized" not in x.detail]
    assert [x for x in left if x.part != "fusion" or name not in _UNFUSED_MLPS] == []
    loaded.allocate_caches(1)
    (logits,) = loaded.logits(list(IDS), [[IDS.shape[1]]])
    limit = 0.03 if name in _ONLY_BF16 else rounding_limit(DATA / name)
    assert distance(logits, DATA / name) < limit
    assert launched <= loaded.preloaded
