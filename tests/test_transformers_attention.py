"""transformers' attention interface: each argument is honoured or refused."""

import contextlib
from types import SimpleNamespace

import models
import pytest
import stand_ins
import torch
import transformers
from transformers import masking_utils

import cutegen
from cutegen.nn import _hf_attention, _hf_masks

LENGTH = 12
DISTANCE = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
CAUSAL = DISTANCE >= 0
STARTS = torch.tensor([0, 5, 5, LENGTH], dtype=torch.int32)
SECOND = torch.arange(LENGTH) >= 5


@pytest.fixture(autouse=True)
def plain_ops(monkeypatch):
    stand_ins.plain_ops(monkeypatch)
    cutegen.nn.register_attention()


def visible(mask=None, module=None, **arguments):
    """Return which keys each query sees. Equal scores and one-hot values put that in the output."""
    q, v = torch.zeros(1, 2, LENGTH, LENGTH), torch.eye(LENGTH).expand(1, 2, -1, -1)
    attend = transformers.AttentionInterface()["cutegen"]
    return (
        attend(module or torch.nn.Module(), q, q, v, mask, scaling=1.0, **arguments)[0][0, :, 0] > 0
    )


def make_mask(**arguments):
    make = transformers.AttentionMaskInterface()["cutegen"]
    sizes = {"batch_size": 1, "q_length": LENGTH, "kv_length": LENGTH}
    return make(**sizes, allow_is_causal_skip=True, **arguments)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"sliding_window": 3}, CAUSAL & (DISTANCE < 3)),
     ({"sliding_window": 3, "is_causal": False}, DISTANCE.abs() < 3),
     ({"sliding_window": (1, 4), "is_causal": False}, (DISTANCE <= 1) & (DISTANCE >= -4)),
     ({"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS, "max_length_q": 7},
      CAUSAL & (SECOND[:, None] == SECOND)),
     ({"indices": torch.tensor([0, 7, -1, 99]).expand(1, LENGTH, 4)},
      CAUSAL & (torch.arange(LENGTH) % 7 == 0)),
     ({"mask": torch.where(DISTANCE % 2 == 0, 0, -torch.inf)[None, None]}, DISTANCE % 2 == 0),
     ({"mask": SECOND[None].long()}, CAUSAL & SECOND),
     ({"head_mask": None, "output_attentions": False, "output_hidden_states": True,
       "use_cache": True, "cache": transformers.DynamicCache()}, CAUSAL)],
)  # fmt: skip
def test_an_argument_is_honoured(arguments, expected):
    assert torch.equal(visible(**arguments), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("position_bias", torch.zeros(1)), ("head_mask", torch.ones(2)), ("sinks", torch.ones(2)),
     ("output_attentions", True), ("cache", object()), ("block_table", torch.zeros(1, 1)),
     ("cu_seq_lens_q", STARTS), ("block_indices", torch.zeros(1, 1, LENGTH, 1).long()),
     ("indices", torch.zeros(LENGTH).long()), ("a_future_option", False)],
)  # fmt: skip
def test_an_argument_is_refused_by_name(name, value):
    with pytest.raises(cutegen.ArgumentError, match=name):
        visible(**{name: value})


@pytest.mark.parametrize(
    "mask",
    [DISTANCE[None, None].float(), torch.zeros(1, LENGTH), CAUSAL, CAUSAL[None],
     CAUSAL[None, None, :, :5], {"full_attention": None}],
    ids=["bias", "float padding", "square", "three dims", "short", "dict"],
)  # fmt: skip
def test_a_mask_that_could_be_misread_is_refused(mask):
    with pytest.raises(cutegen.ArgumentError, match="attention_mask"):
        visible(mask)


@pytest.mark.parametrize("padding", [None, SECOND[None]])
@pytest.mark.parametrize(
    ("pattern", "local_size"),
    [(masking_utils.causal_mask_function, None),
     (masking_utils.sliding_window_causal_mask_function(3), 3),
     (masking_utils.sliding_window_causal_mask_function(3), 4),
     (masking_utils.sliding_window_causal_mask_function(1), 1),
     (masking_utils.chunked_causal_mask_function(3, torch.zeros(1).long()), 3),
     (lambda batch, head, query, key: key % 2 == query % 2, None)],
)  # fmt: skip
def test_a_copy_of_the_mask_shows_the_patterns_keys(pattern, local_size, padding):
    mask = make_mask(mask_function=pattern, local_size=local_size, attention_mask=padding)
    expected = pattern(0, 0, torch.arange(LENGTH)[:, None], torch.arange(LENGTH))
    expected = expected if padding is None else expected & padding
    assert torch.equal(visible(mask if mask is None else mask.clone()), expected)


