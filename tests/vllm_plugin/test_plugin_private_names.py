"""One test for each of the plug-in's uses of vLLM's private names, against the real classes."""

import ast
import inspect
import re
from functools import partial

import pytest
import torch
from checkout import ROOT
from loaded_model import DEVICE
from vllm import envs
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from vllm.model_executor.model_loader import base_loader
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import WorkerBase

import cutegen.vllm
from cutegen.vllm import _private


def test_each_use_has_a_test_here():
    source = ast.parse((ROOT / "cutegen/vllm/_private.py").read_text())
    uses = [x.name for x in source.body if isinstance(x, ast.FunctionDef | ast.ClassDef)]
    names = [re.sub("(?<!^)(?=[A-Z])", "_", x).lower() for x in uses if not x.startswith("_")]
    assert len(names) > 10 and [x for x in names if f"test_{x}" not in globals()] == []


def test_on_new_worker(checkpoint, load):
    config, seen = load(checkpoint("llama", None)[0]).config, []
    _private.on_new_worker(seen.append)
    _private.on_new_worker(lambda worker: seen.append(worker.vllm_config))  # replaces the first
    WorkerBase(config, 0, 0, "")
    assert seen == [config]
    assert "super().__init__(" in inspect.getsource(Worker.__init__)


@pytest.fixture
def bare_worker():
    return Worker.__new__(Worker)


def test_around_model_loading(bare_worker):
    _private.around_model_loading(bare_worker, lambda original, **given: (original.__func__, given))
    assert bare_worker.load_model(load_dummy_weights=True) == (
        Worker.load_model,
        {"load_dummy_weights": True},
    )


def test_around_memory_profiling(bare_worker):
    _private.around_memory_profiling(bare_worker, lambda original: original.__func__)
    assert bare_worker.determine_available_memory() is Worker.determine_available_memory


