"""A random call of each op, with its reference. Sizes come from `draw`, and values from a generator
on the device. Nothing here waits for the GPU, so that calls pile up and overlap."""

import fused
import heads
import indexer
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
        parts = [cutegen.quantize_weight(x[0], "int4") for x in self.layers["int4"][1]]
        self.mlp = cutegen.pack_experts(*parts), [part.dequantize() for part in parts]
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

    def scaled_quantize(self):
        x, dtype = self.normal(self.size(600), 16 * self.size(300)), self.byte_dtype()
        q, scale = cutegen.scaled_quantize(x, dtype, per_tensor=self.draw.random() < 0.5)
        return q.float() * scale, x, 0.07

    def scaled_gemm(self):
        sizes = self.size(1500), 8 * self.size(300), 16 * self.size(150)
        inputs = operands.scaled_exact(*sizes, self.byte_dtype(), seed=self.seed)
        return cutegen.scaled_gemm(*inputs), operands.scaled_product(*inputs).bfloat16(), 0

    def byte_dtype(self):
        return self.draw.choice((operands.E4M3, torch.int8))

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

    def create_block_mask_and_attention(self):
        q, k, v = self.heads(self.size(1200))
        band = {"left": self.size(600)}
        blocks = cutegen.create_block_mask(_band, q, k, mod_args=band)
        seen = heads.visible(q.shape[1], k.shape[1], causal=True, window=(band["left"], 0))
        return cutegen.attention(q, k, v, block_mask=blocks), _attended(q, k, v, seen), 0.02

    def runner_and_merge_attention(self):
        q, k, v = self.heads(1 + self.size(1200))
        sizes = {"heads": q.shape[2], "kv_heads": k.shape[2], "head_dim": q.shape[3]}
        runner = cutegen.AttentionRunner(dtype=q.dtype, return_lse=True, **sizes)
        first, second = (runner(q, *x) for x in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
        seen = heads.visible(q.shape[1], k.shape[1])
        return cutegen.merge_attention(*first, *second)[0], _attended(q, k, v, seen), 0.02

    def kvcache_attention(self):
        q, k, v = self.heads(2 + self.size(1200))
        first, end = sorted(self.draw.sample(range(k.shape[1] + 1), 2))
        leftpad, lengths = (torch.full((len(q),), x, device="cuda") for x in (first, end))
        result = cutegen.kvcache_attention(q, k, v, lengths, cache_leftpad=leftpad, causal=False)
        seen = heads.visible(q.shape[1], end - first)
        return result, _attended(q, k[:, first:end], v[:, first:end], seen), 0.02

    def pages(self, batch, keys, page):
        """Return a shuffled page table, and the slots of each request's keys."""
        table = torch.randperm(batch * keys // page, **self.options).view(batch, -1)
        return table, (table[..., None] * page + torch.arange(page, device="cuda")).flatten(1)

    def append_kv_and_paged_attention(self):
        page, kind = self.draw.choice((16, 64)), self.draw.choice((torch.bfloat16, operands.E4M3))
        q, k, v = self.heads(keys := page * self.size(2048 // page))
        table, slots = self.pages(len(q), keys, page)
        lengths, places = self.integers(keys + 1, len(q)), torch.arange(keys, device="cuda")
        pool = torch.full((2, table.numel(), page, *k.shape[2:]), torch.nan, device="cuda").to(kind)
        cutegen.append_kv(k, v, *pool, slots.where(places < lengths[:, None], -1))
        positions = lengths[:, None] + torch.arange(-q.shape[1], 0, device="cuda")
        expected = _attended(q, k.to(kind), v.to(kind), places <= positions[:, None, :, None])
        return cutegen.paged_attention(q, *pool, table, lengths), expected, 0.02

    def latent_cache(self, slots):
        """Return a cache with a key in each slot, its options, and those keys as one KV head."""
        cache_format = self.draw.choice((None, "deepseek_v32"))
        width, kind = (656, torch.uint8) if cache_format else (576, torch.bfloat16)
        cache = torch.zeros(slots.numel() // 64, 64, width, dtype=kind, device="cuda")
        options, keys = {"cache_format": cache_format}, self.normal(slots.numel(), 576)
        cutegen.append_latent(keys, None, cache, slots.flatten(), **options)
        return cache, options, cutegen.gather_latent(cache, slots, **options)[..., None, :]

    def append_latent_and_latent_attention(self):
        batch, keys = self.size(4), 64 * self.size(40)
        table, slots = self.pages(batch, keys, 64)
        cache, options, stored = self.latent_cache(slots)
        q = self.normal(batch, self.size(4), self.size(128), 576)
        lengths, places = self.integers(keys + 1, batch).int(), torch.arange(keys, device="cuda")
        positions = lengths[:, None] + torch.arange(-q.shape[1], 0, device="cuda")
        expected = _attended(q, stored, stored[..., :512], places <= positions[:, None, :, None])
        result = cutegen.latent_attention(q, cache, table.int(), lengths, scale=1 / 24, **options)
        return result, expected, 0.02

    def gather_latent_and_sparse_attention(self):
        slots = torch.arange(64 * self.size(40), device="cuda")
        cache, options, stored = self.latent_cache(slots)
        q = self.normal(self.size(40), self.size(128), 576)
        lists = self.integers(len(slots) + 1, len(q), self.size(600)).int() - 1
        listed = stored[lists]
        expected = _attended(q[:, None], listed, listed[..., :512], lists[:, None, None] >= 0)
        result = cutegen.sparse_attention(q, cache, lists, scale=1 / 24, **options)
        return result, expected[:, 0], 0.02

    def index_problem(self):
        """Return the indexer's arguments on small integers, and their exact logits."""
        batch, keys, count = self.size(20), 64 * self.size(40), self.draw.choice((32, 64))
        q, new = (self.integers(5, batch, n, 128).float() - 2 for n in (count, keys))
        table, slots = self.pages(batch, keys, 64)
        cache = torch.zeros(table.numel(), 64, 132, dtype=torch.uint8, device="cuda")
        q[..., 0], new[..., 0] = 0, 448  # this column gives every key a scale of one
        cutegen.append_index_keys(new.flatten(0, 1), cache, slots.flatten())
        factors = self.integers(7, batch, count).float() - 3
        logits = (factors[..., None] * (q @ new.mT).relu()).sum(1)
        ends = self.integers(keys + 1, batch).int()
        return (q.to(operands.E4M3), factors, cache, ends), table.int(), logits

    def append_index_keys_and_index_topk(self):
        (arguments, table, logits), k = self.index_problem(), self.size(2048)
        result = cutegen.index_topk(*arguments, k, page_table=table)
        return result, indexer.top_k(logits, arguments[-1], k), 0

    def index_logits_and_topk_indices(self):
        (arguments, table, logits), k = self.index_problem(), self.size(2048)
        scored = cutegen.index_logits(*arguments, max_keys=logits.shape[1], page_table=table)
        ends = arguments[-1]
        return cutegen.topk_indices(scored, ends, k), indexer.top_k(logits, ends, k), 0

    def index_blocks(self):
        batch, keys, count, k = self.size(20), 64 * self.size(40), self.size(8), self.size(16)
        q, new = (self.integers(5, batch, n, 128).bfloat16() - 2 for n in (count, keys))
        (table, slots), ends = self.pages(batch, keys, 64), self.integers(keys + 1, batch)
        cache = new.new_empty(slots.numel(), 128).index_copy(0, slots.flatten(), new.flatten(0, 1))
        unseen = torch.arange(keys, device="cuda") >= ends[:, None, None]
        logits = (q.float() @ new.float().mT).masked_fill(unseen, -torch.inf)
        scores, blocks = logits.unflatten(2, (-1, 64)).amax(3), (ends + 63) // 64
        expected = indexer.top_k(scores.flatten(0, 1), blocks.repeat_interleave(count), k)
        given = q, cache.view(-1, 64, 128), table.int(), ends.int(), k
        return cutegen.index_blocks(*given, block_size=64).flatten(0, 1), expected, 0

    def rope_index_queries(self):
        q = self.normal(self.size(600), self.size(64), 128)
        angles, positions = self.normal(50, 32).float(), self.integers(50, len(q))
        table = torch.cat([angles.cos(), angles.sin()], 1)
        codes, scales = cutegen.rope_index_queries(q, torch.ones_like(q[..., 0]), positions, table)
        (cos, sin), (first, second) = table[positions, None].chunk(2, -1), q[..., :64].chunk(2, -1)
        parts = first * cos - second * sin, second * cos + first * sin, q[..., 64:]
        return codes.float() * scales[..., None], torch.cat(parts, -1), 0.07

    def rms_norm(self):
        x, residual = self.normal(2, self.size(900), 8 * self.size(256))
        weight = self.normal(x.shape[1])
        result, total = cutegen.rms_norm(x, weight, residual=residual)
        expected = fused.normalized(x + residual, weight, 1e-6)
        return torch.cat([result, total], 1), torch.cat([expected, x + residual], 1), 0.01

    def moe_route(self):
        """Sums of small integers are exact, so rounding cannot change the selection."""
        x = self.integers(5, self.size(900), 8 * self.size(300)).bfloat16() - 2
        weight = (self.integers(5, 8 + self.size(120), x.shape[1]).bfloat16() - 2) / 64
        router = cutegen.Router(weight, self.size(8))
        return cutegen.moe_route(x, router)[1], fused.routed(x, router)[1], 0

    def angles(self, tokens):
        angles = self.normal(50, 32).float()
        return self.integers(50, tokens), torch.cat([angles.cos(), angles.sin()], 1)

    def rope_append_kv(self):
        tokens, kv_heads = self.size(600), self.size(4)
        qkv, pool = self.normal(tokens, 6 * kv_heads, 128), self.normal(2, 40, 16, kv_heads, 128)
        (positions, table), slots = (
            self.angles(tokens),
            torch.randperm(640, **self.options)[:tokens],
        )
        q, k, v = qkv.split([4 * kv_heads, kv_heads, kv_heads], 1)
        result = cutegen.rope_append_kv(q, k, v, positions, table, *pool, slots)
        expected = [*(fused.rotated(x, table[positions], False) for x in (q, k)), v]
        return torch.cat([result, *pool.flatten(1, 2)[:, slots]], 1), torch.cat(expected, 1), 0.01

    def rope_append_latent(self):
        tokens, cache = self.size(600), self.normal(10, 64, 576)
        q, key = self.normal(tokens, self.size(32), 64), self.normal(tokens, 576)
        (positions, table), slots = (
            self.angles(tokens),
            torch.randperm(640, **self.options)[:tokens],
        )
        latent, rope = key.split([512, 64], 1)
        result, _ = cutegen.rope_append_latent(q, latent, rope, positions, table, cache, slots)
        rotated = fused.rotated(torch.cat([rope[:, None], q], 1), table[positions], True).flatten(1)
        stored = cache.flatten(0, 1)[slots]
        return torch.cat([stored, result.flatten(1)], 1), torch.cat([latent, rotated], 1), 0.01

    def project_heads(self):
        x = self.normal(self.size(300), self.size(16), 8 * self.size(64))
        weight = self.normal(x.shape[1], 8 * self.size(64), x.shape[2])
        expected = torch.einsum("thk,hnk->thn", x.float(), weight.float()).flatten(1)
        return cutegen.project_heads(x, weight), expected, 0.01

    def fused_mlp(self):
        (packed, (gate, up, down)), x = self.shared.mlp, self.normal(self.size(700), HIDDEN)
        expected = weights.activate("silu", x.float() @ gate.T, x.float() @ up.T) @ down.T
        return cutegen.fused_mlp(x, packed), expected, 0.02


def _band(batch, head, q_pos, kv_pos, *, left):
    return (kv_pos <= q_pos) & (kv_pos >= q_pos - left)


def _attended(q, k, v, seen):
    """The query heads are grouped by KV head, so that no key is copied for each of them."""
    groups = q.float().unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("bqhgd,bkhd->bhgqk", groups, k.float()) * q.shape[3] ** -0.5
    shares = scores.flatten(1, 2).masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("bhgqk,bkhd->bqhgd", shares.reshape(scores.shape), v.float()).flatten(2, 3)


OPS = [
    Call.quantize_fp8,
    Call.blockwise_gemm,
    Call.scaled_quantize,
    Call.scaled_gemm,
    Call.grouped_blockwise_gemm,
    Call.marlin_gemm,
    Call.moe_align_and_marlin_moe_gemm,
    Call.fused_moe,
    Call.attention,
    Call.create_block_mask_and_attention,
    Call.runner_and_merge_attention,
    Call.append_kv_and_paged_attention,
    Call.kvcache_attention,
    Call.append_latent_and_latent_attention,
    Call.gather_latent_and_sparse_attention,
    Call.append_index_keys_and_index_topk,
    Call.index_logits_and_topk_indices,
    Call.index_blocks,
    Call.rope_index_queries,
    Call.rms_norm,
    Call.moe_route,
    Call.rope_append_kv,
    Call.rope_append_latent,
    Call.project_heads,
    Call.fused_mlp,
]