def test_the_mask_function_refuses_an_unknown_argument():
    with pytest.raises(cutegen.UnsupportedError, match="global_tokens"):
        make_mask(global_tokens=4)


@pytest.mark.parametrize("side", [None, "left"])
def test_a_moved_mask_keeps_its_window(side):
    models.check_moved_mask("cpu", side)


@pytest.mark.parametrize("side", [None, "left"])
def test_a_static_sliding_cache_takes_the_mask_that_generate_made(side):
    model = models.make("mistral", attention="cutegen", sliding_window=24)
    reference = models.rounded(model, [], None)
    models.check_generate(model, reference, side, cache_implementation="static")


def test_the_mask_outranks_a_window_that_the_layer_claims():
    """OLMoE passes any window in its config on to attention, but its mask has none."""
    model = models.make("olmoe", attention="cutegen", head_dim=64, sliding_window=4, num_experts=8)
    tokens = models.batch("cpu")["input_ids"]
    claimed = model(tokens).logits
    model.config.sliding_window = None
    assert torch.equal(claimed, model(tokens).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", models.SPARSE_ATTENTION)
def test_sparse_attention_sees_only_the_indexers_keys(name, cache):
    models.check_sparse_attention(name, "cpu", cache_implementation=cache)


@pytest.fixture
def calls(monkeypatch):
    """Give the options of each call of the op."""
    plain, taken = _hf_attention.attention, []

    def attention(*tensors, **options):
        taken.append(options)
        return plain(*tensors, **options)

    monkeypatch.setattr(_hf_attention, "attention", attention)
    return taken


def test_minimax_takes_its_lists_in_prefill_and_in_decoding(calls):
    models.check_sparse_attention("minimax_m3_vl_text", "cpu")
    assert ["block_indices" in options for options in calls] == [True] * 4


@pytest.mark.parametrize(
    ("arguments", "expected", "takes_lists"),
    [({}, CAUSAL, True),
     ({"cache_position": torch.arange(LENGTH)}, CAUSAL, True),
     ({"cache_position": torch.arange(LENGTH) // 2 * 2},
      CAUSAL & (torch.arange(LENGTH)[:, None] % 2 <= DISTANCE), False),
     ({"sliding_window": 3}, CAUSAL & (DISTANCE < 3), False),
     ({"mask": SECOND[None].long()}, CAUSAL & SECOND, False)],
)  # fmt: skip
def test_block_lists_become_a_mask_beside_any_other_mask(calls, arguments, expected, takes_lists):
    module = SimpleNamespace(config=SimpleNamespace(index_block_size=4))
    lists = torch.tensor([2, -1, 0]).expand(1, 2, LENGTH, 3)
    seen = visible(module=module, block_indices=lists, **arguments)
    assert torch.equal(seen, expected & (torch.arange(LENGTH) // 4 != 1))
    assert ["block_indices" in options for options in calls] == [takes_lists]


@pytest.mark.parametrize("name", models.SPARSE_ATTENTION)
def test_sparse_attention_never_sees_padding(name):
    refusal = pytest.raises(cutegen.UnsupportedError, match=r"block_indices .* padded")
    with refusal if name.startswith("minimax") else contextlib.nullcontext():
        models.check_sparse_attention(name, "cpu", "left")


def test_a_model_compiles_into_one_graph():
    model, inputs = models.make("llama", attention="cutegen"), models.batch("cpu")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(**inputs).logits, model(**inputs).logits)


PADDINGS = {
    "none": "111111111111", "left": "000111111111", "right": "111111111100",
    "both": "001111111110", "holes": "110011111111", "empty": "000000000000",
}  # fmt: skip


@pytest.mark.parametrize("name", PADDINGS)
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    ("queries", "first_key", "unused"), [(12, 0, 0), (4, 0, 0), (1, 2, 0), (12, 0, 3), (1, 0, 3)]
)
def test_only_padding_with_holes_takes_a_boolean_mask(
    calls, name, window, queries, first_key, unused
):
    """A static cache has `unused` keys last, and gives its offset as a tensor."""
    padding = torch.tensor([[x == "1" for x in PADDINGS[row]] for row in ("none", name)])
    keys, offset = LENGTH - first_key + unused, LENGTH - queries
    sliding = masking_utils.sliding_window_causal_mask_function
    arguments = {
        "batch_size": 2, "q_length": queries, "kv_length": keys, "kv_offset": first_key,
        "q_offset": torch.tensor(offset) if unused else offset, "attention_mask": padding,
        "mask_function": sliding(window) if window else masking_utils.causal_mask_function,
        "local_size": window, "config": transformers.LlamaConfig(),
    }  # fmt: skip
    make = transformers.AttentionMaskInterface()["cutegen"]
    mask = make(**arguments, allow_is_causal_skip=not (unused and queries == 1))
    q, v = torch.zeros(2, 1, queries, keys), torch.eye(keys).expand(2, 1, -1, -1)
    attend = transformers.AttentionInterface()["cutegen"]
    given = mask if mask is None else mask.contiguous()
    seen = attend(torch.nn.Module(), q, v, v, given, scaling=1.0)[0][:, :, 0] > 0
    expected = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)[:, 0]
    real = padding[:, offset:]
    assert torch.equal(seen[real], expected[real])
    assert not (seen & ~expected).any()
    assert (calls[0]["mask"] is not None) == (name == "holes" and first_key == 0)
    if mask is not None and calls[0]["mask"] is None:
        lengths = _hf_masks.translate(mask, 2, keys, True, None)
        if (full := _hf_masks.without_lengths(*lengths, queries, keys)[0]) is not None:
            assert torch.equal(full[:, 0], expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_padded_batch_generates_with_no_boolean_mask(calls, name, cache):
    model = models.make(name, attention="cutegen")
    models.check_generate(model, models.rounded(model, [], None), cache_implementation=cache)
    assert all(options["mask"] is None for options in calls)
    assert "cache_leftpad" in calls[0]


@pytest.mark.parametrize("kind", ["t5gemma2", "a_remote_model"])
def test_a_model_that_may_work_on_its_mask_gets_a_full_one(kind):
    make = transformers.AttentionMaskInterface()["cutegen"]
    sizes = {"batch_size": 1, "q_length": 1, "kv_length": LENGTH, "q_offset": torch.tensor(4)}
    mask = make(**sizes, config=SimpleNamespace(model_type=kind), allow_is_causal_skip=False)
    assert torch.equal(mask, CAUSAL[None, None, 4:5])


def test_lengths_for_other_keys_or_in_floats_are_refused():
    for mask in (
        make_mask(attention_mask=SECOND[None]).bfloat16(),
        torch.zeros(1, 1, 2, 1, 5).int(),
    ):
        with pytest.raises(cutegen.ArgumentError, match="attention_mask"):
            visible(mask)


@pytest.mark.parametrize("padded", [False, True])
def test_a_static_caches_steps_share_one_graph(monkeypatch, padded):
    def attention(*tensors, mask, seqused_k, **options):
        assert mask is None
        return plain(*tensors, seqused_k=seqused_k, **options)

    plain = _hf_attention.attention
    monkeypatch.setattr(_hf_attention, "attention", attention)
    model, inputs = models.make("llama", attention="cutegen"), models.batch("cpu", length=40)
    cache, graphs = transformers.StaticCache(model.config, 50), []
    ids, padding = inputs["input_ids"], inputs["attention_mask"] if padded else None
    model(ids, padding, past_key_values=cache)
    torch.compiler.reset()
    step = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for _ in range(3):
        mask = None
        if padded:  # as generate makes it, ahead of the compiled step
            padding = torch.nn.functional.pad(padding, (0, 1), value=1)
            mask = masking_utils.create_causal_mask(
                model.config, torch.empty(3, 1, 0), padding, cache
            )
        step(ids[:, :1], mask, past_key_values=cache)
    assert len(graphs) == 1


def test_a_long_unpadded_decoding_step_gives_its_length(calls):
    q, k = torch.zeros(1, 2, 1, 8), torch.zeros(1, 2, 2000, 8)
    transformers.AttentionInterface()["cutegen"](torch.nn.Module(), q, k, k, None, scaling=1.0)
    assert calls[0]["seqused_k"].tolist() == [2000]
