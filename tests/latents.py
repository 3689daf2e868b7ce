"""Latent caches built in plain torch, and what attention on them should give."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from operands import E4M3

from cutegen import generator

BF16, FP16, I32 = torch.bfloat16, torch.float16, torch.int32


class Form(NamedTuple):
    """A kind of cache, with the 16-bit type of its queries."""

    cache_format: str | None
    stored: torch.dtype
    dim: int
    dtype: torch.dtype = BF16
    coded: int = 0
    group: int = 0

    @property
    def v_dim(self):
        return 256 if self.dim == 320 else 512

    @property
    def options(self):
        return {"cache_format": self.cache_format, "v_dim": self.v_dim, "scale": self.dim**-0.5}


USUAL = {
    "bf16": Form(None, BF16, 576),
    "fp8": Form(None, E4M3, 576),
    "v32": Form("deepseek_v32", torch.uint8, 576, coded=512, group=128),
    "v4": Form("deepseek_v4", torch.uint8, 512, coded=448, group=64),
    "v41": Form("deepseek_v41", torch.uint8, 512, coded=512, group=32),
}
FORMS = USUAL | {
    "bf16-512": Form(None, BF16, 512),
    "fp16-320": Form(None, FP16, 320, FP16),
    "fp8-320": Form(None, E4M3, 320, FP16),
}


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def encode(form, keys, power_of_two=True):
    """Return each key's record, its bytes in the plane of scales, and its exact value."""
    if not form.cache_format:
        stored = (keys.float().clamp(-448, 448) if form.stored == E4M3 else keys).to(form.stored)
        return as_bytes(stored), as_bytes(stored)[:, :0], stored.double()
    groups, rope = (
        keys[:, : form.coded].double().unflatten(1, (-1, form.group)),
        keys[:, form.coded :],
    )
    largest, is_v32 = groups.abs().amax(2, keepdim=True), form.cache_format == "deepseek_v32"
    scales = (largest / 448).clamp_min(1e-4) if is_v32 else largest.clamp_min(1e-4) / 448
    mantissa, exponents = torch.frexp(scales)
    exponents = exponents - (mantissa == 0.5).int() + 127
    scales = (exponents << 23).view(torch.float32) if power_of_two or not is_v32 else scales.float()
    codes = (groups / scales).clamp(-448, 448).float().to(E4M3)
    exact = torch.cat([(codes.double() * scales).flatten(1), rope.double()], 1)
    codes, exponents = as_bytes(codes.flatten(1)), exponents[..., 0].to(torch.uint8)
    if is_v32:
        return torch.cat([codes, as_bytes(scales[..., 0]), as_bytes(rope)], 1), codes[:, :0], exact
    if form.cache_format == "deepseek_v41":
        return torch.cat([codes, exponents], 1), codes[:, :0], exact
    return torch.cat([codes, as_bytes(rope)], 1), torch.nn.functional.pad(exponents, (0, 1)), exact


