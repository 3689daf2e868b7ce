"""Each rank's share of a layer, loaded and run in turn, against the whole layer in fp32."""

import pytest
import torch
from loaded_model import DEVICE, MOST_TOKENS
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.oracle import base as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

TOKENS = 70


def inputs(reference):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(TOKENS, reference.config.hidden_size, generator=generator).bfloat16()


def assert_close(parts, exact, format):
    """A token whose router logits tie in bf16 may take another expert, so a few may be far off."""
    errors = (sum(parts) - exact).norm(dim=1) / exact.norm(dim=1)
    assert sum(parts).isfinite().all()
    assert errors.quantile(0.9) < (0.12 if "fp8" in str(format) else 0.03)
    assert all(part.norm() > 0.1 * exact.norm() for part in parts)


def whole_mlp(reference):
    result = reference.model.layers[0].mlp(inputs(reference).float()[None])
    return (result[0] if isinstance(result, tuple) else result).view(TOKENS, -1)


def share_of_mlp(loaded, reference, launched):
    assert any(name.startswith("model.layers.0.mlp.") for name in loaded.served("moe")) or (
        "model.layers.0.mlp.down_proj" in loaded.served("linear")
    ), loaded.report
    with loaded.running():
        result = loaded.model.model.layers[0].mlp(inputs(reference).to(DEVICE)).float().cpu()
    assert launched <= loaded.preloaded
    return result


@pytest.mark.parametrize(
    ("model_type", "format", "ranks"),
    [
        ("llama", "fp8", 2),
        ("llama", "ct_w4a16_asym", 2),
        ("llama", "fp8_static", 2),
        ("qwen3_moe", "ct_fp8_channel", 4),
        ("qwen3_moe", None, 2),
        ("qwen3_moe", "fp8", 2),
        ("qwen3_moe", "gptq", 2),
        ("qwen3_moe", "gptq", 4),  # the shards cut the experts' groups in two
        ("qwen3_moe", "awq", 4),
        ("qwen3_moe", "modelopt_nvfp4", 2),
        ("gpt_oss", "mxfp4", 2),
    ],
)
def test_tensor_parallel_mlps_add_up(model_type, format, ranks, checkpoint, load, launched):
    folder, reference = checkpoint(model_type, format)
    parts = [
        share_of_mlp(load(folder, rank=rank, ranks=ranks), reference, launched)
        for rank in range(ranks)
    ]
    assert_close(parts, whole_mlp(reference), format)


@pytest.mark.parametrize(("format", "ranks"), [("fp8", 2), ("gptq", 4), ("fp8_static", 4)])
def test_tensor_parallel_attention_adds_up(format, ranks, checkpoint, load):
    """With four ranks there are more ranks than KV heads, so vLLM repeats those."""
    folder, reference = checkpoint("qwen3_moe", format)
    x, parts = inputs(reference), []
    for rank in range(ranks):
        loaded = load(folder, rank=rank, ranks=ranks)
        loaded.allocate_caches(1)
        with loaded.step([TOKENS]) as positions:
            parts.append(
                loaded.model.model.layers[0].self_attn(positions, x.to(DEVICE)).float().cpu()
            )
    rotation = reference.model.rotary_emb(x.float(), torch.arange(TOKENS)[None])
    mask = torch.full((TOKENS, TOKENS), -torch.inf).triu(1)[None, None]
    exact = reference.model.layers[0].self_attn(x.float()[None], rotation, mask)[0][0]
    assert_close(parts, exact, format)


class PoisonedBatches(BatchedPrepareAndFinalize):
    """vLLM's reference for the batched layout, with NaN in the rows that are never written."""

    def prepare(self, *args, **kwargs):
        rows, _, meta, *_ = result = super().prepare(*args, **kwargs)
        for batch, count in zip(rows, meta.expert_num_tokens.tolist(), strict=False):
            batch[count:] = torch.nan
        return result


@pytest.mark.parametrize("layout", ["linear", "round_robin", "batched"])
@pytest.mark.parametrize(("model_type", "format"), [("qwen3_moe", "fp8"), ("qwen3_moe", "gptq")])
def test_expert_parallel_ranks_add_up(
    model_type, format, layout, checkpoint, load, launched, monkeypatch
):
    folder, reference = checkpoint(model_type, format)
    options = {"ranks": 4, "enable_expert_parallel": True}
    if layout == "batched":
        monkeypatch.setattr(
            FusedMoEConfig, "activation_format", FusedMoEActivationFormat.BatchedExperts
        )
        monkeypatch.setattr(
            oracle,
            "maybe_make_prepare_finalize",
            lambda moe, **_: PoisonedBatches(MOST_TOKENS, moe.num_local_experts, 1, moe.ep_rank),
        )
    elif layout == "round_robin":
        monkeypatch.setattr(
            "vllm.model_executor.layers.fused_moe.expert_map_manager."
            "determine_expert_placement_strategy",
            lambda *_, **__: "round_robin",
        )
        options["expert_placement_strategy"] = "round_robin"
    parts = []
    for rank in range(options["ranks"]):
        loaded = load(folder, rank=rank, **options)
        layer = loaded.model.get_submodule(loaded.served("moe")[0])
        held = (layer.expert_map >= 0).nonzero().flatten().tolist()
        assert held == list(
            range(16)[rank::4] if layout == "round_robin" else range(16)[4 * rank :][:4]
        )
        assert ("batched" in layer.quant_method.detail) == (layout == "batched")
        parts.append(share_of_mlp(loaded, reference, launched))
    assert_close(parts, whole_mlp(reference), format)
