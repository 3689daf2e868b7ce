"""A random call of each op, with its reference. Sizes come from `draw`, and values from a generator
on the device. Nothing here waits for the GPU, so that calls pile up and overlap."""

import heads
import operands
import torch
import weights

import cutegen

EXPERTS, HIDDEN, INNER = 6, 512, 256


class Weights:
    """What all calls share."""

    def __init__(self):
        self.dense = [
            weights.normal("int4", n, k) for n, k in ((72, 400), (1024, 2048), (520, 4096))
        ]
        self.dense = [(cutegen.pack_weight(w), w.dequantize()) for w in self.dense]
        self.layers = {}
        for format, tokens in (("int4", None), ("fp8-block", operands.E4M3)):
            parts = weights.experts_of(format, EXPERTS, HIDDEN, INNER)
            packed = cutegen.pack_experts(*parts, activation_dtype=tokens)
            self.layers[format] = packed, [part.dequantize() for part in parts]
        self.routed = cutegen.pack_weight(weights.experts_of("int4", EXPERTS, HIDDEN, INNER)[1])


class Call:
    """Each op's method gives the result, what it should be, and a row's allowed relative error."""

    def __init__(self, shared, draw, seed):
        self.shared, self.draw, self.seed = shared, draw, seed
        self.options = {"generator": torch.Generator("cuda").manual_seed(seed), "device": "cuda"}

    def size(self, most):
        """Small ones are as likely as large ones."""
        return round(most ** self.draw.random())

    def normal(self, *shape):
        return torch.randn(shape, **self.options).bfloat16()

    def integers(self, stop, *shape):
        return torch.randint(stop, shape, **self.options)

    def quantize_fp8(self):
        x, rows = self.normal(self.size(600), 8 * self.size(200)), self.draw.choice((1, 128))
        return operands.dequantize(*cutegen.quantize_fp8(x, block=(rows, 128)), rows), x, 0.07

    def blockwise_gemm(self):
        sizes = self.size(1500), 8 * self.size(300), 16 * self.size(150)
        inputs = operands.exact(*sizes, seed=self.seed)
        return cutegen.blockwise_gemm(*inputs), operands.product(*inputs).bfloat16(), 0

    def grouped_blockwise_gemm(self):
        groups, m, n, k = self.size(6), self.size(700), 128 * self.size(4), 16 * self.size(60)
        a, a_scale, b, b_scale = operands.exact(m, groups * n, k, seed=self.seed)
        offsets = torch.nn.functional.pad(self.integers(m + 1, groups).sort()[0], (1, 0))
        stacks = (x.unflatten(0, (groups, -1)) for x in (b, b_scale))
        result = cutegen.grouped_blockwise_gemm(a, a_scale, *stacks, offsets=offsets)
        rows = torch.arange(m, device="cuda")
        group = torch.searchsorted(offsets[1:], rows, right=True)
        every = operands.product(a, a_scale, b, b_scale).view(m, groups, n).bfloat16()
        used = (group < groups)[:, None]
        return result.where(used, 0), every[rows, group.clamp(max=groups - 1)] * used, 0

    def marlin_gemm(self):
        packed, values = self.draw.choice(self.shared.dense)
        x = self.normal(self.size(1000), values.shape[1])
        return cutegen.marlin_gemm(x, packed), x.float() @ values.T, 0.01

    def routes(self):
        tokens, top_k = self.size(700), self.size(4)
        gates = torch.rand(tokens, top_k, **self.options)
        return self.normal(tokens, HIDDEN), gates, self.integers(EXPERTS + 1, tokens, top_k) - 1

    def moe_align_and_marlin_moe_gemm(self):
        (x, _, ids), size = self.routes(), self.draw.choice((8, 16, 32, 64, 128))
        routing = cutegen.moe_align(ids, EXPERTS, size)
        result = cutegen.marlin_moe_gemm(
            x, self.shared.routed, *routing, block_size=size, top_k=ids.shape[1]
        )
        every = x.float() @ self.shared.layers["int4"][1][1].mT
        expected = every[ids, torch.arange(len(x), device="cuda")[:, None]] * (ids >= 0)[..., None]
        return result, expected.flatten(0, 1), 0.01

    def fused_moe(self):
        format, (x, gates, ids) = self.draw.choice(list(self.shared.layers)), self.routes()
        packed, (gate, up, down) = self.shared.layers[format]
        every = weights.activate("silu", x.float() @ gate.mT, x.float() @ up.mT) @ down.mT
        parts = every[ids, torch.arange(len(x), device="cuda")[:, None]]
        expected = (parts * (gates * (ids >= 0))[..., None]).sum(1)
        return (
            cutegen.fused_moe(x, packed, gates, ids),
            expected,
            0.02 if format == "int4" else 0.12,
        )

    def heads(self, keys):
        batch, kv_heads, dim = self.size(4), self.size(2), self.draw.choice((64, 128))
        q = self.normal(batch, self.size(300), kv_heads * self.size(8), dim)
        return q, *self.normal(2, batch, keys, kv_heads, dim)

    def attention(self):
        q, k, v = self.heads(self.size(1200))
        mask_bounds = {
            "causal": self.draw.random() < 0.5,
            "window": self.draw.choice((None, (100, 9))),
        }
        seen = heads.visible(q.shape[1], k.shape[1], **mask_bounds)
        return cutegen.attention(q, k, v, **mask_bounds), _attended(q, k, v, seen), 0.02

    def runner_and_merge_attention(self):
        q, k, v = self.heads(1 + self.size(1200))
        sizes = {"heads": q.shape[2], "kv_heads": k.shape[2], "head_dim": q.shape[3]}
        runner = cutegen.AttentionRunner(dtype=q.dtype, return_lse=True, **sizes)
        first, second = (runner(q, *x) for x in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
        seen = heads.visible(q.shape[1], k.shape[1])
        return cutegen.merge_attention(*first, *second)[0], _attended(q, k, v, seen), 0.02

    def append_kv_and_paged_attention(self):
        page, kind = self.draw.choice((16, 64)), self.draw.choice((torch.bfloat16, operands.E4M3))
        q, k, v = self.heads(keys := page * self.size(2048 // page))
        table = torch.randperm(len(q) * keys // page, **self.options).view(len(q), -1)
        slots = (table[..., None] * page + torch.arange(page, device="cuda")).flatten(1)
        lengths, places = self.integers(keys + 1, len(q)), torch.arange(keys, device="cuda")
        pool = torch.full((2, table.numel(), page, *k.shape[2:]), torch.nan, device="cuda").to(kind)
        cutegen.append_kv(k, v, *pool, slots.where(places < lengths[:, None], -1))
        positions = lengths[:, None] + torch.arange(-q.shape[1], 0, device="cuda")
        expected = _attended(q, k.to(kind), v.to(kind), places <= positions[:, None, :, None])
        return cutegen.paged_attention(q, *pool, table, lengths), expected, 0.02


def _attended(q, k, v, seen):
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * q.shape[3] ** -0.5
    shares = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("bhqk,bkhd->bqhd", shares, v)


OPS = [
    Call.quantize_fp8,
    Call.blockwise_gemm,
    Call.grouped_blockwise_gemm,
    Call.marlin_gemm,
    Call.moe_align_and_marlin_moe_gemm,
    Call.fused_moe,
    Call.attention,
    Call.runner_and_merge_attention,
    Call.append_kv_and_paged_attention,
]
