"""The checks and the plans of index_blocks."""

import json

import pytest
import torch

import cutegen
from cutegen.cli.options import Request
from cutegen.generator import plan

I32 = torch.int32


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(tokens=5, heads=4, **changes):
    arguments = {
        "q": meta(tokens, heads, 128),
        "keys": meta(99, 128, 128),
        "page_table": meta(5, 8192, dtype=I32),
        "ends": meta(tokens, dtype=I32),
        "k": 16,
        "block_size": 128,
    }
    return plan(cutegen.index_blocks, arch="sm90", **arguments | changes)


def test_the_workspace_is_bounded_at_a_million_keys():
    tokens, requests = 16384, meta(6, dtype=I32)
    lengths_bytes = 4 * 4 * tokens
    assert planned(tokens, cu_seqlens_q=requests).workspace_bytes <= (256 << 20) + lengths_bytes


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_a_models_bundle_has_the_kernels(tp, tmp_path):
    config = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 1024}
    config["sparse_attention_config"] = {"sparse_block_size": 128, "sparse_num_index_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    listed = {spec.name for spec in Request(arch="sm90", model=tmp_path, tp=tp).select()}
    for requests in (None, meta(6, dtype=I32)):
        kernels = planned(heads=max(4 // tp, 1), cu_seqlens_q=requests).kernels
        assert len(kernels) == 2
        assert set(kernels) <= listed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": 9}, "with 1 to 8 heads"),
        ({"q": meta(5, 4, 96)}, "its dim must be 64 or 128"),
        ({"keys": meta(99, 128, 128, dtype=torch.float16)}, "keys is torch.float16"),
        ({"keys": meta(99, 128)}, r"it must be \[pages, page_size, 128\]"),
        ({"keys": meta(99, 24, 128)}, "a page size of 24"),
        ({"keys": meta(99, 128, 132)[..., :128]}, "multiple of 16 bytes"),
        ({"ends": meta(4, dtype=I32)}, r"ends has shape \[4\]"),
        ({"tokens": 6}, "each token is a request"),
        ({"block_size": 256}, "block_size is 256"),
        ({"k": 0}, "k is 0"),
        ({"local_blocks": -1}, "local_blocks is -1"),
        ({"first_blocks": 9, "local_blocks": 8}, "their sum at most k = 16"),
        ({"workspace_bytes": 100_000}, "one token's 32768 logits"),
        ({"out": meta(5, 16, dtype=I32)}, r"out has shape \[5, 16\]"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        planned(**changes)