def test_around_weight_processing(checkpoint, load):
    loaded, shapes = load(checkpoint("llama", "gptq")[0]), []
    _private.around_weight_processing(
        lambda _, model, *rest: shapes.append(model.model.layers[0].mlp.down_proj.qweight.shape)
    )
    type(loaded.worker).load_model(reloaded := _with_fresh_layers(loaded.worker))
    assert shapes == [(768 // 8, 512)] and reloaded.model is not loaded.model
    assert "process_weights_after_loading(model" in inspect.getsource(base_loader.BaseModelLoader)


def _with_fresh_layers(worker):
    worker.vllm_config.compilation_config.static_forward_context.clear()
    return worker


def test_on_attention_selection(checkpoint, load):
    loaded, seen = load(checkpoint("gemma2", None)[0]), []
    _private.on_attention_selection(lambda *given: seen.append(given))
    type(loaded.worker).load_model(_with_fresh_layers(loaded.worker))
    layer, arguments, requested, selector = seen[0]
    assert layer is loaded.worker.model.model.layers[0].self_attn.attn
    assert layer.get_attn_backend().get_name() != "CUTEGEN"
    assert (arguments["logits_soft_cap"], requested, selector.has_sliding_window) == (3, None, True)
    # An argument that is new here may change what attention computes.
    assert list(arguments) == [
        "self", "num_heads", "head_size", "scale", "num_kv_heads", "alibi_slopes", "use_alibi_sqrt",
        "cache_config", "quant_config", "logits_soft_cap", "per_layer_sliding_window", "prefix",
        "attn_type", "kv_sharing_target_layer_name", "mm_prefix_clamp_sliding_window",
        "use_mm_prefix", "attn_backend", "head_size_v", "query_pre_quantized", "extra_impl_args",
    ]  # fmt: skip


def test_on_attention_selection_of_a_latent_layer(checkpoint, load):
    loaded, seen = load(checkpoint("deepseek_v3", "fp8")[0]), []
    ours = loaded.model.model.layers[0].self_attn.mla_attn.mla_attn
    assert ours.attn_backend.get_name() == ours.prefill_backend.get_name() == "CUTEGEN_MLA"
    _private.on_attention_selection(lambda *given: seen.append(given))
    type(loaded.worker).load_model(_with_fresh_layers(loaded.worker))
    layer, arguments, _, selector = seen[0]
    assert selector.use_mla and layer.prefill_backend.get_name() != "CUTEGEN_MLA"
    assert list(arguments) == [
        "self", "num_heads", "scale", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim",
        "q_lora_rank", "kv_lora_rank", "kv_b_proj", "dcp_q_replicate", "cache_config",
        "quant_config", "prefix", "attn_backend", "use_sparse", "indexer", "topk_indices_buffer",
        "index_group_builder", "non_causal_multi_token_decode", "shardq_eligible", "sliding_window",
        "prefill_backend_cls", "kv_sharing_target_layer_name", "writes_shared_kv_cache",
        "extra_impl_args",
    ]  # fmt: skip


def test_replace_indexer(load_case, monkeypatch):
    loaded, seen = load_case("deepseek_v32-fp8")[0], []
    from vllm.models.deepseek_v32 import attention

    first, second = (layer.indexer for layer in loaded.attention)
    _private.replace_indexer(first, int, lambda *given: seen.append(given))
    assert first.k_cache.get_attn_backend() is int
    real = inspect.signature(attention.sparse_attn_indexer).parameters
    assert [list(real)[i] for i in (1, 2, 3, 6, 13)] == [
        "k_cache_prefix", "kv_cache", "q_quant", "weights", "topk_indices_buffer",
    ]  # fmt: skip
    monkeypatch.setattr(attention, "sparse_attn_indexer", lambda *_, **__: seen.append("vLLM's"))
    _private.replace_indexer(second, int, None)
    with loaded.running():
        loaded.model(*torch.zeros(2, 5, dtype=torch.int64, device=first.wq_b.weight.device))
    (q, weights, cache, buffer), other = seen
    assert (q.shape, weights.shape, other) == ((5, 64, 128), (5, 64), "vLLM's")
    assert cache is first.k_cache.kv_cache and buffer is loaded.model.model.topk_indices_buffer


def test_replace_query_rope(load_case):
    loaded, seen = load_case("deepseek_v32-fp8")[0], []
    _private.replace_query_rope(lambda *given, **options: seen.append((given, options)))
    with loaded.running():
        loaded.model(*torch.zeros(2, 5, dtype=torch.int64, device=DEVICE))
    layer, ((q, weights, positions, table), options) = loaded.attention[0], seen[0]
    assert (q.shape, weights.shape, positions.shape) == ((5, 64, 128), (5, 64), (5,))
    assert options["latent_q"].shape == (5, layer.num_heads, 64) and not options["interleaved"]
    assert options["scale"] == pytest.approx((64 * 128) ** -0.5)
    assert table is layer.indexer_rope_emb.cos_sin_cache
    assert options["latent_cos_sin"] is layer.rotary_emb.cos_sin_cache
    assert cutegen.vllm._sparse._rope_queries(q, weights, positions, table, **options) is not None


def described(value, number):
    """Return what Triton would compile for, and `number` of a tensor's sum of magnitudes."""
    if not isinstance(value, torch.Tensor):
        return value
    strides = [(stride == 1, stride % 16 == 0) for stride in value.stride()]
    return value.shape, strides, value.dtype, number(value.double().abs().nansum().item())


def calls_with_and_without_fusion(name, load_case, monkeypatch):
    """Return the arguments of one of the model's kernels, in layers with and without an indexer."""
    loaded, calls = load_case("glm_moe_dsa-fp8", kv_cache_dtype="fp8")[0], []
    from vllm.models.deepseek_v32 import attention

    def record(*args, **kwargs):
        kwargs = {"indexer_cache_shuffled": False, "index_k_out": None} | kwargs
        for output in {"kv_c_out", "k_pe_out"} & set(kwargs):
            kwargs[output].zero_()
        describe = partial(
            described, number=partial(pytest.approx, rel=1e-3) if len(calls) % 2 else float
        )
        calls.append([*map(describe, args), {k: describe(x) for k, x in kwargs.items()}])
        raise StopIteration

    loaded.allocate_caches(2)
    monkeypatch.setattr(attention, name, record)
    x = torch.randn(5, 512, device=DEVICE).bfloat16()
    with loaded.step([2, 3]) as positions:
        for layer in loaded.attention:
            for forward in (layer.forward, layer.forward.vllms_forward):
                with pytest.raises(StopIteration):
                    forward(positions, x)
    return calls[::2], calls[1::2]


def test_append_sparse_keys(load_case, monkeypatch):
    ours, vllms = calls_with_and_without_fusion("fused_norm_rope", load_case, monkeypatch)
    assert ours == vllms and [x[-1]["has_indexer"] for x in ours] == [True, False]


def test_rope_sparse_queries(load_case, monkeypatch):
    ours, vllms = calls_with_and_without_fusion("fused_q", load_case, monkeypatch)
    assert ours == vllms and [x[-1]["has_indexer"] for x in ours] == [True, False]


def test_declare_variable(monkeypatch):
    keys = []
    for value in ("linear", "moe,linear", "linear moe"):
        monkeypatch.setenv("CUTEGEN_VLLM", value)
        cutegen.vllm.register()
        keys.append(envs.compile_factors()["CUTEGEN_VLLM"])
    assert keys[0] != keys[1] == keys[2]


def test_attention_scales(checkpoint, load):
    loaded = load(checkpoint("llama", "ct_w4a16", "bfloat16", True)[0], kv_cache_dtype="fp8")
    _, k_scale, v_scale = _private.attention_scales(loaded.attention[1])
    assert (k_scale.item(), v_scale.item()) == (0.046875, 14)


def test_attention_layer_with():
    assert _private.attention_scales(_private.attention_layer_with(0.5)) == (0.5, 0.5, 0.5)


def test_refuse_quantized_input(checkpoint, load, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", "attention")
    layer = load(checkpoint("llama", "fp8")[0], linear_backend="cutlass").model.model.layers[0]
    assert get_input_quant_key(layer.mlp.down_proj) is not None
    _private.refuse_quantized_input(layer.mlp.down_proj)
    assert get_input_quant_key(layer.mlp.down_proj) is None


@pytest.fixture
def experts(checkpoint, load, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", "attention")
    return load(checkpoint("qwen3_moe", "gptq")[0]).model.model.layers[0].mlp.experts


def test_loaded_expert_biases(experts):
    layer = experts.routed_experts
    assert _private.loaded_expert_biases(layer) == set()
    bias = torch.nn.Parameter(torch.zeros(16, 512), requires_grad=False)
    layer.weight_loader(bias, torch.ones(512), "experts.w2_bias", "w2", 0)
    assert _private.loaded_expert_biases(layer) == {"w2_bias"}


def test_expert_routing_tables(experts):
    assert _private.expert_routing_tables(experts.routed_experts) is None


def test_replace_moe_method(experts):
    _private.replace_moe_method(experts.routed_experts, method := object())
    assert experts.routed_experts.quant_method is method


def test_attention_name(checkpoint, load):
    layer = load(checkpoint("llama", None)[0]).attention[1]
    assert _private.resolved_name(_private.attention_name(layer)) == layer.layer_name


def test_resolved_name():
    assert _private.resolved_name("model.layers.1") == "model.layers.1"


def test_moe_name(checkpoint, load):
    loaded = load(checkpoint("qwen3_moe", "gptq")[0])
    runners = [layer.mlp.experts for layer in loaded.model.model.layers]
    with loaded.running():
        assert [_private.moe_runner(_private.moe_name(x)) for x in runners] == runners


def test_moe_runner(checkpoint, load):
    loaded = load(checkpoint("qwen3_moe", "gptq")[0])
    runner = loaded.model.model.layers[1].mlp.experts
    with loaded.running():
        assert _private.moe_runner(runner.layer_name) is runner


def test_shared_expert(experts, checkpoint, load):
    assert _private.shared_expert(experts) is None
    block = load(checkpoint("deepseek_v3", "fp8")[0]).model.model.layers[1].mlp
    assert _private.shared_expert(block.experts) is block.shared_experts


def test_routes_by_token_id(experts):
    from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router

    source = inspect.getsource(fused_topk_bias_router)
    assert "self._hash_indices_table =" in source and "self.bias_vl =" in source
    assert not _private.routes_by_token_id(experts.router)
    experts.router._hash_indices_table = torch.zeros(1)
    assert _private.routes_by_token_id(experts.router)


def test_reduce_moe_output(experts):
    parameters = inspect.signature(experts._maybe_reduce_final_output).parameters
    assert list(parameters) == ["states", "trunc_size", "output_is_reduced"]
    assert _private.reduce_moe_output(experts, x := torch.ones(2, 512)) is x


def test_has_hooks_between():
    first, second = torch.nn.Identity(), torch.nn.Identity()
    for register in (first.register_forward_hook, second.register_forward_pre_hook):
        with register(print):
            assert _private.has_hooks_between(first, second)
            assert not _private.has_hooks_between(second, first)


def test_chosen_by_hand():
    abstract = {name for name in FusedMoEExpertsModular.__abstractmethods__ if name[0] == "_"}
    answered = {name for name in vars(_private.ChosenByHand) if name.startswith("_supports_")}
    assert abstract == answered
