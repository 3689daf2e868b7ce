"""Random calls of the fused ops, in the form of launcher_cases.py."""

from functools import partial

import torch
from launcher_cases import U8, each, indices, maybe, padded, size
from mock_cuda import At
from planned_calls import BF16, E4M3, F32, blocks, fp8, new

import cutegen
from cutegen.ops import mlp


def _router(random, hidden):
    """Return a router, and the launchers' fields for it."""
    groups = random.choice([1, 1, 6])
    experts = groups * random.choice([16, 20])
    fields = {"top_k": size(random, 8), "groups": groups, "top_groups": -(-groups // 2)}
    fields |= {"renormalize": random.random() < 0.5, "shared_experts": random.choice([0, 2])}
    fields |= {x: maybe(random, new(experts, dtype=F32)) for x in ("bias", "selection_bias")}
    scoring = random.choice(["softmax", "sigmoid"])
    router = cutegen.Router(padded(random, experts, hidden), scoring=scoring, scale=2.5, **fields)
    return router, fields | {"is_sigmoid": scoring == "sigmoid", "routed_scale": 2.5}


def _logits(launches, router, tokens):
    experts, hidden = router.weight.shape
    return At(launches[-1][1]["logits"], (tokens, -(-hidden // 1024), experts), 4)


def route(random):
    x = padded(random, size(random, 3000), size(random, 4096, 8))
    router, fields = _router(random, x.shape[1])
    fields["is_padding"] = maybe(random, new(len(x), dtype=torch.bool))
    results, launches = yield partial(cutegen.moe_route, x, router, is_padding=fields["is_padding"])
    (first, _), (second, _), logits = *launches, _logits(launches, router, len(x))
    fields |= {"logits": logits, "topk_weights": results[0], "topk_ids": results[1]}
    return [(first, {"x": x, "weight": router.weight, "logits": logits}), (second, fields)]


def norm(random):
    tokens, columns = size(random, 3000), 2048 - 16 * random.randrange(100)
    x, residual = padded(random, tokens, columns), maybe(random, padded(random, tokens, columns))
    given = {"x": x, "weight": new(columns), "residual": residual, "eps": 1e-5}
    options, more = random.choice(
        [
            ({}, {}),
            ({"out_dtype": E4M3, "block_scales": True}, {"power_of_two": True}),
            ({"out_dtype": torch.int8}, {"static_scale": maybe(random, new(1, dtype=F32))}),
        ]
    )
    router, selection = _router(random, columns) if random.random() < 0.6 else (None, {})
    results, launches = yield partial(cutegen.rms_norm, **given, **options, **more, router=router)
    names = ["out", *["scale"] * bool(options), *["out_residual"] * (residual is not None)]
    results = results if isinstance(results, tuple) else (results,)
    fields = given | more | dict(zip(names, results, strict=False))
    if router is None:
        return each(launches, **fields)
    logits, apart = _logits(launches, router, tokens), len(launches) == 3
    selection |= {"logits": logits, "topk_weights": results[-2], "topk_ids": results[-1]}
    factors = {"factors": At(launches[-1][1]["factors"], (tokens,), 4)} if apart else selection
    inputs = {"x": fields.get("out_residual", x)} if apart else {"x": x, "residual": residual}
    steps = {"rms_norm": fields | factors, "router_topk": selection | factors}
    steps["router_logits"] = inputs | {"logits": logits, "norm_weight": given["weight"]}
    steps["router_logits"]["weight"] = router.weight
    return [(spec, steps[spec.op]) for spec, _ in launches]


def rope(random):
    tokens, heads, kv_heads = size(random, 500), size(random, 40), size(random, 8)
    given = {"positions": indices(random, tokens), "slots": indices(random, tokens)}
    given |= {"cos_sin": new(99, 64, dtype=random.choice([BF16, F32])), "eps": 1e-5}
    if random.random() < 0.5:
        format = maybe(random, "deepseek_v32")
        given["cache"] = new(11, 48, 656, dtype=U8) if format else new(11, 64, 576)
        given |= {"q": padded(random, tokens, heads, 64), "norm_weight": maybe(random, new(512))}
        given |= {"latent": padded(random, tokens, 512), "rope": padded(random, tokens, 64)}
        (out, key), launches = yield partial(
            cutegen.rope_append_latent, **given, cache_format=format
        )
        return each(launches, **given, out=out, key=key)
    dim, dtype = random.choice([64, 80, 256]), random.choice([BF16, E4M3])
    given |= {"q": padded(random, tokens, heads, dim), "interleaved": random.random() < 0.5}
    for name, width in (("k", dim), ("v", 128)):
        given[name] = padded(random, tokens, kv_heads, width)
        given[f"{name}_cache"] = new(7, 48, kv_heads, width, dtype=dtype)
    given |= {x: maybe(random, new(dim)) for x in ("q_norm", "k_norm")}
    given["k_scale"] = maybe(random, new(kv_heads, dtype=F32))
    out, launches = yield partial(cutegen.rope_append_kv, **given, v_scale=0.5)
    return each(launches, **given, v_factor=0.5, out=out)


def heads(random):
    count, n, k = size(random, 128), size(random, 600, 8), size(random, 512, 8)
    given = {
        "x": padded(random, size(random, 900), count, k),
        "weight": padded(random, count, n, k),
    }
    out, launches = yield partial(cutegen.project_heads, **given)
    return each(launches, **given, out=out)


def activation(random):
    """Of an MLP's launches, only this one is not also another op's."""
    tokens, inner, parts = size(random, 100), size(random, 8192, 128), []
    for n, k in ((2 * inner, 256), (256, inner)):
        codes, scales = fp8(1, n, k, block_rows=128)
        parts += [codes.view(U8), scales, None]
    options = None, None, "silu", False, None, None
    _, launches = yield partial(mlp._W8A8, None, new(tokens, 256), *parts, *options)
    launches[:] = [x for x in launches if x[0].op == "activate_quantize"]
    ((spec, values),) = launches
    fields = {
        "x": At(values["x"], (tokens, 2 * inner), 2),
        "out": At(values["out"], (tokens, inner), 1),
    }
    strides = values["scale_stride0"], values["scale_stride1"]
    return [(spec, fields | {"scale": At(values["scale"], (tokens, blocks(inner)), 4, strides)})]
