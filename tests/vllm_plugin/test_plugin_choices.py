"""Which layers the plug-in takes, what it says of the others, and what it loads ahead of time."""

import json
import logging
import random
import shutil

import pytest
import torch
from loaded_model import DEVICE, LONGEST, MOST_REQUESTS, MOST_TOKENS
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

import cutegen
from cutegen import _settings
from cutegen.generator import plan
from cutegen.vllm import _attention, _attention_plans, _selection, _served, _worker
from cutegen.vllm._report import Declined

PARTS = ("attention", "linear", "moe")


@pytest.fixture
def said(caplog, monkeypatch):
    """Give the plug-in's log, which vLLM's logger would not pass on."""
    monkeypatch.setattr(_worker, "logger", logging.getLogger("plug-in"))
    caplog.set_level(logging.INFO, "plug-in")
    return caplog


def edited(folder, tmp_path, config=lambda config: None, tensors=lambda tensors: None):
    """Return a copy of a checkpoint, after the two functions have changed it in place."""
    copy = shutil.copytree(folder, tmp_path / "edited")
    config(settings := json.loads((copy / "config.json").read_text()))
    (copy / "config.json").write_text(json.dumps(settings))
    tensors(stored := load_file(copy / "model.safetensors"))
    save_file(stored, copy / "model.safetensors")
    return copy


def test_the_table_has_every_layer_and_each_reason(checkpoint, load, said):
    load(checkpoint("qwen3_moe", "fp8")[0])
    (table,) = [x for x in said.messages if x.startswith("cutegen serves")]
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "cutegen serves 14 of 16 layers:",
        "Layer Part Kernels Format, or the reason for staying with vLLM",
        "model.layers.{0-1}.self_attn.qkv_proj linear cutegen FP8 blocks, W8A8",
        "model.layers.{0-1}.self_attn.o_proj linear cutegen FP8 blocks, W8A8",
        "model.layers.{0-1}.self_attn.attn attention cutegen bfloat16 cache",
        "model.layers.{0-1}.mlp.gate linear vLLM it is not quantized",
        "model.layers.{0-1}.mlp.experts.routed_experts moe cutegen FP8 blocks, W8A8",
        "model.layers.{0-1} fusion cutegen norms, quantizers, the router's top-k",
        "model.layers.{0-1}.self_attn fusion cutegen Q and K norms, RoPE and the cache append",
        "model.layers.{0-1}.mlp.experts fusion cutegen router with its GEMM",
    ]


