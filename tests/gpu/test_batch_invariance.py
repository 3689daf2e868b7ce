"""With batch_invariant=True, a token's attention does not depend on where its prompt is cut."""

import itertools

import pytest
import torch
from heads import BF16, FP16, padded
from operands import E4M3, same_bits
from pages import Batch, batch

import cutegen

pytestmark = pytest.mark.gpu

# Long chunks, speculative decoding and single decoded tokens, which start at odd places.
CUTS = [0, 1, 2, 131, 147, 148, 165, 420, 421, 425, 699, 700]


@pytest.fixture(autouse=True)
def invariant():
    with cutegen.override(batch_invariant=True):
        yield


@pytest.mark.parametrize("bounds", [{}, {"window": (200, 0)}, {"chunk": 300}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "cache", "dim"),
    [(BF16, BF16, 128), (BF16, E4M3, 128), (FP16, FP16, 128), (BF16, BF16, 256)],
    ids=str,
)
@pytest.mark.native("sm100", when=lambda x: x.dtype == BF16 and x.dim == 128)
def test_chunked_prefill_and_decoding_give_the_whole_prompts_bits(dtype, cache, dim, bounds):
    prompt = batch([700], [700], cache=cache, dtype=dtype, dim=dim)
    whole = prompt.check(**bounds)
    for start, stop in itertools.pairwise(CUTS):
        k, v = prompt.k[:stop].clone(), prompt.v[:stop].clone()
        unseen = max(start - 200, 0) if "window" in bounds else 0
        k[:unseen], v[:unseen] = torch.nan, torch.nan
        chunk = Batch(prompt.q[start:stop], k, v, [stop - start], [stop]).arguments()
        got = cutegen.paged_attention(**chunk, max_seqlen_q=stop - start, **bounds)
        assert same_bits(got, whole[start:stop]), (start, stop)


@pytest.mark.parametrize("window", [None, (200, 0)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.native("sm100", when=lambda x: x.dtype != E4M3)
def test_so_do_chunks_of_contiguous_attention(dtype, window):
    q, k, v = padded(1, 700, 700, dtype=dtype)
    whole = cutegen.attention(q, k, v, causal=True, window=window)
    for start, stop in itertools.pairwise(CUTS):
        chunk = q[:, start:stop], k[:, :stop], v[:, :stop]
        got = cutegen.attention(*chunk, causal=True, window=window)
        assert same_bits(got, whole[:, start:stop]), (start, stop)
