"""A user's function means in C++ what it means on torch tensors, or is refused at its line."""

import functools
import math

import functors
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention import flex_attention as flex

import cutegen
from cutegen import generator as cg
from cutegen.core import steps, tracer
from cutegen.core.expr import EPILOGUE, MASK_MOD, SCORE_MOD
from cutegen.core.lowering import lower

COUNT = 400
_RANDOM = torch.Generator().manual_seed(0)


def integers(low, high, *shape):
    return torch.randint(low, high, shape, generator=_RANDOM, dtype=torch.int32)


# Sums and products of quarters are exact in fp32, so the random expressions have one right result.
INPUTS = (
    integers(-12, 13, COUNT) / 4,
    *(integers(0, 3, COUNT), integers(0, 4, COUNT)),
    *(integers(-9, 10, COUNT), integers(0, 10, COUNT)),
)
ARGS = {
    "table": (integers(-12, 13, 10, 4) / 4).T,
    "ids": integers(-5, 6, 10),
    "flags": integers(0, 2, 3, 10).bool(),
    "one": torch.tensor(1.25),
    "count": -3,
    "cap": 2.5,
    "switch": True,
}


def agree(functions, hook, folder, inputs=INPUTS, names=None, **tolerances):
    found = functors.results(functions, hook, inputs, ARGS, folder)
    for function, got, name in zip(functions, found, names or functions, strict=True):
        wanted = torch.as_tensor(function(*inputs, **functors.taken_by(function, ARGS))).double()
        torch.testing.assert_close(
            got, wanted.expand(COUNT), equal_nan=True, msg=f"{name}: {{}}".format, **tolerances
        )


LEAVES = {
    "int": ["b", "h", "q", "k", "ids[k]", "(k + count)", "(q + ids.shape[0])"],
    "float": ["s", "table[h, k]", "table[h, q]", "(s * cap)", "(one + h)"],
    "bool": ["flags[b, k]", "flags[b, q]", "(flags[0, k] & switch)", "(q >= k)"],
}
CONSTANTS = {"int": [1, 2, 3, 8, -1, -4, -7], "float": [0.5, -1.5, 3.0], "bool": [True, False]}
# I, F and B are expressions of a type, and i, f and b are constants.
FORMS = {
    "int": "{I}+{I};{I}-{i};{i}-{I};{I}*{I};-{I};abs({I});~{I};{I}//{i};{I}%{i};{I}//({I}|1);"
    "{I}%({I}|1);{I}&{I};{I}^{i};{I}|{B};{I}>>h;{I}<<b;{B}+{I};{B}*{i};{F}.int();ids[{I}%10];"
    "ids[{I}%7-7];cg.minimum({I},{i});cg.maximum({I},{I});cg.where({B},{I},{i});{I}.sign()",
    "float": "{F}+{F};{F}-{I};{f}-{F};{F}*{I};{I}*{f};{F}*{B};-{F};{F}.abs();{F}/4;{I}/2;{F}//{f};"
    "{F}%{f};{F}//({I}|1);{I}%{f};{F}.floor();torch.ceil({F});cg.minimum({F},{I});"
    "{F}.clamp(min={f});torch.where({B},{F},{f});table[{I}%4,{I}%10];({I}*({I}%7+1)*21)/21",
    "bool": "{I}<{I};{I}>={F};{F}<={f};{i}>{I};{I}=={I};{B}!={B};{B}&{B};{B}|{b};{B}^{B};~{B};"
    "{B}+{B};{I}.bool();torch.logical_and({I},{F});cg.where({B},{B},{B})",
}


@st.composite
def expressions(draw, kind, depth=3):
    if depth == 0 or draw(st.integers(0, 5)) == 3:
        return draw(st.sampled_from(LEAVES[kind]))

    class Operands:
        def __getitem__(self, letter):
            kind = {"i": "int", "f": "float", "b": "bool"}[letter.lower()]
            constants = st.sampled_from(CONSTANTS[kind])
            return f"({draw(constants if letter.islower() else expressions(kind, depth - 1))})"

    return draw(st.sampled_from(FORMS[kind].split(";"))).format_map(Operands())


