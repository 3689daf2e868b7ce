"""The checks and the plans of attention with lists of key blocks."""

import json

import pytest
import torch

import cutegen
from cutegen import generator
from cutegen.archs import ARCHS
from cutegen.cli.options import Request

I32 = torch.int32


def new(*shape, dtype=torch.bfloat16, device="meta"):
    return torch.empty(shape, dtype=dtype, device=device)


def paged(tokens=5, page_size=16, device="meta", **changes):
    """Return a call of a MiniMax-M3 layer."""
    k_cache, v_cache = new(9, 2, page_size, 4, 128, device=device).unbind(1)
    shapes = {"page_table": (2, 99), "kv_lens": (2,), "cu_seqlens_q": (3,)}
    shapes["block_indices"] = tokens, 4, 16
    return {
        "q": new(tokens, 64, 128, device=device), "k_cache": k_cache, "v_cache": v_cache,
        "block_size": 128,
        **{name: new(*shape, dtype=I32, device=device) for name, shape in shapes.items()},
    } | changes  # fmt: skip


@pytest.mark.parametrize("arch", ARCHS)
def test_the_workspace_does_not_grow_with_the_tokens(arch):
    few, many, most = (
        generator.plan(cutegen.paged_attention, **paged(n), arch=arch) for n in (1, 9000, 200_000)
    )
    assert [name.split("_sm")[0] for name in most.kernels] == ["block_table", "decode"]
    assert few.kernels == most.kernels
    assert few.workspace_bytes < many.workspace_bytes == most.workspace_bytes < 22e6


def test_each_token_is_in_one_launch_for_each_kv_head(dry):
    for tokens in (9000, 9001):  # the second call takes the plan of the first
        del dry[:], dry.launches[:]
        cutegen.paged_attention(**paged(tokens, 128, "cpu"))
        assert [spec.op for spec in dry] == ["block_table", *["decode"] * 4] * 2
        ranges = [(x["first_token"], x["tokens"]) for x in dry.launches[::5]]
        assert ranges == [(0, 8192), (8192, tokens - 8192)]
        assert [x["sequences"] for x in dry.launches[6:]] == [tokens - 8192] * 4


def test_only_listed_keys_are_kept_in_l2(dry):
    """Marking them to leave first makes a prompt's lists a quarter slower."""
    cutegen.paged_attention(**paged(2, 128, "cpu"))
    cutegen.paged_attention(**paged(2, 128, "cpu", block_indices=None, block_size=None))
    assert [x["single_use"] for x in dry.launches if "single_use" in x] == [0] * 4 + [1]


def test_the_layouts_of_a_transformers_cache_need_no_copy():
    def workspace_bytes(keys):
        q, kv = new(3, 64, 1, 128).transpose(1, 2), new(3, 4, keys, 128).transpose(1, 2)
        lists = new(3, 4, 1, 16, dtype=torch.int64).transpose(1, 2)
        options = {"block_indices": lists, "block_size": 128, "arch": "sm90"}
        return generator.plan(cutegen.attention, q, kv, kv, **options).workspace_bytes

    assert workspace_bytes(101) == workspace_bytes(1_000_001)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_size": None}, "only one of block_indices and block_size"),
        ({"block_indices": None}, "only one of block_indices and block_size"),
        ({"block_size": 0}, "block_size is 0"),
        ({"block_size": 1.5}, "block_size is 1.5"),
        ({"block_size": 1 << 28}, "more keys or pages than a call can hold"),
        ({"block_indices": [[0]]}, "block_indices"),
        ({"block_indices": new(5, 4, 16)}, "block_indices is torch.bfloat16"),
        ({"block_indices": new(4, 5, 16, dtype=I32)}, r"\[5, 4 or 1, blocks\]"),
        ({"block_indices": new(5, 2, 16, dtype=I32)}, r"\[5, 4 or 1, blocks\]"),
        ({"block_indices": new(16, dtype=I32)}, r"\[5, 4 or 1, blocks\]"),
        ({"block_indices": new(5, 4, 1025, dtype=I32)}, "a list may hold 1024 blocks"),
        ({"window": (4, 0)}, "window is given with block_indices"),
        ({"chunk": 64}, "chunk is given with block_indices"),
        ({"mask": new(5, 5, dtype=torch.bool)}, "mask is given with block_indices"),
        ({"alibi_slopes": new(64)}, "alibi_slopes is given with block_indices"),
        ({"block_size": 8, "v_cache": new(9, 16, 4, 128)}, "no multiple of the page size 16"),
    ],
)
def test_a_bad_call_is_refused(changes, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        generator.plan(cutegen.paged_attention, **paged(**changes), arch="sm90")


@pytest.mark.parametrize("tp", [1, 8])
def test_a_models_listed_kernels_serve_its_lists(tmp_path, tp):
    config = {"hidden_size": 512, "intermediate_size": 512, "index_block_size": 128}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    kv = new(2, 16, max(4 // tp, 1), 128)
    cache, table = new(*kv.shape, dtype=torch.float8_e4m3fn), new(2, 99, dtype=I32)

    def forward(tokens):
        q, lists = new(2, tokens, 64 // tp, 128), new(2, tokens, 1, 16, dtype=I32)
        options = {"block_indices": lists, "block_size": 128}
        cutegen.attention(q, kv, kv, **options)
        cutegen.paged_attention(q, cache, cache, table, table[:, 0], **options)

    for arch in ARCHS:
        listed = Request(arch=arch, model=tmp_path, tp=tp, kv_dtype="fp8").select()
        planned = generator.plan_range(forward, (1, 3, 5000), arch=arch).kernels
        assert len(planned) == 3
        assert set(planned) <= {spec.name for spec in listed}


def test_a_call_compiles_into_one_graph(dry):
    compiled = torch.compile(cutegen.paged_attention, backend="aot_eager", fullgraph=True)
    for tokens in (5, 6, 7):
        assert compiled(**paged(tokens, device="cpu")).shape == (tokens, 64, 128)
    assert [spec.op for spec in dry].count("block_table") == 3
