"""append_latent and gather_latent, bit for bit."""

import pytest
import torch
from late_writer import write_late
from latents import FORMS, Pool, as_bytes, encode, queries, random_keys, random_lists
from operands import same_bits

import cutegen
from benchmarks import baselines

pytestmark = pytest.mark.gpu
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
SLOTS = 96


def hard_keys(form):
    """Return keys with zeros, values near the scales' floors, and maxima at a power of two."""
    torch.manual_seed(0)
    keys = random_keys(form, SLOTS)
    keys[:24] *= torch.arange(-16, 8, device="cuda").exp2()[:, None]
    keys[24], keys[25, ::32], keys[26, ::32], keys[27, ::32] = 0, 448, -450, 14
    return keys


def blank(form, page_size):
    return Pool.of(form, hard_keys(form), page_size, torch.zeros(0, device="cuda"))


@each_form
@pytest.mark.parametrize(("page_size", "index"), [(32, torch.int64), (2, torch.int32)])
def test_append_writes_the_listed_records_and_nothing_else(form, page_size, index):
    keys, pool = hard_keys(form), blank(form, page_size)
    slots = torch.randperm(SLOTS, device="cuda").to(index)
    rows = keys[slots]
    slots[:3] = torch.tensor([-1, SLOTS, 2**32 + 1 if index == torch.int64 else -7])
    parts = (rows, None) if page_size == 2 else rows.split([form.dim - 64, 64], 1)
    cutegen.append_latent(*parts, pool.cache, slots, cache_format=form.cache_format)
    expected = Pool.of(form, keys, page_size, slots[3:], power_of_two=True)
    assert torch.equal(pool.storage, expected.storage)


@each_form
def test_gather_dequantizes_and_gives_zeros_outside_the_cache(form):
    pool = Pool.of(form, hard_keys(form), 6)
    slots = torch.randint(0, SLOTS, (7, 9), device="cuda").T
    expected = pool.exact[slots].float().to(form.dtype)
    slots[0, :3], expected[0, :3] = torch.tensor([-1, SLOTS, 2**32 + 1]), 0
    options = {"cache_format": form.cache_format, "out_dtype": form.dtype}
    assert same_bits(cutegen.gather_latent(pool.cache, slots, **options), expected)
    out = torch.empty_like(expected.transpose(0, 1).contiguous()).transpose(0, 1)
    assert same_bits(cutegen.gather_latent(pool.cache, slots, **options, out=out), expected)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_layer_scale(as_tensor):
    form, factor = FORMS["fp8"], torch.tensor([0.0123], device="cuda")
    keys, cache, slots = hard_keys(form), blank(form, 32).cache, torch.arange(SLOTS, device="cuda")
    scale = factor if as_tensor else float(factor)
    cutegen.append_latent(keys, None, cache, slots, kv_scale=scale)
    records, _, exact = encode(form, keys.float() / factor)
    assert torch.equal(as_bytes(cache).flatten(0, 1), records)
    gathered = cutegen.gather_latent(cache, slots, kv_scale=scale)
    assert same_bits(gathered, (exact.float() * factor).bfloat16())


def test_both_wait_for_a_predecessor_that_signals_early():
    form = FORMS["v41"]
    keys, slots = hard_keys(form), torch.arange(SLOTS, device="cuda")
    expected = Pool.of(form, keys, 32)
    cache, options = (
        torch.zeros_like(expected.cache.contiguous()),
        {"cache_format": form.cache_format},
    )
    late = torch.zeros_like(keys)
    write_late(late, keys)
    cutegen.append_latent(late, None, cache, slots, **options)
    assert torch.equal(cache, expected.cache)
    source = cache.clone()
    write_late(cache.zero_(), source)
    assert same_bits(cutegen.gather_latent(cache, slots, **options), expected.exact.bfloat16())


def vllm_module(name):
    return baselines.vllm_module(name) or pytest.skip(f"needs vLLM {baselines.NEWER_VLLM}")


@pytest.mark.own_target
@pytest.mark.parametrize(
    ("name", "theirs"), [("bf16", "auto"), ("fp8", "fp8"), ("v32", "fp8_ds_mla")]
)
def test_the_bytes_are_those_of_vllms_concat_and_cache_mla(name, theirs):
    form, ops = FORMS[name], vllm_module("_custom_ops")
    parts, slots = hard_keys(form).split([512, 64], 1), torch.randperm(SLOTS, device="cuda")
    ours, expected = (blank(form, 32).cache.contiguous() for _ in range(2))
    scale = torch.tensor([0.0123], device="cuda")
    target = expected.view(torch.uint8) if name == "fp8" else expected
    ops.concat_and_cache_mla(*parts, target, slots, theirs, scale)
    options = {"kv_scale": scale} if name == "fp8" else {"cache_format": form.cache_format}
    cutegen.append_latent(*parts, ours, slots, **options)
    assert torch.equal(as_bytes(ours), as_bytes(expected))


@pytest.mark.own_target
@pytest.mark.parametrize("name", ["v4", "v41"])
def test_the_bytes_are_those_of_vllms_deepseek_v4_writers(name):
    form, writers = FORMS[name], vllm_module("models.deepseek_v41.common.ops.cache_utils")
    keys, slots = hard_keys(form), torch.randperm(SLOTS, device="cuda")
    ours, expected = blank(form, 32), blank(form, 32)
    options = {"block_size": 32, "bytes_per_token": ours.cache.shape[2]}
    writers.quantize_and_insert_k_cache(keys, expected.storage, slots, **options)
    cutegen.append_latent(keys, None, ours.cache, slots, cache_format=form.cache_format)
    assert torch.equal(ours.storage, expected.storage)


@pytest.mark.own_target
@pytest.mark.parametrize("name", ["v32", "v4"])
def test_sparse_attention_agrees_with_flashmla_on_the_same_bytes(name):
    form, flashmla = FORMS[name], vllm_module("v1.attention.ops.flashmla")
    if not baselines.on_hopper():
        pytest.skip("FlashMLA's sparse decoding needs Hopper")
    keys, indices = random_keys(form, 1920), random_lists(5, 512, 1920)
    pool, q = Pool.of(form, keys, 64, power_of_two=True), queries(form, 5, 64)
    page_bytes = pool.cache[0].numel()
    padded = torch.nn.functional.pad(
        pool.cache.flatten(1), (0, -page_bytes % (576 if name == "v4" else 1))
    )
    cache = padded[:, :page_bytes].unflatten(1, (64, -1))
    ours, lse = cutegen.sparse_attention(q, cache, indices, **form.options, return_lse=True)
    theirs, their_lse = flashmla.flash_mla_with_kvcache(
        q[:, None], cache[:, :, None], None, None, form.v_dim, flashmla.get_mla_metadata()[0],
        softmax_scale=form.options["scale"], is_fp8_kvcache=True, indices=indices[:, None],
    )  # fmt: skip
    assert (ours.double() - theirs[:, 0]).norm() <= 2**-7 * ours.double().norm()
    torch.testing.assert_close(lse, their_lse[..., 0], atol=1e-3, rtol=0)
