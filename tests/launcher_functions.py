"""Cases, as in launcher_cases.py, whose kernels hold a user's functions."""

from functools import partial

import torch
from launcher_cases import each, indices, maybe, padded, size
from mock_cuda import At, Shape
from planned_calls import F32, fp8, new

import cutegen
from cutegen.emitters.attention.block_mask import MaskSizes


def _residual(value, row, column, *, residual, alpha, flip):
    return cutegen.generator.where(flip, -value, value) * alpha + residual[row, column]


def _bias(score, batch, head, q_pos, kv_pos, *, table, shift):
    return score + table[head, abs(q_pos - kv_pos) + shift]


def _documents(batch, head, q_pos, kv_pos, *, ids):
    return ids[batch, q_pos] == ids[batch, kv_pos]


def _by_head(batch, head, q_pos, kv_pos):
    return q_pos - kv_pos < 16 * head


def epilogue(random):
    m, names = random.choice([5, 3000]), ("a", "a_scale", "b", "b_scale")
    tensors = dict(zip(names, (*fp8(m, 512), *fp8(2048, 512, block_rows=128)), strict=True))
    tensors["out"] = new(m, 2048)
    residual = random.choice([tensors["out"], padded(random, m, 2048)])
    extras = {"residual": residual, "alpha": 0.3, "flip": random.random() < 0.5}
    _, launches = yield partial(
        cutegen.blockwise_gemm, **tensors, epilogue=_residual, epilogue_args=extras
    )
    return each(launches, **tensors, **{f"epilogue_arg_{k}": x for k, x in extras.items()})


def score_and_mask(random):
    batch, q_len, kv_len = size(random, 9), size(random, 2000), size(random, 2000)
    varlen, paged = random.random() < 0.5, random.random() < 0.5
    lead, lengths = () if varlen else (batch,), {}
    q, k = new(*lead, q_len, 8, 128), new(*((7, 16) if paged else (*lead, kv_len)), 2, 128)
    if varlen:
        lengths = {f"cu_seqlens_{x}": indices(random, batch + 1) for x in ("q" if paged else "qk")}
    if paged:
        lengths |= {"page_table": indices(random, batch, 40), "kv_lens": indices(random, batch)}
    tensors = dict.fromkeys(("k_cache", "v_cache") if paged else "kv", k) | {"q": q, **lengths}
    scores = {"table": new(8, 32, dtype=F32), "shift": 3}
    ids = maybe(random, new(batch, 99, dtype=torch.int64))
    masks = {} if ids is None else {"ids": ids}
    out, launches = yield partial(
        cutegen.paged_attention if paged else cutegen.attention, **tensors,
        score_mod=_bias, mask_mod=_documents if masks else _by_head, mod_args=scores | masks,
    )  # fmt: skip
    (spec, values), others = launches[0], launches[1:]
    sizes = MaskSizes(batch, q_len, 640 if paged else kv_len, 8, 2, varlen)
    table = At(values["block_mask"], sizes.table_shape(bool(masks) or paged, not masks), 4)
    masks = {spec.mask_mod.argument_name(k): x for k, x in masks.items()} | {"block_mask": table}
    scores = {others[0][0].score_mod.argument_name(k): x for k, x in scores.items()}
    shapes = {"q_shape": Shape(q.shape), "k_shape": Shape(k.shape)}
    fields = tensors | scores | masks | {"out": out, "paired": paged or None}
    return [(spec, lengths | masks | shapes), *each(others, **fields)]