@pytest.mark.parametrize("value", ["attention", "linear", "moe", " MoE, attention "])
def test_only_the_listed_parts_are_taken(value, checkpoint, load, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", value)
    loaded = load(checkpoint("qwen3_moe", "gptq")[0])
    for part in PARTS:
        assert bool(loaded.served(part)) == (part in value.lower())
        assert loaded.served(part) or loaded.reasons(part) == {f"CUTEGEN_VLLM leaves out {part}"}
    backends = {layer.get_attn_backend().get_name() for layer in loaded.attention}
    assert (backends == {"CUTEGEN"}) == ("attention" in value)


@pytest.mark.parametrize(
    ("options", "part", "reason"),
    [
        ({"attention_backend": "TRITON_ATTN"}, "attention", "ask for the back end TRITON_ATTN"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "attention", "kv_cache_dtype not supported"),
        ({"moe_backend": "triton"}, "moe", "--moe-backend asks for triton"),
        ({"linear_backend": "cutlass"}, "linear", "--linear-backend asks for cutlass"),
        ({"enable_lora": True}, "linear", "LoRA is on"),
        ({"hf_overrides": {"head_dim": 576}, "load_format": "dummy"}, "attention", "512"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cutegen_cannot_honor_stays_with_vllm(options, part, reason, checkpoint, load):
    loaded = load(checkpoint("qwen3_moe", "gptq" if part == "attention" else "fp8")[0], **options)
    assert not loaded.served(part)
    assert all(reason in each for each in loaded.reasons(part))
    assert any(loaded.served(other) for other in PARTS)


def test_a_weight_that_cannot_be_packed_leaves_its_layer_as_it_was(checkpoint, load, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.down_proj.scales"][0, 0] = torch.inf

    loaded = load(edited(checkpoint("llama", "gptq")[0], tmp_path, tensors=spoil))
    entry, fusion = [entry for entry in loaded.report if not entry.served]
    assert entry.layer == "model.layers.1.mlp.down_proj" and "finite" in entry.detail
    assert fusion.layer == "model.layers.1.mlp" and "finite" in fusion.detail
    layer = loaded.model.get_submodule(entry.layer)
    assert type(layer.quant_method).__module__.startswith("vllm.") and layer.qweight.numel()


@pytest.mark.parametrize("format", ["ct_int8", "ct_int8_static"])
def test_int8_activations_with_zero_points_stay_with_vllm(format, checkpoint, load, tmp_path):
    def asymmetric(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["input_activations"]["symmetric"] = False

    loaded = load(edited(checkpoint("llama", format)[0], tmp_path, asymmetric), load_format="dummy")
    assert not loaded.served("linear")
    assert all("zero points" in reason for reason in loaded.reasons("linear"))


@pytest.mark.parametrize("format", ["fp8_static", "fbgemm"])
def test_a_static_scale_or_a_bound_on_dynamic_ones_clips_the_input(format, checkpoint, load):
    loaded = load(checkpoint("llama", format)[0], allow_deprecated_quantization=True)
    layer, limit = loaded.model.model.layers[0].self_attn.qkv_proj, {"fbgemm": 1200}.get(format, 64)
    x = (limit * torch.randn(9, 512, device=DEVICE)).bfloat16()
    with loaded.running():
        assert torch.equal(layer(x), layer(x.clamp(-limit, limit)))
        assert not torch.equal(layer(x), layer(x.clamp(-0.75 * limit, 0.75 * limit)))


def test_all_experts_take_the_largest_static_scales(checkpoint, load, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.mlp.experts.5.up_proj.input_scale"].fill_(0.5)
        tensors["model.layers.0.mlp.experts.9.down_proj.input_scale"].fill_(0.25)

    loaded = load(edited(checkpoint("qwen3_moe", "modelopt_fp8")[0], tmp_path, tensors=enlarge))
    state = loaded.model.get_submodule(loaded.served("moe")[0]).quant_method.experts.state_dict()
    assert [state[f"{x}.input_scale"].item() for x in ("up", "down")] == [0.5, 0.25]


def test_a_ue8m0_checkpoint_gets_power_of_two_activation_scales(checkpoint, load, tmp_path):
    def ue8m0(config):
        config["quantization_config"]["scale_fmt"] = "ue8m0"

    loaded = load(edited(checkpoint("qwen3_moe", "fp8")[0], tmp_path, ue8m0))
    quantizers = [name for name in loaded.preloaded if "quantize" in name]
    assert {name.partition("_sm")[0] for name in quantizers} == {"quantize_fp8", "moe_quantize"}
    assert all("pow2" in name for name in quantizers)


def test_fused_nvfp4_projections_keep_their_own_global_scales(checkpoint, load, tmp_path):
    def double_k(tensors):
        tensors["model.layers.0.self_attn.k_proj.weight_scale_2"] *= 2

    folder, reference = checkpoint("qwen3_moe", "modelopt_nvfp4")
    loaded, x = load(edited(folder, tmp_path, tensors=double_k)), torch.randn(9, 512).bfloat16()
    whole = reference.model.layers[0].self_attn
    exact = torch.cat(
        [whole.q_proj(x.float()), 2 * whole.k_proj(x.float()), whole.v_proj(x.float())], 1
    )
    with loaded.running():
        ours = loaded.model.model.layers[0].self_attn.qkv_proj(x.to(DEVICE))[0]
    torch.testing.assert_close(ours.float().cpu(), exact, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("strategy", ["tensor", "channel", "block"])
def test_fp8_weights_without_quantized_activations(strategy, checkpoint, load, tmp_path):
    def weight_only(config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["input_activations"], group["weights"]["strategy"] = None, strategy
        if strategy != "block":
            del group["weights"]["block_structure"]

    def rescale(tensors):
        for index, name in enumerate(name for name in tensors if name.endswith("weight_scale")):
            rows = len(codes := tensors[name.removesuffix("_scale")])
            shape = {"tensor": [1], "channel": [rows, 1]}.get(strategy, tensors[name].shape)
            tensors[name] = (1 + index + torch.rand(shape)) / 2**14
            factors = tensors[name].view(shape[0], -1)
            for dim, size in enumerate(codes.shape):
                factors = factors.repeat_interleave(size // factors.shape[dim], dim)
            values[name.split(".weight")[0]] = codes.float() * factors

    values, x = {}, torch.randn(9, 512).bfloat16()
    loaded = load(edited(checkpoint("llama", "ct_fp8")[0], tmp_path, weight_only, rescale))
    assert len(loaded.served("linear")) == 8
    weight = torch.cat([values[f"model.layers.0.self_attn.{name}_proj"] for name in "qkv"])
    with loaded.running():
        ours = loaded.model.model.layers[0].self_attn.qkv_proj(x.to(DEVICE)).float().cpu()
    assert (ours - x.float() @ weight.T).norm() < 0.01 * ours.norm()


def test_an_input_that_the_model_has_quantized_is_taken_as_it_is(checkpoint, load):
    loaded = load(checkpoint("llama", "fp8")[0])
    layer = loaded.model.model.layers[0].self_attn.qkv_proj
    x = torch.randn(9, 512, device=DEVICE).bfloat16()
    quantized = cutegen.quantize_fp8(x, power_of_two=False)
    with loaded.running():
        given = QuantizedActivation(*quantized, x.dtype, x.shape, kFp8Dynamic128Sym)
        assert torch.equal(layer(given), layer(x))


def attention_layer(loaded, **options):
    with set_current_vllm_config(loaded.config), torch.device(DEVICE):
        torch.set_default_dtype(torch.bfloat16)
        try:
            return Attention(8, 128, 0.1, 2, cache_config=loaded.config.cache_config, **options)
        finally:
            torch.set_default_dtype(torch.float32)


def test_an_attention_option_that_cutegen_lacks_is_never_dropped(checkpoint, load):
    loaded = load(checkpoint("llama", None)[0])
    assert attention_layer(loaded, prefix="plain").get_attn_backend().get_name() == "CUTEGEN"
    # vLLM's own choice cannot take this option either, and says so.
    with pytest.raises(ValueError, match="use_alibi_sqrt is not supported by backend FLASH_ATTN"):
        attention_layer(loaded, prefix="odd", alibi_slopes=[0.5] * 8, use_alibi_sqrt=True)


def test_fp8_queries_keys_and_values_from_the_model_use_its_scales(checkpoint, load, launched):
    loaded = load(checkpoint("llama", None)[0], kv_cache_dtype="fp8")
    layer = attention_layer(loaded, prefix="quantized", query_pre_quantized=True)
    scales = 0.5, 0.25, 2.0
    for buffer, value in zip((layer._q_scale, layer._k_scale, layer._v_scale), scales, strict=True):
        buffer.fill_(value)
    loaded.attention = [layer]
    codes = [torch.randn(40, n * 128, device=DEVICE).to(torch.float8_e4m3fn) for n in (8, 2, 2)]
    results = []
    for given in (codes, [x.bfloat16() * scale for x, scale in zip(codes, scales, strict=True)]):
        loaded.allocate_caches(2)
        with loaded.step([39, 1]):
            results.append(layer(*given, output_dtype=torch.bfloat16))
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


def test_a_batch_that_is_not_causal_sees_its_window_on_both_sides(checkpoint, load):
    loaded = load(checkpoint("llama", None)[0])
    loaded.attention = [attention_layer(loaded, prefix="both", per_layer_sliding_window=3)]
    loaded.allocate_caches(1)
    q, k = (torch.zeros(9, n * 128, dtype=torch.bfloat16, device=DEVICE) for n in (8, 2))
    with loaded.step([9], causal=False) as positions:
        means = loaded.attention[0](q, k, k + positions[:, None])[:, 0]
    assert means.tolist() == [1, 1.5, 2, 3, 4, 5, 6, 6.5, 7]


@pytest.mark.parametrize("heads", [(32, 4, 128), (8, 8, 64), (12, 1, 256), (28, 4, 128)], ids=str)
def test_no_batch_needs_an_attention_kernel_that_was_not_listed(heads):
    impl = _attention.CutegenAttention(heads[0], heads[2], 0.1, heads[1], None, None, "auto")
    served = _attention_plans.ServedAttention(impl, *[torch.bfloat16] * 3, heads[2])
    limits = _served.Limits(tokens=8192, requests=256, length=32768)
    needs, rng = served.needs(limits), random.Random(0)
    for _ in range(400):
        requests = round(limits.requests ** rng.random())
        longest = round((limits.tokens - requests + 1) ** rng.random() ** 2)
        tokens = rng.randint(longest + requests - 1, min(longest * requests, limits.tokens))
        call = plan(served.call_with, requests, tokens, longest, limits.length)
        assert set(call.kernels) <= set(needs.kernels)
        assert call.workspace_bytes <= needs.unprofiled_bytes


def test_the_workspace_is_held_while_vllm_measures_free_memory(checkpoint, load, monkeypatch):
    loaded, held = load(checkpoint("llama", None)[0]), []
    impl = loaded.attention[0].impl
    served = _attention_plans.ServedAttention(impl, *[torch.bfloat16] * 3, impl.head_size)
    workspace = plan(served.call_with, MOST_REQUESTS, MOST_TOKENS, 20, LONGEST).workspace_bytes
    empty = torch.empty
    monkeypatch.setattr(_worker.torch, "empty", lambda n, **x: held.append(n) or empty(n, **x))
    assert loaded.worker.determine_available_memory() == 1 << 30
    assert held[0] >= workspace > 0


def test_vllms_batch_invariance_is_passed_on(checkpoint, load, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    loaded = load(checkpoint("llama", "gptq")[0])
    assert _settings.current().batch_invariant and len(loaded.served("attention")) == 2
    assert not any(name.startswith("decode") for name in loaded.preloaded)


def test_a_bundle_is_loaded_and_what_it_lacks_is_named(checkpoint, load, said, monkeypatch):
    bundles = []
    monkeypatch.setenv("CUTEGEN_VLLM_BUNDLE", "my bundle")
    monkeypatch.setattr(cutegen, "load", bundles.append)
    monkeypatch.setattr(cutegen.generator, "preload", lambda names: names[:1])
    load(checkpoint("llama", None)[0])
    assert bundles == ["my bundle"]
    assert "cutegen build --add --arch sm90 --out 'my bundle' append_kv_" in said.text


def test_a_hand_fused_model_stays_with_vllm(checkpoint, load):
    config = load(checkpoint("llama", None)[0]).config
    config.model_config.hf_config.architectures = ["DeepseekV4ForCausalLM"]
    for part in PARTS:
        with pytest.raises(Declined, match="fused kernels"):
            _selection.check_engine(part, config)
