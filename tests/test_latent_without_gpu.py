"""The ops on a latent cache: their checks, their specs and what they pass to the kernels."""

from dataclasses import replace

import pytest
import torch
from latents import BF16, FORMS, FP16, I32, Pool
from operands import E4M3
from tracing import meta, traced

import cutegen
from cutegen import ArgumentError
from cutegen.archs import ARCHS, SM90
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.latent import choose, records, schedules

each_form = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))


def new(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def paged(**changes):
    arguments = {"q": new(2, 1, 16, 576), "cache": new(4, 64, 576), "scale": 0.1}
    arguments |= {"page_table": new(2, 2, dtype=I32), "kv_lens": new(2, dtype=I32)}
    return cutegen.latent_attention(**arguments | changes)


def sparse(**changes):
    arguments = {"q": new(2, 16, 576), "cache": new(4, 64, 576), "scale": 0.1}
    return cutegen.sparse_attention(**arguments | {"indices": new(2, 9, dtype=I32)} | changes)


def append(**changes):
    arguments = {"latent": new(2, 512), "rope": new(2, 64), "cache": new(4, 64, 576)}
    return cutegen.append_latent(**arguments | {"slots": new(2, dtype=I32)} | changes)


def gather(**changes):
    return cutegen.gather_latent(**{"cache": new(4, 64, 576), "slots": new(2, dtype=I32)} | changes)


V32 = {"cache": new(4, 64, 656, dtype=torch.uint8), "cache_format": "deepseek_v32"}
V4_ROWS = {"cache": new(4, 2, 592, dtype=torch.uint8)[..., :584], "cache_format": "deepseek_v4"}
EXTRA = {"extra_cache": new(4, 2, 576), "extra_indices": new(2, 5, dtype=I32)}
REFUSED = [
    (paged, {"scale": None}, "scale is of type NoneType; it must be a number"),
    (paged, {"scale": float("nan")}, "scale is nan; it must be finite"),
    (paged, {"causal": 1}, "causal is 1; it must be True or False"),
    (paged, {"v_dim": 256}, "v_dim is 256; with keys of 576 columns it must be 512"),
    (paged, {"q": new(2, 16, 576)}, r"q has shape \[2, 16, 576\]; it must be \[batch, q_len"),
    (paged, {"q": new(2, 1, 16, 512)}, "the cache's keys have 576 columns"),
    (paged, {"q": new(2, 1, 16, 576, dtype=FP16)}, "q is torch.float16"),
    (paged, {"q": new(2, 1, 16, 576, dtype=E4M3)}, "q is torch.float8_e4m3fn"),
    (paged, {"q": (new(2, 1, 16, 512), None)}, "it must be a tensor or a pair of tensors"),
    (paged, {"q": (new(2, 1, 16, 512), new(2, 1, 8, 64))}, r"q\[1\] has shape"),
    (paged, {"cache": new(4, 64, 1, 576)}, r"it must be \[pages, page_size, width\]"),
    (paged, {"cache": new(4, 64, 128)}, "cache has a last dimension of 128"),
    (paged, {"cache": new(4, 64, 577)[..., 1:]}, "start on a multiple of 16 bytes"),
    (paged, {"cache": new(1, 1, 576).expand(1 << 24, 64, 576)}, r"fewer than 2\^30 slots"),
    (paged, {"cache": V32["cache"]}, "cache is torch.uint8"),
    (paged, {"cache_format": "fp8_ds_mla"}, "cache_format is 'fp8_ds_mla'; it must be None or"),
    (paged, V32 | {"cache_format": "deepseek_v41"}, "cache_format 'deepseek_v41' needs 528"),
    (paged, V32 | {"kv_scale": 2.0}, "kv_scale is 2.0; .* holds its own scales"),
    (paged, {"kv_lens": new(3, dtype=I32)}, "kv_lens has shape"),
    (paged, {"page_table": new(2, 2)}, "page_table is torch.bfloat16"),
    (paged, {"sinks": new(8)}, "sinks has shape"),
    (paged, {"q_scale": new(2, dtype=torch.float32)}, r"must broadcast to \[batch, 1\]"),
    (paged, {"out": new(2, 1, 16, 576)}, "out must match q, with v_dim columns"),
    (sparse, {"indices": new(2, 9, dtype=torch.int64)}, "indices is torch.int64"),
    (sparse, {"indices": new(3, 9, dtype=I32)}, "indices has shape"),
    (sparse, {"indices": new(2, 1, dtype=I32).expand(2, 1 << 30)}, "a list may hold"),
    (sparse, {"counts": new(2, 1, dtype=I32)}, "counts has shape"),
    (sparse, {"extra_cache": new(4, 2, 576)}, "give both or none"),
    (sparse, {"extra_counts": new(2, dtype=I32)}, "it needs extra_cache and extra_indices"),
    (sparse, EXTRA | {"extra_cache": new(4, 2, 512)}, "it must have the dtype and width of cache"),
    (sparse, V4_ROWS | {"q": new(2, 16, 512)}, "each page must be contiguous"),
    (append, {"rope": None}, "together hold the key's 576 columns"),
    (append, {"latent": new(2, 508), "rope": new(2, 68)}, "a positive multiple of 8"),
    (append, {"rope": new(2, 64, dtype=FP16)}, "rope is torch.float16"),
    (append, {"slots": new(3, dtype=I32)}, "each token of latent has one slot"),
    (append, {"kv_scale": 0.0}, "kv_scale is 0.0; it must be finite and positive"),
    (gather, V32 | {"out_dtype": FP16}, "out_dtype is torch.float16"),
    (gather, {"out": new(2, 512)}, "each slot gives one key"),
    (gather, {"kv_scale": new(2, dtype=torch.float32)}, "must broadcast to one element"),
]


@pytest.mark.parametrize(("op", "changes", "message"), REFUSED, ids=[x[2] for x in REFUSED])
def test_a_bad_argument_is_named_before_any_launch(dry, op, changes, message):
    with pytest.raises(ArgumentError, match=message):
        op(**changes)
    assert not dry


def test_a_packed_cache_of_bytes_is_traced_without_a_graph_break():
    packed = {"cache_format": "deepseek_v32"}

    def model(q, cache, slots):
        cutegen.append_latent(q[:, 0, :512], q[:, 0, 512:], cache, slots[:, 0], **packed)
        dense = cutegen.latent_attention(q[:, None], cache, slots, slots[:, 0], scale=0.1, **packed)
        lists = {"extra_cache": cache, "extra_indices": slots, **packed}
        listed = cutegen.sparse_attention(q, cache, slots, scale=0.1, **lists)
        return dense[:, 0] + listed + cutegen.gather_latent(cache, slots, **packed)[..., :512]

    compiled, graphs = traced(model)
    out = compiled(meta(2, 16, 576), meta(4, 64, 656, dtype=torch.uint8), meta(2, 16, dtype=I32))
    assert out.shape == (2, 16, 512) and len(graphs) == 1


def test_more_steps_than_the_scheduler_can_count_are_refused():
    q, cache = torch.empty(70000, 1, 16, 576, dtype=BF16, device="meta"), new(4, 64, 576).to("meta")
    table = torch.empty(70000, 1 << 14, dtype=I32, device="meta")
    with pytest.raises(ArgumentError, match="more work than one call can count"):
        cutegen.generator.plan(cutegen.latent_attention, q, cache, table, table[:, 0], scale=1.0)


@each_form
def test_every_op_takes_a_padded_cache_in_place(dry, form):
    keys = new(12, form.dim, dtype=form.dtype)
    cache, slots = Pool.of(form, keys, 3).cache, new(12, dtype=I32)
    cutegen.append_latent(keys, None, cache, slots, cache_format=form.cache_format)
    gathered = cutegen.gather_latent(cache, slots, cache_format=form.cache_format, out=keys)
    out = cutegen.sparse_attention(gathered.view(4, 3, -1), cache, slots.view(4, 3), **form.options)
    assert (out.shape, out.dtype) == ((4, 3, form.v_dim), form.dtype)
    assert [catalog.named(spec.name) for spec in dry] == dry
    record_stride = 576 if form.cache_format == "deepseek_v4" else cache.stride(1)
    assert len(dry.launches) == 3
    for launch in dry.launches:
        place = launch["cache"], launch["cache_stride0"], launch["cache_stride1"]
        assert place == (cache.data_ptr(), cache.stride(0), record_stride)


def test_the_last_columns_of_q_come_from_q_or_from_the_second_of_a_pair(dry):
    q, rope = new(2, 1, 16, 576), new(2, 1, 16, 64)
    paged(q=q)
    paged(q=(q[..., :512], rope))
    whole, pair = dry.launches
    assert (whole["q_tail"], whole["q_tail_stride2"]) == (q.data_ptr() + 1024, 576)
    assert (pair["q"], pair["q_tail"], pair["q_tail_stride2"]) == (
        q.data_ptr(),
        rope.data_ptr(),
        64,
    )


def test_each_list_has_its_own_cache(dry):
    sparse(**EXTRA)
    (launch,) = dry.launches
    assert (launch["page_size"], launch["most_keys"]) == (64, 9)
    assert (launch["extra_page_size"], launch["extra_most_keys"]) == (2, 5)
    assert (launch["requests"], launch["q_rows"], launch["q_stride0"]) == (2, 1, 16 * 576)


def test_the_workspace_does_not_grow_with_the_tokens():
    def workspace(tokens):
        q, cache = (torch.empty(n, 128, 576, dtype=BF16, device="meta") for n in (tokens, 9))
        indices = torch.empty(tokens, 2048, dtype=I32, device="meta")
        plan = cutegen.generator.plan(
            cutegen.sparse_attention, q, cache, indices, scale=1.0, arch="sm90"
        )
        return plan.workspace_bytes

    assert 0 < workspace(70000) == workspace(1000) < 36e6


@pytest.mark.parametrize("arch", ARCHS.values(), ids=list(ARCHS))
def test_every_head_count_has_a_grid_that_fits(arch):
    bf16 = DataType.bf16
    layer = choose.LatentProblem(dtype=bf16, record=records.plain(bf16, 576), out=bf16, heads=1)
    for heads in range(1, 129):
        for sm_count, requests, tokens in ((1, 1, 1), (arch.sm_count, 5, 3), (999, 200, 512)):
            problem = replace(layer, heads=heads, requests=requests, tokens=tokens, longest=tokens)
            choice = choose.choose(problem, Machine(arch, sm_count))
            ctas = choice.launch["groups"] * choice.launch["ranks"]
            assert 0 < ctas == choice.launch["ctas"] <= min(sm_count, choice.spec.counter_words)
            assert choice.spec.row_floats == (272 if choice.spec.uses_wgmma else 520)
            assert choice.workspace_floats == 2 * ctas * choice.spec.rows * choice.spec.row_floats


def test_only_the_lists_of_a_long_prompt_take_the_prefill_kernel(dry):
    cache = torch.empty(4, 64, 576).bfloat16()
    for tokens in (1, 256, 512, 513, 9000):
        q, indices = cache.new_empty(tokens, 16, 576), torch.zeros(tokens, 32).int()
        cutegen.sparse_attention(q, cache, indices, scale=1.0)
        assert dry[-1].for_prefill == (tokens > 512)
        cutegen.latent_attention(q[:, None], cache, indices, indices[:, 0], scale=1.0)
        assert not dry[-1].for_prefill


def test_a_spec_refuses_what_its_target_or_record_cannot_do():
    spec = schedules.specs(SM90, DataType.bf16, records.PACKED["deepseek_v4"], DataType.bf16)[0]
    for changes, message in (
        ({"rows": 32}, "rows is 32"),
        ({"arch": "sm120", "stages": 8}, "but sm120 allows"),
        ({"dtype": DataType.f16}, "dtype is"),
        ({"for_prefill": True}, "for_prefill is True"),
        ({"stages": 1}, "stages is 1; it must be at least 2"),
    ):
        with pytest.raises(ArgumentError, match=message):
            replace(spec, **changes)


def test_explain_shows_the_choice(cli):
    code, text = cli("explain", "latent", "-m", 4, "--heads", 16, "--fp8")
    assert not code
    assert "Chosen: latent_attention_sm90_bf16_e4m3x576_16x32" in text
