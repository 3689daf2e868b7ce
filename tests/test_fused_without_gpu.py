"""The fused ops' plans, and what they refuse before any launch."""

import pytest
import torch
from planned_calls import E4M3, F16, F32, new

import cutegen
from cutegen import Router
from cutegen.generator import plan

I64 = torch.int64


def mlp(format="int4", *experts, **packing):
    weight = cutegen.quantize_weight(torch.randn(*experts, 256, 256), format)
    return cutegen.pack_experts(weight, weight, weight, **packing)


def defaults(op):
    angles = {"positions": new(5, dtype=I64), "cos_sin": new(99, 64), "slots": new(5, dtype=I64)}
    keys = {x: new(5, 2, 128) for x in "kv"} | {f"{x}_cache": new(3, 16, 2, 128) for x in "kv"}
    latent = {"latent": new(5, 512), "rope": new(5, 64), "cache": new(3, 16, 576)}
    return {
        "rms_norm": {"x": new(5, 256), "weight": new(256)},
        "moe_route": {"x": new(5, 256), "router": Router(new(64, 256), 4)},
        "rope_append_kv": {"q": new(5, 8, 128), **keys, **angles},
        "rope_append_latent": {"q": new(5, 8, 64), **latent, **angles},
        "project_heads": {"x": new(5, 4, 128), "weight": new(4, 64, 128)},
        "fused_mlp": {"x": new(5, 256), "mlp": mlp()},
    }[op]


def ops_of(op, arch="sm90", **changes):
    with cutegen.override(arch=arch):
        kernels = plan(getattr(cutegen, op), **defaults(op) | changes).kernels
    return [name.split(f"_{arch}")[0] for name in kernels]


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm120"])
@pytest.mark.parametrize(
    "op", ["rms_norm", "rope_append_kv", "rope_append_latent", "project_heads"]
)
def test_an_op_is_one_kernel(op, arch):
    assert ops_of(op, arch) == [op]


@pytest.mark.parametrize(
    ("tokens", "hidden", "adds", "expected"),
    [
        (5, 256, True, ["router_logits", "rms_norm"]),
        (5000, 256, True, ["rms_norm", "router_logits", "router_topk"]),
        (5000, 256, False, ["router_logits", "rms_norm", "router_topk"]),
        (5, 16384, True, ["rms_norm", "router_logits", "router_topk"]),
    ],
)
def test_a_norm_takes_the_top_k_of_a_few_narrow_rows(tokens, hidden, adds, expected):
    given = {"x": new(tokens, hidden), "weight": new(hidden), "router": Router(new(64, hidden), 4)}
    assert ops_of("rms_norm", **given, residual=new(tokens, hidden) if adds else None) == expected


def test_only_a_large_fp8_mlp_requantizes_in_its_gemm():
    packed = mlp("fp8-block", activation_dtype=E4M3)
    assert "activate_quantize" in ops_of("fused_mlp", mlp=packed)
    large = {"x": new(40000, 256), "mlp": packed}
    assert ops_of("fused_mlp", **large) == ["quantize_fp8", "grouped_gemm", "blockwise_gemm"]
    with cutegen.override(batch_invariant=True):
        assert "activate_quantize" in ops_of("fused_mlp", **large)


def routed(experts=64, top_k=4, **options):
    return {"router": Router(new(experts, 256), top_k, **options)}


REFUSED = [
    ("rms_norm", {"x": new(2, 5, 256)}, r"x has shape \[2, 5, 256\]"),
    ("rms_norm", {"x": new(5, 252), "weight": new(252)}, "multiple of 8"),
    ("rms_norm", {"weight": new(256, dtype=F32)}, "weight is torch.float32"),
    ("rms_norm", {"weight": new(512)[::2]}, "weights are never copied"),
    ("rms_norm", {"residual": new(4, 256)}, "residual must match x"),
    ("rms_norm", {"eps": -1.0}, "eps is -1.0"),
    ("rms_norm", {"eps": None}, "eps is None"),
    ("rope_append_kv", {"eps": None}, "eps is None"),
    ("rope_append_latent", {"eps": None}, "eps is None"),
    ("rms_norm", {"out_dtype": F16}, "out_dtype is torch.float16"),
    ("rms_norm", {"out_dtype": torch.int8, "block_scales": True}, "out_dtype is torch.int8"),
    ("rms_norm", {"out_dtype": E4M3, "power_of_two": True}, "needs block_scales"),
    ("rms_norm", {"static_scale": new(1, dtype=F32)}, "static_scale is given"),
    ("rms_norm", {"is_padding": new(5, dtype=torch.bool)}, "is_padding"),
    ("rms_norm", {"router": Router(None, 4)}, "router.weight is None"),
    ("moe_route", {"router": new(64, 256)}, "router"),
    ("moe_route", {"router": Router(new(64, 128), 4)}, r"router.weight has shape \[64, 128\]"),
    ("moe_route", routed(top_k=33), "top_k is 33"),
    ("moe_route", routed(groups=5), "groups is 5"),
    ("moe_route", routed(groups=8, top_groups=9), "top_groups is 9"),
    ("moe_route", routed(top_k=9, groups=8), "top_k is 9"),
    ("moe_route", routed(shared_experts=29), "shared_experts is 29"),
    ("moe_route", routed(bias=new(64)), "router.bias is torch.bfloat16"),
    ("moe_route", routed(selection_bias=new(63, dtype=F32)), "router.selection_bias has shape"),
    ("moe_route", {"is_padding": new(6, dtype=torch.bool)}, r"is_padding has shape \[6\]"),
    ("rope_append_kv", {"q": new(5, 8, 64)}, "k_cache's head dim"),
    ("rope_append_kv", {"v": new(4, 2, 128)}, r"v has shape \[4, 2, 128\]"),
    ("rope_append_kv", {"cos_sin": new(99, 24)}, "cos_sin has 24 columns"),
    ("rope_append_kv", {"positions": new(5, dtype=F32)}, "positions is torch.float32"),
    ("rope_append_kv", {"k_norm": new(64)}, r"k_norm has shape \[64\]"),
    ("rope_append_kv", {"k_scale": 0.0}, "k_scale"),
    ("rope_append_latent", {"q": new(5, 8, 128)}, r"q has shape \[5, 8, 128\]"),
    ("rope_append_latent", {"latent": new(5, 448)}, "the key's 576 columns"),
    ("rope_append_latent", {"norm_weight": new(576)}, r"norm_weight has shape \[576\]"),
    ("project_heads", {"weight": new(4, 60, 128)}, "N a multiple of 8"),
    ("project_heads", {"x": new(5, 4, 1024), "weight": new(4, 64, 1024)}, "from 8 to 512"),
    ("project_heads", {"x": new(5, 3, 128)}, r"x has shape \[5, 3, 128\]"),
    ("project_heads", {"out": new(5, 4, 64)}, r"out has shape \[5, 4, 64\]"),
    ("fused_mlp", {"mlp": mlp("int4", 2)}, "mlp has 2 experts"),
    ("fused_mlp", {"x_scale": new(5, 2, dtype=F32)}, "packed for W8A8"),
    ("fused_mlp", {"activation": "tanh"}, "tanh"),
    ("fused_mlp", {"x": new(5, 128)}, r"x has shape \[5, 128\]"),
]


def test_a_router_names_an_unknown_scoring():
    with pytest.raises(cutegen.ArgumentError, match="scoring is 'tanh'"):
        routed(scoring="tanh")


@pytest.mark.parametrize(("op", "changes", "message"), REFUSED)
def test_bad_arguments(op, changes, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        ops_of(op, **changes)
