"""score_mod, mask_mod and block masks: their checks, their plans and their kernels' resources."""

import math
import pickle
from functools import partial
from itertools import product

import pytest
import torch

import cutegen
from cutegen import archs, generator
from cutegen.core.dtypes import DataType
from cutegen.core.expr import MASK_MOD, SCORE_MOD, Kind
from cutegen.core.tracer import functor
from cutegen.emitters.attention import variants
from cutegen.emitters.attention.folding import fold
from cutegen.emitters.attention.problem import Features
from cutegen.jit import build
from examples import attention_variants as examples
from examples.attention_variants import causal, prefix_lm, soft_cap

BF16 = torch.bfloat16


def window(batch, head, q_pos, kv_pos, *, left=64):
    return q_pos - kv_pos <= left


def contiguous(tokens=300, dim=128, device="cpu"):
    return [torch.zeros(2, tokens, heads, dim, dtype=BF16, device=device) for heads in (8, 2, 2)]


def paged(tokens=1, dim=128):
    q, cache = torch.zeros(2, tokens, 8, dim, dtype=BF16), torch.zeros(9, 16, 2, dim, dtype=BF16)
    return q, cache, cache, torch.zeros(2, 40, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)


def ops_of(specs):
    return [spec.op for spec in specs]


def test_a_call_builds_its_table_once_for_both_kernels(dry):
    q, *others = paged(tokens=400)
    bounds = torch.tensor([0, 799, 800], dtype=torch.int32)
    cutegen.paged_attention(q.flatten(0, 1), *others, cu_seqlens_q=bounds, mask_mod=window)
    assert ops_of(dry) == ["block_mask", "attention", "decode"]
    assert len({launch["block_mask"] for launch in dry.launches}) == 1


def test_a_block_mask_is_not_built_again(dry):
    q, k, v = contiguous()
    blocks = cutegen.create_block_mask(window, q, k, mod_args={"left": 9})
    cutegen.attention(q, k, v, block_mask=blocks)
    cutegen.attention(*contiguous(dim=64), block_mask=blocks, mask_mod=window, causal=True)
    assert ops_of(dry) == ["block_mask", "attention", "attention"]
    assert [launch["mask_arg_left"] for launch in dry.launches] == [9, 9, 9]


def test_numbers_and_sizes_are_run_time_values(dry):
    for size, cap in ((2, 30.0), (5, 50.0)):
        args = {"prefix": torch.zeros(size, dtype=torch.int32), "cap": cap}
        cutegen.attention(*contiguous(), score_mod=soft_cap, mask_mod=prefix_lm, mod_args=args)
    assert dry[:2] == dry[2:]
    assert [launch["score_arg_cap"] for launch in dry.launches[1::2]] == [30.0, 50.0]


def test_a_table_is_shared_by_whatever_its_function_ignores(dry):
    (q, k, _), prefix = contiguous(), {"prefix": torch.zeros(2, dtype=torch.int32)}
    masks = [
        cutegen.create_block_mask(causal, q, k),
        cutegen.create_block_mask(prefix_lm, q, k, mod_args=prefix),
        cutegen.create_block_mask(lambda b, h, q_pos, kv_pos: kv_pos < h, q, k),
    ]
    assert [tuple(x._table.shape[:2]) for x in masks] == [(1, 2), (1, 4), (2, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mask_mod": causal}, "mask_mod differs from the function"),
     ({"mod_args": {"left": 65}}, r"mod_args\['left'\] is not the value"),
     ({"mod_args": {"right": 1}}, "mod_args has 'right'"),
     ({"mask": torch.ones(300, 300, dtype=torch.bool)}, "mask is given with mask_mod"),
     ({"block_mask": torch.zeros(1, 2, 28)}, "must come from cutegen.create_block_mask"),
     ({"block_indices": torch.zeros(2, 300, 1, 4).int(), "block_size": 64}, "block_mask is given")],
)  # fmt: skip
def test_what_does_not_go_with_a_block_mask_is_refused(dry, options, message):
    q, k, v = contiguous()
    blocks = cutegen.create_block_mask(window, q, k)
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.attention(q, k, v, **{"block_mask": blocks} | options)
    assert ops_of(dry) == ["block_mask"]