def test_random_expressions_give_torchs_results(tmp_path):
    texts = []

    @settings(max_examples=300, phases=[Phase.generate])
    @given(st.sampled_from(list(FORMS)).flatmap(expressions))
    def collect(text):
        texts.append(text)

    collect()
    head = f"lambda s, b, h, q, k, *, {', '.join(ARGS)}: "
    functions = [eval(head + text, {"cg": cg, "torch": torch}) for text in texts]
    agree(functions, SCORE_MOD, tmp_path, names=texts, rtol=1e-6, atol=0)


def t5_bucket(s, b, h, q, k):
    distance = (k - q).abs()
    far = 2 + (torch.log(distance.float() / 2 + 1e-3) / math.log(8 / 2) * 3).to(torch.long)
    return s + torch.where(distance < 2, distance, torch.min(far, torch.full_like(far, 4)))


SCORE_MODS = [
    t5_bucket,
    lambda s, b, h, q, k, *, cap: cap * cg.tanh(s / cap),
    lambda s, b, h, q, k: 30 * torch.tanh(s / 30) + torch.exp2(-((h + 1) * 8.0 / 4)) * (k - q),
    lambda s, b, h, q, k: cg.exp(s) + cg.log(abs(s) + 1) + cg.erf(s) + cg.sigmoid(q) + cg.sqrt(k),
    lambda s, b, h, q, k: torch.sin(s * 9) + (k * 50.0).cos() + torch.rsqrt(h + 1) + cg.log(2),
    lambda s, b, h, q, k: s**3 + 2**h + 2.0**q + (k + 1.0) ** -2 + k**0.5 + 1.5**s + (h + 1) ** s,
    lambda s, b, h, q, k: functional.gelu(s) + functional.gelu(s, approximate="tanh") * 3,
    lambda s, b, h, q, k: functional.silu(s) + functional.relu(q) + functional.softplus(s * 9),
    lambda s, b, h, q, k: functional.leaky_relu(s, 0.2) + s.square() + s.where(q > k, -s),
    lambda s, b, h, q, k: s.masked_fill(q < k, -math.inf) + (q > 2).to(s.dtype) * np.float32(2),
    lambda s, b, h, q, k: cg.maximum(cg.log(s), 0) + q / k + s / h,  # NaNs and infinities
    lambda s, b, h, q, k: torch.div(q, 3, rounding_mode="floor") + (k * 49 / 49).floor(),
    lambda s, b, h, q, k: torch.where(q > k, s, torch.finfo(torch.float32).min),
    lambda s, b, h, q, k, *, table: table[h, -1] + table[2][k] + table.size(-1),
    lambda s, b, h, q, k: 1.5,
    functools.partial(lambda s, b, h, q, k, *, sign: s if sign > 0 else -s, sign=-1),
]


def test_functions_of_floats_give_torchs_results(tmp_path):
    agree(SCORE_MODS, SCORE_MOD, tmp_path, rtol=1e-5, atol=1e-5)


def test_flex_attentions_own_combinators_are_traced(tmp_path):
    def causal(b, h, q, k):
        return q >= k

    masks = [flex.and_masks(causal, lambda b, h, q, k: q - k < 3), flex.noop_mask]
    masks += [flex.or_masks(cg.mask_mod(causal), lambda b, h, q, k: k == 7)]
    agree(masks, MASK_MOD, tmp_path, INPUTS[1:], rtol=0, atol=0)


def test_an_index_outside_a_tensor_is_clamped(tmp_path):
    guarded = torch.full((9, 20), math.nan)
    table = guarded[3:6, 5:15].copy_(torch.randn(3, 10))
    ends = torch.tensor([-(2**31), -11, -10, -3, -1, 0, 2, 3, 9, 10, 2**31 - 1])
    rows, columns = torch.cartesian_prod(ends, ends).T
    functions = [
        lambda s, b, h, q, k, *, table: table[q, k ^ 0],
        lambda s, b, h, q, k, *, table: table[h, k],  # known not to be negative, but is here
    ]
    inputs = rows, rows, rows, rows, columns
    signed, natural = functors.results(functions, SCORE_MOD, inputs, {"table": table}, tmp_path)
    assert torch.equal(signed.float(), table[rows.clamp(-3, 2), columns.clamp(-10, 9)])
    assert natural.isfinite().all()