def random_keys(form, count):
    """Each 32 columns of each key have their own magnitude, so that scales differ."""
    keys = torch.randn(count, form.dim // 32, 32, device="cuda")
    spread = torch.rand(count, form.dim // 32, 1, device="cuda") * 4 - 3
    return (keys * spread.exp2()).flatten(1).to(form.dtype)


@dataclass
class Pool:
    cache: torch.Tensor
    exact: torch.Tensor  # [slots, dim] in fp64
    storage: torch.Tensor  # the bytes of the pages, with their padding

    @classmethod
    def of(cls, form, keys, page_size, used=None, power_of_two=False):
        """Pages are padded as vLLM's are. The padding and every slot not in `used` hold 0xFF."""
        records, plane, exact = encode(form, keys, power_of_two)
        if used is not None:
            unused = torch.ones(len(keys), 1, dtype=torch.bool, device=keys.device)
            unused[used.long()] = False
            records, plane = records.masked_fill(unused, 0xFF), plane.masked_fill(unused, 0xFF)
        pages, width = len(keys) // page_size, records.shape[1] + plane.shape[1]
        parts = [x.reshape(pages, page_size * x.shape[1]) for x in (records, plane)]
        padding = 48 + -page_size * width % 16
        storage = torch.nn.functional.pad(torch.cat(parts, 1), (0, padding), value=0xFF)
        cache = storage[:, :-padding].view(form.stored).unflatten(1, (page_size, -1))
        return cls(cache, exact, storage)


@dataclass
class Case:
    """A call's arguments, and each token's keys in fp64 with a mask of those that it sees."""

    form: Form
    arguments: dict
    keys: torch.Tensor  # [keys, dim]
    seen: torch.Tensor  # [tokens, keys]: how often the token sees the key

    def attend(self, dtype=torch.float64, **changes):
        """Return the output, the log-sum-exp, the output on the values' magnitudes, and the most
        that P's underflow in fp16 can change the output."""
        given = self.arguments | changes
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        q = given["q"].flatten(0, -3).to(wide) * given.get("q_scale", 1)
        keys = (self.keys * given.get("kv_scale", 1)).to(dtype).to(wide)
        scores = (q @ keys.T * given["scale"]).to(dtype).to(wide) + self.seen.to(wide).log()[
            :, None
        ]
        lse = scores.logsumexp(-1)
        if "sinks" in given:
            lse = lse.logaddexp(given["sinks"].to(wide))
        probs = (scores - lse[..., None]).exp().nan_to_num().to(dtype).to(wide)
        values = keys[:, : self.form.v_dim]
        underflow = probs.clamp_max(2.0**-25) @ values.abs()
        return (probs @ values).to(dtype).double(), lse, probs @ values.abs(), underflow

    def score_error(self, op, **changes):
        """FP8 wgmma sums with few bits: a score is within 2^-11 of its products' magnitudes.

        The other schedules upcast FP8 queries, and get no such allowance.
        """
        given = self.arguments | changes
        if given["q"].dtype != E4M3 or "_64x64x" not in generator.plan(op, **given).kernels[-1]:
            return 0
        factor = given["scale"] * given.get("q_scale", 1) * given.get("kv_scale", 1)
        return float((given["q"].double().abs() @ self.keys.abs().T).max() * abs(factor)) * 2.0**-11

    def check(self, op, **changes):
        """Each element is within the rounding of P and of the result. The error as a whole is at
        most twice that of plain PyTorch in 16 bits."""
        out, lse = op(**self.arguments | changes, return_lse=True)
        expected, expected_lse, magnitude, underflow = self.attend(**changes)
        error = (out.flatten(0, -3).double() - expected).abs()
        rounding = (
            torch.finfo(self.form.dtype).eps * magnitude
            + torch.finfo(out.dtype).eps * expected.abs()
        )
        drift = self.score_error(op, **changes)
        rounding = 0.55 * rounding + 2 * drift * magnitude
        rounding += underflow * (self.form.stored in (FP16, E4M3))  # these caches have P in fp16
        wrong = ~(error <= rounding + 2.0**-24 * (out.dtype == FP16))
        assert not wrong.any(), (
            f"{int(wrong.sum())} of {wrong.shape}, at {wrong.nonzero()[:8].tolist()}"
        )
        assert error.norm() <= 2 * (self.attend(self.form.dtype, **changes)[0] - expected).norm()
        lse = lse.flatten(0, -2).double()
        torch.testing.assert_close(lse, expected_lse, atol=1e-4 + drift, rtol=1e-5)
        return out


def queries(form, tokens, heads):
    return (torch.randn(tokens, heads, form.dim, device="cuda") * 3).to(form.dtype)


def paged(form, new, lengths, heads=16, page_size=64, causal=True):
    """Requests with `new` tokens on shuffled pages. The table's unused entries are far outside."""
    torch.manual_seed(0)
    counts = [math.ceil(length / page_size) for length in lengths]
    order = torch.randperm(sum(counts) + 1, dtype=I32)
    rows = list(order[:-1].split(counts))
    table = torch.nn.utils.rnn.pad_sequence([*rows, order[-1:]], True, 1 << 30)[:-1]
    seen = torch.zeros(sum(new), len(order) * page_size)
    bounds, used = [0, *itertools.accumulate(new)], []
    for first, count, length, row in zip(bounds, new, lengths, rows, strict=False):
        used.append((row[:, None] * page_size + torch.arange(page_size)).flatten()[:length])
        visible = torch.ones(count, length).tril(length - count if causal else length)
        seen[first : first + count, used[-1]] = visible
    pool = Pool.of(form, random_keys(form, seen.shape[1]), page_size, torch.cat(used).cuda())
    arguments = form.options | {
        "q": queries(form, sum(new), heads),
        "cache": pool.cache,
        "page_table": table.cuda(),
        "kv_lens": torch.tensor(lengths, dtype=I32, device="cuda"),
        "cu_seqlens_q": torch.tensor(bounds, dtype=I32, device="cuda"),
        "max_seqlen_q": max(new),
        "causal": causal,
    }
    return Case(form, arguments, pool.exact, seen.cuda())


def random_lists(tokens, width, slots):
    """Return lists with repeats. A tenth of the entries are -1, and none is slot 0."""
    indices = torch.randint(1, slots, (tokens, width), dtype=I32, device="cuda")
    return indices.masked_fill(torch.rand(tokens, width, device="cuda") < 0.1, -1)


def sparse(form, heads, *lists, slots=1920, magnitude=1):
    """Each list is (indices, counts or None, page size), and has a cache of its own."""
    torch.manual_seed(1)
    arguments = form.options | {"q": queries(form, len(lists[0][0]), heads) / magnitude}
    keys, seen = [], []
    for prefix, (indices, counts, page_size) in zip(("", "extra_"), lists, strict=False):
        valid = (indices >= 0) & (indices < slots)
        if counts is not None:
            valid &= torch.arange(indices.shape[1], device="cuda") < counts[:, None]
        pool = Pool.of(form, random_keys(form, slots) * magnitude, page_size, indices[valid])
        times = torch.zeros(len(indices), slots, device="cuda")
        seen.append(times.scatter_add_(1, indices.long() * valid, valid.float()))
        keys.append(pool.exact)
        named = {"cache": pool.cache, "indices": indices, "counts": counts}
        arguments |= {prefix + name: value for name, value in named.items()}
    return Case(form, arguments, torch.cat(keys), torch.cat(seen, 1))
