"""append_kv, bit for bit."""

import pytest
import torch
from heads import BF16, FP16
from late_writer import write_late
from operands import E4M3, same_bits

import cutegen

pytestmark = pytest.mark.gpu


def stored(x, scale, cache):
    x = x.float() / torch.as_tensor(scale, device="cuda").view(-1, 1)
    if cache == torch.int8:
        return x.round().clamp(-128, 127).to(cache)
    return (x.clamp(-448, 448) if cache == E4M3 else x).to(cache)


def inputs(dtype=BF16, cache=BF16):
    """New keys and values, one pool for both caches with heads of 72 and 40, and slots."""
    torch.manual_seed(0)
    k, v = (torch.randn(37, 3, 112, device="cuda") * 50).to(dtype).split([72, 40], 2)
    pool = torch.ones(9, 3, 8, 144, device="cuda").to(cache).transpose(1, 2)
    return k, v, pool, torch.randperm(72, device="cuda")[:37]


def append(k, v, pool, slots, **scales):
    cutegen.append_kv(k, v, pool[..., :72], pool[..., 80:120], slots, **scales)
    return pool.contiguous()


@pytest.mark.parametrize("cache", [BF16, FP16, E4M3, torch.int8], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
def test_it_writes_the_slots_and_nothing_else(dtype, cache):
    k, v, pool, slots = inputs(dtype, cache)
    slots[:5] = torch.tensor([-1, 72, -(2**40), 2**32 + 3, -8])
    per_head = torch.tensor([0.1, 1.0, 3.0], device="cuda")
    expected = pool.float().reshape(72, 3, 144)
    expected[slots[5:], :, :72] = stored(k[5:], per_head, cache).float()
    expected[slots[5:], :, 80:120] = stored(v[5:], 0.3, cache).float()
    result = append(k, v, pool, slots, k_scale=per_head, v_scale=0.3)
    assert torch.equal(result.float().flatten(0, 1), expected)


def test_other_shapes_and_views_give_the_same():
    k, v, pool, slots = inputs()
    expected = append(k[:36], v[:36], pool.clone(), slots[:36])
    for change in (
        lambda x: x.unflatten(0, (4, 9)),
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    ):
        new_k, new_v, places = (change(x[:36]) for x in (k, v, slots.int()))
        assert same_bits(append(new_k, new_v, pool.clone(), places), expected)
    assert (append(k[:0], v[:0], pool, slots[:0]) == 1).all()
    with pytest.raises(cutegen.ArgumentError, match=r"k_cache has strides .* 16 bytes"):
        cutegen.append_kv(k, v, pool[..., 1:73], pool[..., 80:120], slots)
    assert (pool == 1).all()


def test_a_compiled_call_writes_both_views_of_one_pool():
    k, v, pool, slots = inputs(cache=E4M3)
    expected = append(k, v, pool.clone(), slots)
    torch.compile(append, fullgraph=True)(k, v, pool, slots)
    assert same_bits(pool, expected)


def test_waits_for_a_predecessor_that_signals_early():
    k, v, pool, slots = inputs(cache=E4M3)
    k, v, scale = k.contiguous(), v.contiguous(), torch.rand(3, device="cuda")
    expected = append(k, v, pool.clone(), slots, k_scale=scale, v_scale=scale)
    for tensor in (k, v, slots, scale):
        source, fresh = tensor.clone(), pool.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(append(k, v, fresh, slots, k_scale=scale, v_scale=scale), expected)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("page_size", [1, 48, 528, 2048])
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_fp8_input_keeps_its_bits_on_any_page_size(page_size, index):
    torch.manual_seed(0)
    pages = 4300 // page_size
    count = pages * page_size
    new = torch.randint(256, (count + 3, 3, 144), dtype=torch.uint8, device="cuda")  # NaNs too
    slots = torch.cat([torch.randperm(count), torch.tensor([-1, count, -page_size])]).to(index)
    slots[:9] = -1
    pool = torch.ones(pages, 3, page_size, 144, dtype=torch.uint8, device="cuda").transpose(1, 2)
    expected = pool.flatten(0, 1).clone()
    for columns in (slice(72), slice(80, 120)):
        expected[slots[9:count].long().cuda(), :, columns] = new[9:count, :, columns]
    k, v = new.view(E4M3)[..., :72], new.view(E4M3)[..., 80:120]
    append(k, v, pool.view(E4M3), slots.cuda())
    assert torch.equal(pool.flatten(0, 1), expected)


@pytest.mark.timeout(120)
def test_slots_beyond_2_to_the_30():
    """Such slots are past the range of the multiply-shift divisor. K and V share 16 GiB here."""
    pages, page_size = 2**30 // 528 + 8, 528
    cache = torch.empty(pages, page_size, 1, 8, dtype=BF16, device="cuda")
    tail = cache.flatten(0, 1)[2**30 - 1 :].zero_()
    offsets = torch.tensor([0, 1, 600, len(tail) - 1], device="cuda")
    k = torch.randn(4, 1, 8, device="cuda").to(BF16)
    cutegen.append_kv(k, k, cache, cache, offsets + (2**30 - 1))
    assert torch.equal(tail, torch.zeros_like(tail).index_copy(0, offsets, k))