CAPTURED = torch.ones(4)
UNTRACEABLE = {
    "Write where": lambda s, b, h, q, k: s if q > k else 0.0,
    "for `and`": lambda s, b, h, q, k: s * (q > k and k > 0),
    "minimum or maximum": lambda s, b, h, q, k: min(s, 1.0),
    "for math.exp": lambda s, b, h, q, k: math.exp(s),
    "in place of a list": lambda s, b, h, q, k: s * [1, 2][h],
    "not one of its parameters": lambda s, b, h, q, k: s + CAPTURED[h],
    "keyword-only parameter": lambda s, b, h, q, k: s + CAPTURED[0],
    "mod_args": lambda s, b, h, q, k: CAPTURED[0] * s,
    "softmax is not among": lambda s, b, h, q, k: torch.softmax(s, -1),
    "sum is not among": lambda s, b, h, q, k: s.sum(),
    "reads one element": lambda s, b, h, q, k, *, t: t[h, :],
    "is one number": lambda s, b, h, q, k: s[0],
    "cast to torch.bfloat16": lambda s, b, h, q, k: s.to(torch.bfloat16),
    "must return one value": lambda s, b, h, q, k: None,
    "NameError": lambda s, b, h, q, k: s + missing,  # noqa: F821
    "has 4 positional parameters": lambda b, h, q, k: q,
    "in parentheses": lambda s, b, h, q, k: s & q,
    "must be a bool": lambda s, b, h, q, k: cg.where(q, s, 0),
    "does not fit in 32 bits": lambda s, b, h, q, k: q + 2**40,
    "divided by 0": lambda s, b, h, q, k: q // 0,
    "rename it": lambda s, b, h, q, k, *, t, t_size0: s,
}


@pytest.mark.parametrize("advice", UNTRACEABLE)
def test_an_error_points_at_the_line_and_says_what_to_write(advice):
    function = UNTRACEABLE[advice]
    with pytest.raises(cutegen.ArgumentError) as raised:
        cg.score_mod(function)
    message, source = str(raised.value).split("\n")
    assert message.startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert advice in message and advice in source


def test_an_error_of_types_points_at_its_line_once_the_arguments_are_known():
    def helper(table, x):
        return table[x]

    def function(value, row, column, *, table):
        return value + helper(table, row)

    traced = steps.parse(cg.epilogue(function).description[0])
    place = f":{helper.__code__.co_firstlineno + 1}: in epilogue, table gets 1 indices, but it "
    for value, rest in ((torch.ones(2, 2), "has 2 dimensions"), (1.0, "is a number")):
        with pytest.raises(cutegen.ArgumentError, match=place + rest):
            lower(traced, EPILOGUE, {"table": functors.kind_of(value)})


def test_a_kernels_name_follows_what_a_function_computes():
    def word(function, **args):
        kinds = {k: functors.kind_of(x) for k, x in args.items()}
        return tracer.functor(function, EPILOGUE, **kinds).word

    assert word(lambda x: x * 2) == word(lambda value, row, column: (row + 1, value * 2.0)[1])
    assert len({word(lambda x, c=c: x * c) for c in (0.0, -0.0, 1.0, math.nan)}) == 4
    tensors = torch.ones(4), torch.ones(4).half(), torch.ones(8)[::2], torch.ones(4).bool()
    assert len({word(lambda x, m, n, *, t: x * t[n], t=t) for t in (*tensors, torch.ones(9))}) == 4


def test_the_text_serves_a_process_that_never_saw_the_function(monkeypatch):
    traced = tracer.trace(t5_bucket, SCORE_MOD)
    text = traced.text
    monkeypatch.setattr(steps, "_traced", {})
    assert lower(steps.parse(text), SCORE_MOD, {}) == lower(traced, SCORE_MOD, {})
    for damaged in ("", text[:-1], "[1,[],[]]", '[1,["a b"],[["input",[],0]]]'):
        with pytest.raises(cutegen.ArgumentError, match="is not the text of a function"):
            steps.parse(damaged)


def test_what_a_row_shares_is_hoisted():
    def function(s, b, h, q, k, *, ids, cap):
        return cg.where(ids[q] == ids[k], s / cap, 0)

    kinds = {k: functors.kind_of(x) for k, x in ARGS.items()}
    printed = tracer.functor(function, SCORE_MOD, **kinds).cpp
    per_element = " ".join([*(x.code for x in printed.element_locals), printed.result])
    assert per_element.count("ids_.data") == 1 and "div" not in per_element
    assert len(printed.hoisted) == 2
