"""index_blocks against fp64 and a sort, on small integers whose logits are exact."""

import itertools

import pytest
import torch
from indexer import ints, top_k
from operands import frame_is_intact, framed
from promises import assert_overlapping_runs_agree, assert_traceable

import cutegen

pytestmark = pytest.mark.gpu

LENGTHS = [700, 1, 0, 128, 129, 2500, 63, 1025]
TOKENS = [3, 1, 2, 0, 13, 111, 5, 30]


def problem(lengths, tokens=None, heads=4, dim=128, page_size=64, dtype=torch.bfloat16):
    """Return causal requests on shuffled pages, with NaN in unused slots, and each token's keys."""
    torch.manual_seed(0)
    columns, counts = -(-max(lengths) // page_size), tokens or [1] * len(lengths)
    table = torch.randperm(len(lengths) * columns, device="cuda").view(-1, columns)
    keys = torch.randint(-8, 9, (len(lengths), columns * page_size, dim), device="cuda").to(dtype)
    for request, length in enumerate(lengths):
        keys[request, length:] = torch.nan
    cache = torch.empty(table.numel(), page_size, dim, device="cuda", dtype=dtype)
    cache[table.flatten()] = keys.view(-1, page_size, dim)
    ends = [n - i for n, count in zip(lengths, counts, strict=True) for i in range(count)[::-1]]
    arguments = {
        "q": torch.randint(-8, 9, (len(ends), heads, dim), device="cuda").to(dtype),
        "keys": cache,
        "page_table": table.int(),
        "ends": ints(ends),
        "cu_seqlens_q": tokens and ints([0, *itertools.accumulate(tokens)]),
    }
    return arguments, [keys[request] for request, count in enumerate(counts) for _ in range(count)]


def expected(arguments, keys, k, block_size, first_blocks=0, local_blocks=0):
    lists = []
    for q, own_keys, end in zip(arguments["q"], keys, arguments["ends"].tolist(), strict=True):
        end = min(max(end, 0), len(own_keys))
        blocks = -(-end // block_size)
        logits = q.new_full((len(q), (blocks + 1) * block_size), -torch.inf, dtype=torch.float64)
        logits[:, :end] = q.double() @ own_keys[:end].double().T
        scores = logits.unflatten(1, (-1, block_size)).amax(2).float()
        scores[:, :first_blocks] = scores[:, max(blocks - local_blocks, 0) :] = torch.inf
        lists.append(top_k(scores, ints([blocks] * len(q)), k))
    return torch.stack(lists)


def assert_exact(arguments, keys, k=4, block_size=128, **forced):
    chosen = cutegen.index_blocks(**arguments, k=k, block_size=block_size, **forced)
    assert torch.equal(chosen, expected(arguments, keys, k, block_size, **forced))


@pytest.mark.parametrize("tokens", [None, TOKENS], ids=["decode", "prefill"])
@pytest.mark.parametrize("heads", [1, 2, 3, 4, 8])
def test_each_head_count(heads, tokens):
    assert_exact(*problem(LENGTHS, tokens, heads), local_blocks=1)


@pytest.mark.parametrize(("block_size", "page_size"), [(16, 128), (32, 48), (64, 16), (128, 1040)])
def test_blocks_and_pages_of_any_size(block_size, page_size):
    for tokens in (None, TOKENS):
        case = problem(LENGTHS, tokens, dim=64, page_size=page_size, dtype=torch.float16)
        assert_exact(*case, k=7, block_size=block_size)
        assert_exact(*case, k=7, block_size=block_size, first_blocks=2, local_blocks=3)


def test_chunks_and_few_sms_change_nothing():
    arguments, keys = problem(LENGTHS, TOKENS)
    with cutegen.override(sm_count=3):
        chosen = cutegen.index_blocks(**arguments, k=5, block_size=32, workspace_bytes=500_000)
    assert torch.equal(chosen, expected(arguments, keys, 5, 32))


def test_max_keys_cuts_what_a_token_sees():
    arguments, keys = problem(LENGTHS, TOKENS)
    chosen = cutegen.index_blocks(**arguments, k=3, block_size=64, local_blocks=1, max_keys=650)
    arguments["ends"] = arguments["ends"].clamp(max=650)
    assert torch.equal(chosen, expected(arguments, keys, 3, 64, local_blocks=1))


def test_a_forced_block_beats_infinite_logits():
    arguments, _ = problem([1024])
    arguments["q"].fill_(1e30), arguments["keys"].fill_(1e30)
    chosen = cutegen.index_blocks(**arguments, k=2, block_size=128, local_blocks=1)
    assert chosen.tolist() == [[[0, 7]] * 4]


def test_views_and_out():
    arguments, keys = problem(LENGTHS, TOKENS)
    best = expected(arguments, keys, 4, 128)
    for name in ("q", "keys"):
        arguments[name] = torch.cat([arguments[name]] * 2, 2)[..., 128:]
    out, frame = framed(torch.zeros_like(best).flatten(0, 1))
    head_major = torch.empty_like(best.transpose(0, 1).contiguous()).transpose(0, 1)
    for target in (out.unflatten(0, (-1, 4)), head_major):
        assert cutegen.index_blocks(**arguments, k=4, block_size=128, out=target) is target
        assert torch.equal(target, best)
    assert frame_is_intact(frame)


def test_wild_indices_and_padding_tokens_are_harmless():
    arguments, keys = problem([1024, 1024], [6, 6])
    arguments["ends"][:2] = ints([2**31 - 1, -(2**31)])
    best = expected(arguments, keys, 4, 128)
    arguments["page_table"][1, ::2], arguments["page_table"][1, 1::2] = 2**31 - 1, -5
    arguments["cu_seqlens_q"][2] = 10
    chosen = cutegen.index_blocks(**arguments, k=4, block_size=128)
    assert torch.equal(chosen[:6], best[:6])
    assert 0 <= chosen[6:10].min() <= chosen[6:10].max() < 8
    assert (chosen[10:] == -1).all()


def test_it_is_traceable():
    arguments, _ = problem(LENGTHS)
    q = arguments.pop("q")
    assert_traceable(lambda q: cutegen.index_blocks(q, **arguments, k=4, block_size=64), q, ops=1)


@pytest.mark.parametrize("graphs", [False, True])
def test_overlapping_runs_agree(graphs):
    arguments, _ = problem(LENGTHS, TOKENS)
    assert_overlapping_runs_agree(
        lambda: cutegen.index_blocks(**arguments, k=4, block_size=64), graphs
    )
