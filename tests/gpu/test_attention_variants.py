"""score_mod, mask_mod and block masks, against the same functions on fp64 tensors."""

from functools import partial

import heads
import pytest
import torch
from heads import FP16, bounds_of, check, padded, ragged
from late_writer import write_late
from operands import E4M3, same_bits
from pages import batch
from promises import assert_traceable
from trimming import FORMS, trimmed

import cutegen
from examples.attention_variants import causal, prefix_lm, soft_cap, variants

pytestmark = pytest.mark.gpu

KEYS = [900, 333, 50, 700, 0, 2]
QUERIES = {"decode": [1, 3, 0, 2, 1, 4], "prefill": [300, 333, 0, 1, 3, 130]}

each_example = pytest.mark.parametrize("name", variants(1, 64, 1, "cpu"))
each_step = pytest.mark.parametrize("step", QUERIES)


def patches(batch, head, q_pos, kv_pos, *, shown):
    """Hide patches that line up with no tile, and in the first sequence every seventh key."""
    in_patch = shown[batch, head, abs(q_pos) // 100, kv_pos // 150]
    return in_patch & ((batch > 0) | (kv_pos % 7 != 3))


def ripple(score, batch, head, q_pos, kv_pos, *, gain):
    return score * gain + ((q_pos - 2 * kv_pos + 3 * head + batch) & 7) * 0.25


def both(sequences=6, query_heads=8):
    """Return two functions that depend on every input."""
    torch.manual_seed(1)
    shown = torch.rand(sequences, query_heads, 10, 7, device="cuda") < 0.8
    shown &= torch.rand(sequences, 1, 10, 7, device="cuda") < 0.6
    return {"score_mod": ripple, "mask_mod": patches, "mod_args": {"shown": shown, "gain": 0.75}}


def band(batch, head, q_pos, kv_pos, *, left, sinks):
    return (kv_pos <= q_pos) & ((kv_pos >= q_pos - left) | (kv_pos < sinks))


@pytest.mark.also_in_dsl(when=lambda x: x.name in ("soft-cap", "t5-bias"))
@each_example
@pytest.mark.native("sm100")
def test_an_example_in_prefill(name, each_tile_height):
    check(*padded(2, 700, 700, heads=2, kv_heads=2), **variants(2, 700, 2, "cuda")[name])


@each_example
def test_an_example_in_decoding(name):
    inputs = batch([1, 1, 3, 1], [900, 333, 700, 1])
    inputs.check(causal=False, max_seqlen_q=3, **variants(4, 900, 8, "cuda")[name])


@pytest.mark.parametrize("group", [1, 4, 7])
@pytest.mark.native("sm100")
def test_positions_count_within_each_sequence(group, each_tile_height):
    tensors, bounds = ragged(QUERIES["prefill"], KEYS, heads=2 * group)
    check(*tensors, **bounds, **both(query_heads=2 * group))


@each_step
@pytest.mark.parametrize("form", FORMS)
def test_positions_count_from_the_end_of_the_left_padding(form, step):
    call = trimmed(form, batch(QUERIES[step], KEYS), [0, 77, 16, 131, 9, 1])
    call.check(causal=False, max_seqlen_q=max(QUERIES[step]), **both())


@each_step
@pytest.mark.parametrize(
    "options",
    [{"cache": E4M3}, {"dtype": FP16, "dim": 64}, {"dim": 256}, {"dim": 512}],
    ids=["fp8", "d64", "d256", "d512"],
)
def test_other_caches_and_head_dims(step, options):
    batch(QUERIES[step], KEYS, **options).check(max_seqlen_q=max(QUERIES[step]), **both())


def test_fp8_prefill():
    check(*padded(2, 300, 700, dtype=E4M3), **both(2, 4))


@each_step
@pytest.mark.native("sm100", when=lambda x: x.step == "prefill")
def test_the_functions_follow_the_built_in_options(step):
    slopes, sinks = torch.rand(8, device="cuda") / 16, torch.randn(8, device="cuda")
    batch(QUERIES[step], KEYS).check(
        window=(400, 0), softcap=20.0, alibi_slopes=slopes, sinks=sinks, scale=-0.1,
        max_seqlen_q=max(QUERIES[step]), **both(),
    )  # fmt: skip


@each_step
def test_a_functions_arguments_may_have_the_names_of_the_built_in_options(step):
    def tilted(score, batch, head, q_pos, kv_pos, *, slopes, softcap):
        return score * softcap + slopes[kv_pos % 5]

    batch(QUERIES[step], KEYS).check(
        softcap=20.0, alibi_slopes=torch.rand(8, device="cuda") / 16,
        score_mod=tilted, mod_args={"slopes": torch.randn(5, device="cuda"), "softcap": 0.5},
        max_seqlen_q=max(QUERIES[step]),
    )  # fmt: skip


@pytest.mark.native("sm100")
def test_a_score_mod_with_a_boolean_mask():
    mask = torch.rand(200, 300, device="cuda") < 0.5
    check(*padded(1, 200, 300), mask=mask, score_mod=ripple, mod_args={"gain": 0.5})


@pytest.mark.also_in_dsl
@pytest.mark.parametrize(("scale", "cap"), [(0.1, 3.0), (-0.1, 3.0), (0.1, -3.0)])
@pytest.mark.native("sm100")
def test_either_sign_of_a_folded_factor(scale, cap):
    def capped(score, batch, head, q_pos, kv_pos, *, cap):
        return torch.tanh(score * 0.5) * cap

    check(*padded(1, 200, 300), causal=True, scale=scale, score_mod=capped, mod_args={"cap": cap})


@each_step
def test_a_distance_in_either_direction(step):
    def sloped(score, batch, head, q_pos, kv_pos):
        return score + (kv_pos - q_pos) / 128 - (head - kv_pos).float().abs() / 512

    batch(QUERIES[step], KEYS).check(score_mod=sloped, max_seqlen_q=max(QUERIES[step]))


@pytest.mark.native("sm100")
def test_a_mask_mod_with_a_negative_scale():
    check(*padded(1, 300, 500), scale=-0.1, mask_mod=causal)


@each_step
@pytest.mark.parametrize("fill", [-1e20, -torch.inf])
@pytest.mark.native("sm100", when=lambda x: x.step == "prefill")
def test_a_score_mod_may_hide_keys(step, fill):
    def first_keys(score, batch, head, q_pos, kv_pos):
        return torch.where(kv_pos < 40, score, fill)

    inputs = batch(QUERIES[step], KEYS)
    inputs.check(score_mod=first_keys, max_seqlen_q=max(QUERIES[step]))


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("cache", [None, E4M3], ids=["bf16", "fp8"])
def test_hidden_keys_may_hold_nan(queries, cache):
    inputs, options = batch([queries], [1000], cache=cache), {"left": 100, "sinks": 5}
    expected = inputs.check(mask_mod=band, mod_args=options)
    for x in (inputs.k, inputs.v):
        x.view(torch.uint8)[5 : 900 - queries] = 0xFF
    result = cutegen.paged_attention(**inputs.arguments(), mask_mod=band, mod_args=options)
    assert same_bits(result, expected)


def test_a_tile_with_more_blocks_than_its_descriptor_has_bits():
    tensors = padded(1, 40, 140_000, heads=1, kv_heads=1, dim=64)
    check(*tensors, mask_mod=band, mod_args={"left": 700, "sinks": 300})


def test_a_split_with_many_hidden_steps():
    with cutegen.override(sm_count=2):
        inputs = batch([1, 2], [9000, 5000], kv_heads=1)
        inputs.check(mask_mod=band, mod_args={"left": 200, "sinks": 70}, max_seqlen_q=2)


def test_many_short_sequences():
    lengths = [i * 37 % 23 for i in range(70)] + [300]
    tensors, bounds = ragged(lengths, lengths, heads=2, kv_heads=1)
    prefix = torch.arange(71, device="cuda", dtype=torch.int32) % 9
    check(*tensors, **bounds, mask_mod=prefix_lm, mod_args={"prefix": prefix})


def test_loads_stay_inside_their_tensor():
    def shifted(score, batch, head, q_pos, kv_pos, *, bias):
        return score + bias[(kv_pos - 100) * 1000]

    def clamped(score, batch, head, q_pos, kv_pos, *, bias):
        return score + torch.where(kv_pos <= 100, bias[0], bias[2])

    framed = torch.tensor([torch.nan, 1, 0, -2, torch.nan], device="cuda")
    tensors, args = padded(1, 70, 200), {"bias": framed[1:4]}
    out, lse = cutegen.attention(*tensors, score_mod=shifted, mod_args=args, return_lse=True)
    heads.compare(out, lse, *tensors, score_mod=clamped, mod_args=args)


@each_step
def test_a_block_mask_is_reused_and_survives_other_lengths(step):
    options, inputs = both(), batch(QUERIES[step], KEYS)
    arguments = inputs.arguments() | {"max_seqlen_q": max(QUERIES[step])}
    blocks = cutegen.create_block_mask(
        patches, *(arguments[x] for x in ("q", "k_cache", "page_table", "kv_lens")),
        cu_seqlens_q=arguments["cu_seqlens_q"], mod_args={"shown": options["mod_args"]["shown"]},
    )  # fmt: skip
    reusing = {"score_mod": ripple, "mod_args": {"gain": 0.75}, "block_mask": blocks}
    attend = partial(cutegen.paged_attention, **arguments)
    assert same_bits(attend(**reusing), attend(**options))
    arguments["kv_lens"] //= 2
    assert same_bits(attend(**reusing), attend(**options))


def test_a_block_mask_decides_which_blocks_are_skipped_and_which_are_not_masked():
    """The table is out of date once its tensor has changed, which shows what the kernel trusts."""

    def keys(batch, head, q_pos, kv_pos, *, shown):
        return shown[kv_pos]

    (q, k, v), shown = padded(1, 130, 1024), torch.arange(1024, device="cuda") // 256 % 2 == 1
    used = {"seqused_k": torch.tensor([1024], device="cuda")}  # lets one query decode
    for queries in (q, q[:, :1]):
        blocks = cutegen.create_block_mask(keys, queries, k, **used, mod_args={"shown": shown})
        expected = cutegen.attention(queries, k, v, **used, block_mask=blocks)
        shown.logical_not_()
        assert same_bits(cutegen.attention(queries, k, v, **used, block_mask=blocks), expected)


def test_batch_invariance():
    (q, k, v), args = padded(1, 500, 500), {"left": 150, "sinks": 3}
    with cutegen.override(batch_invariant=True):
        whole = cutegen.attention(q, k, v, mask_mod=band, mod_args=args)
        part = cutegen.attention(
            q[:, 401:450], k[:, :450], v[:, :450], mask_mod=band, mod_args=args
        )
    assert same_bits(part, whole[:, 401:450])


def test_a_runner_gives_the_ops_bits():
    options, tensors = both(2, 4), padded(2, 300, 700)
    runner = cutegen.AttentionRunner(
        dtype=heads.BF16, heads=4, kv_heads=2, head_dim=128, score_mod=ripple, mask_mod=patches
    )
    result = runner(*tensors, mod_args=options["mod_args"])
    assert same_bits(result, cutegen.attention(*tensors, **options))


def test_one_graph_serves_any_lengths_and_tensors():
    options, ((q, k, v), bounds) = both(), ragged(QUERIES["prefill"], KEYS, heads=8)
    attend = partial(cutegen.attention, q, k, v, **bounds, **options, return_lse=True)
    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = attend()
    for name, lengths in (("cu_seqlens_q", QUERIES["prefill"]), ("cu_seqlens_k", KEYS)):
        bounds[name].copy_(bounds_of(lengths[::-1]))
        options["mod_args"]["shown"].logical_not_()
        graph.replay()
        heads.compare(out, lse, q, k, v, **bounds, **options)


@each_step
def test_a_functions_tensor_may_be_written_late(step):
    options, inputs = both(), batch(QUERIES[step], KEYS)
    attend = partial(cutegen.paged_attention, **inputs.arguments(), **options)
    shown, expected = options["mod_args"]["shown"], attend()
    source = shown.clone()
    shown.zero_()
    write_late(shown, source)
    assert same_bits(attend(), expected)


SERVE = """
import sys, torch, cutegen
from examples.attention_variants import prefix_lm, soft_cap
bundle, device, arch = sys.argv[1:]
q = torch.ones(2, 200, 4, 128, dtype=torch.bfloat16, device=device)
args = {"prefix": torch.tensor([5, 90], device=device), "cap": 2.0}
options = {"score_mod": soft_cap, "mask_mod": prefix_lm, "mod_args": args}
if device == "cpu":
    needs = cutegen.generator.plan(cutegen.attention, q, q, q, arch=arch, **options)
    cutegen.generator.build(needs.kernels, bundle)
else:
    cutegen.load(bundle)
    print(float((cutegen.attention(q, q, q, **options) - 1).abs().max()))
"""


@pytest.mark.own_target
def test_a_bundle_serves_the_functions_with_no_compiler(python, target, tmp_path):
    bundle, empty = tmp_path / "bundle", tmp_path / "empty"
    built = python("-c", SERVE, bundle, "cpu", target.name, CUDA_VISIBLE_DEVICES="")
    assert built.returncode == 0, built.stderr
    done = python(
        "-c", SERVE, bundle, "cuda", target.name, CUTEGEN_NO_JIT=1, CUTEGEN_CACHE_DIR=empty
    )
    assert done.returncode == 0 and float(done.stdout) < 0.01, done.stderr


def test_torch_compile():
    def model(q, k, v, prefix):
        blocks = cutegen.create_block_mask(prefix_lm, q, k, mod_args={"prefix": prefix})
        q = cutegen.attention(q, k, v, block_mask=blocks, score_mod=soft_cap, mod_args={"cap": 2.0})
        return cutegen.attention(q, k, v, mask_mod=prefix_lm, mod_args={"prefix": prefix})

    prefix = torch.tensor([30, 170], device="cuda", dtype=torch.int32)
    assert_traceable(model, *padded(2, 200, 200), prefix, ops=3)
