"""Quantized weights for the Marlin tests, and what a layer of them should give."""

import torch
from checkout import ROOT

import cutegen
from cutegen.archs.arch import Feature
from cutegen.emitters.marlin.packing import Packing


def exact(name, *shape, device="cuda", seed=0, group=None, **options):
    """Random codes under scales of few bits, so that every weight is exact in bf16 and fp16."""
    packing, generator = Packing.parse(name), torch.Generator(device).manual_seed(seed)
    size = group or packing.group
    groups = (*shape[:-1], -(-shape[-1] // size) if size else 1)

    def integers(low, high, dims):
        return torch.randint(low, high, dims, generator=generator, device=device)

    codes = integers(0, 1 << packing.bits, shape).to(torch.uint8)
    scales, zeros = torch.exp2(integers(-5, -2, groups).float()), None
    if packing.code.endswith("fp8"):
        codes[codes % 128 == 127] = 1
    if packing.code.startswith("mx"):
        scales = integers(122, 126, groups).to(torch.uint8)
    elif packing.code == "nvfp4":
        scales = integers(0, 127, groups).to(torch.uint8).view(torch.float8_e4m3fn)
        options["global_scale"] = torch.exp2(integers(-9, -6, shape[:-2]).float())
    if packing.zeros == "int":
        zeros = integers(0, 1 << packing.bits, groups).to(torch.uint8)
    elif packing.zeros == "float":
        step = 0.25 if packing.bits == 4 else 1.0
        zeros = integers(-8, 8, groups) * step + (1 << packing.bits - 1)
    return cutegen.QuantizedWeight(packing.code, codes, scales, zeros, size, **options)


def normal(format, *shape, seed=0, **options):
    generator = torch.Generator("cuda").manual_seed(seed)
    values = torch.randn(shape, generator=generator, device="cuda") / shape[-1] ** 0.5
    return cutegen.quantize_weight(values.half(), format, **options)


def shuffled_groups(*shape, group, device="cuda", seed=0):
    """GPTQ's g_idx under act-order."""
    noise = torch.rand(shape, generator=torch.Generator(device).manual_seed(seed), device=device)
    return (noise.argsort(-1) // group).int()


def ordered(name, *shape, device="cuda"):
    """An exact weight under act-order."""
    g_idx = shuffled_groups(*shape[:-2], shape[-1], group=Packing.parse(name).group, device=device)
    return exact(name, *shape, device=device, g_idx=g_idx)


def stored(version, device="cpu"):
    """What the release that wrote this packed format stored, with each weight's values."""
    found = {"weights": {}}
    for path in (ROOT / "tests/data").glob(f"packed-format-{version}*.pt"):
        more = torch.load(path, map_location=device)
        found |= more | {"weights": found["weights"] | more["weights"]}
    return found


def activate(name, gate, up):
    if callable(name):
        return name(up) if gate is None else name(gate, up)
    if name == "swigluoai":
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    functional = torch.nn.functional
    if name == "situ":
        return 100 * (gate / 4).tanh() * gate.sigmoid() * (up / 25).tanh()
    if name.startswith("swiglustep"):
        limit = float(name.removeprefix("swiglustep"))
        return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if name.startswith("swiglu"):
        limit = float(name.removeprefix("swiglu"))
        return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    function = {"silu": functional.silu, "gelu": functional.gelu, "relu2": lambda x: x.relu() ** 2}
    function["gelu_tanh"] = lambda x: functional.gelu(x, approximate="tanh")
    return function[name](up) if gate is None else function[name](gate) * up


def values_of(weight):
    return weight if isinstance(weight, torch.Tensor) else weight.dequantize()


def layer(
    x,
    weights,
    gates,
    ids,
    dtype,
    activation="silu",
    biases=(None,) * 3,
    on_input=False,
    between=None,
):
    """Plain PyTorch in `dtype`. `between` is applied to what the activation gives."""
    matrices = [None if weight is None else values_of(weight).to(dtype) for weight in weights]
    parts = torch.zeros(*ids.shape, x.shape[1], dtype=dtype, device=x.device)
    for expert in set(ids.flatten().tolist()) & set(range(len(matrices[1]))):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)

        def project(index, rows, expert=expert):
            bias = None if biases[index] is None else biases[index][expert].to(dtype)
            matrix = matrices[index]
            return (
                None if matrix is None else torch.nn.functional.linear(rows, matrix[expert], bias)
            )

        weight = gates[tokens, slots, None].to(dtype)
        rows = x[tokens].to(dtype) * (weight if on_input else 1)
        inner = activate(activation, project(0, rows), project(1, rows))
        result = project(2, between(inner) if between else inner)
        parts[tokens, slots] = result * (1 if on_input else weight)
    return parts.sum(1)


def assert_as_good_as_torch(result, plain, expected):
    """At most twice plain PyTorch's error, at the worst element and overall."""
    ours, theirs = result.double() - expected, plain.double() - expected
    assert ours.norm() <= 2 * theirs.norm()
    assert (
        ours.abs().max()
        <= 2 * theirs.abs().max() + expected.abs().max() * torch.finfo(result.dtype).eps / 2
    )


def routes(tokens, experts, top_k, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    scores = torch.randn(tokens, experts, generator=generator, device="cuda")
    return (scores + torch.linspace(1, 0, experts, device="cuda")).softmax(-1).topk(top_k)


def experts_of(format="int4", experts=8, hidden=512, inner=256, seed=0):
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    return [normal(format, experts, *shape, seed=seed + i) for i, shape in enumerate(shapes)]


def moe_inputs(tokens, experts=8, hidden=512, top_k=2, dtype=torch.bfloat16, seed=0):
    torch.manual_seed(seed)
    x = torch.randn(tokens, hidden, device="cuda").to(dtype)
    return x, *routes(tokens, experts, top_k, seed)


def poison_free_memory():
    for size in (1 << 19, 1 << 26):
        torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")


def splits_k(arch, layout):
    return layout.config.sub_tiles == 1 or Feature.CLUSTERS not in arch.features