def test_a_block_mask_for_other_sizes_is_refused(dry):
    q, k, v = contiguous()
    blocks = cutegen.create_block_mask(window, q, k)
    for tensors in ((q[:, 1:], k, v), (q, k[:, 1:], v[:, 1:]), (q[:1], k[:1], v[:1]), (q, q, q)):
        with pytest.raises(cutegen.ArgumentError, match="was built for 2 sequences with 300 quer"):
            cutegen.attention(*tensors, block_mask=blocks)
    blocks._table = blocks._table[..., :-4]
    with pytest.raises(cutegen.ArgumentError, match="block_mask has shape"):
        cutegen.attention(q, k, v, block_mask=blocks)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"page_table": torch.zeros(2, 4).int()}, "the lengths are not those"),
     ({"kv_lens": torch.zeros(2).int(), "seqused_k": torch.zeros(2).int()}, "the lengths are not"),
     ({"cu_seqlens_q": torch.zeros(3).int()}, "q has shape"),
     ({"kv_lens": torch.zeros(3).int()}, "kv_lens has shape"),
     ({"seqused_q": torch.zeros(2)}, "seqused_q is torch.float32")],
)  # fmt: skip
def test_create_block_mask_checks_the_lengths(dry, options, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.create_block_mask(causal, *contiguous()[:2], **options)


def test_empty_calls_launch_nothing(dry):
    q, k, v = contiguous()
    for tensors in ((q[:0], k[:0], v[:0]), (q[:, :0], k, v), (q, k[:, :0], v[:, :0])):
        blocks = cutegen.create_block_mask(causal, *tensors[:2])
        for options in ({"mask_mod": causal}, {"block_mask": blocks}):
            assert not cutegen.attention(*tensors, **options).any()
    assert not dry


def test_a_runner_fixes_its_functions(dry):
    layer = {"dtype": BF16, "heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16}
    runner = pickle.loads(pickle.dumps(cutegen.AttentionRunner(**layer, score_mod=soft_cap)))
    runner(*paged(), mod_args={"cap": 3.0})
    assert dry.launches[0]["score_arg_cap"] == 3.0
    with pytest.raises(cutegen.ArgumentError, match="the runner's heads and head dim"):
        runner(*paged(dim=64), mod_args={"cap": 3.0})
    support = cutegen.AttentionRunner.supports(**layer, mask_mod=lambda b, h, q, k: 0 < k < q)
    assert "cannot be traced" in support.reason


def test_torch_compile_takes_functions_and_block_masks_whole():
    runner = cutegen.AttentionRunner(dtype=BF16, heads=8, kv_heads=2, head_dim=128)

    def model(q, k, v, prefix, given):
        args = {"prefix": prefix}
        blocks = cutegen.create_block_mask(prefix_lm, q, k, mod_args=args)
        q = cutegen.attention(q, k, v, block_mask=blocks, mask_mod=prefix_lm, mod_args=args)
        q = cutegen.attention(q, k, v, score_mod=soft_cap, mod_args={"cap": 2.0})
        return runner(q, k, v, block_mask=given)

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for tokens in (300, 700):
        q, k, v = contiguous(tokens, device="meta")
        prefix = torch.zeros(2, dtype=torch.int32, device="meta")
        assert compiled(q, k, v, prefix, cutegen.create_block_mask(window, q, k)).shape == q.shape
    names = [str(x.target) for x in graphs[-1].graph.nodes if "cutegen." in str(x.target)]
    assert names == ["cutegen.create_block_mask.default", *["cutegen.attention_traced.default"] * 3]


def test_a_soft_cap_takes_one_multiplication_and_one_tanh_for_each_score():
    folded = fold(functor(soft_cap, SCORE_MOD, cap=Kind(DataType.f32)))
    assert [x.op for x in folded.functor.nodes if not x.per_row] == ["input", "mul", "fast_tanh"]
    assert [x.op for x in folded.factor.nodes if not x.per_row] == ["input", "mul"]
    by_head = functor(lambda s, b, h, q, k: h * torch.tanh(s), SCORE_MOD)
    assert fold(by_head).factor is None  # the softmax has one scale for all rows


def test_the_t5_example_has_t5s_buckets():
    bias = examples.bias_by_distance(torch.arange(32.0)[:, None])[0]
    for offset in range(-128, 129):
        distance = abs(offset)
        far = 8 + int(math.log(max(distance, 8) / 8, 16) * 8 + 1e-9)
        assert bias[offset + 128] == 16 * (offset > 0) + min(distance, far, 15)


@pytest.mark.parametrize("arch", archs.ARCHS)
def test_every_target_plans_every_example(arch):
    for options in examples.variants(2, 300, 8, "cpu").values():
        for dim in (64, 256, 512):
            plan = partial(generator.plan, arch=arch, **options)
            for needs in (
                plan(cutegen.attention, *contiguous(dim=dim)),
                plan(cutegen.paged_attention, *paged(dim=dim)),
            ):
                functor_name = "ScoreMod" if "score_mod" in options else "MaskMod"
                assert f"struct {functor_name}" in generator.source(needs.kernels[-1])


@pytest.mark.parametrize("arch", archs.ARCHS.values(), ids=archs.ARCHS)
def test_every_tile_config_has_room_for_a_mask_mod(arch):
    masks = functor(causal, MASK_MOD), functor(prefix_lm, MASK_MOD, prefix=Kind(DataType.s32, 1))
    scores = None, functor(soft_cap, SCORE_MOD, cap=Kind(DataType.f32))
    bf16, e4m3 = DataType.bf16, DataType.e4m3
    for dtype, cache in ((bf16, None), (e4m3, None), (bf16, bf16), (bf16, e4m3), (e4m3, e4m3)):
        for entry, mask, score in product(variants.entries(arch, dtype, cache), masks, scores):
            features = Features(score_mod=score, mask_mod=mask)
            spec = variants.derive(arch, entry, dtype, bf16, features, cache=cache)
            # The driver keeps 1 KB for each CTA.
            assert (
                spec.roles.resident_ctas * (spec.shared.nbytes + 1024) <= arch.shared_bytes + 1024
            )


@pytest.mark.parametrize(
    ("arch", "op", "tensors"),
    [("sm90", cutegen.attention, contiguous), ("sm80", cutegen.attention, contiguous),
     ("sm86", cutegen.paged_attention, paged)],
)  # fmt: skip
def test_kernels_with_functions_do_not_spill(arch, op, tensors):
    options = examples.variants(2, 300, 8, "cpu")
    args = options["documents"]["mod_args"] | options["t5-bias"]["mod_args"]
    functions = {"score_mod": examples.t5_bias, "mask_mod": examples.same_document}
    names = generator.plan(op, *tensors(), **functions, mod_args=args, arch=arch).kernels
    binaries = build.compile_all(generator._specs_named(names), archs.get(arch))
    assert [binary.report.faults for binary in binaries] == [(), ()]
