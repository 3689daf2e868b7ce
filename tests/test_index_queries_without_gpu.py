"""rope_index_queries refuses bad arguments before any launch."""

import pytest
import torch

import cutegen
from cutegen.generator import plan


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(**changes):
    arguments = {
        "q": meta(5, 64, 128),
        "weights": meta(5, 64),
        "positions": meta(5, dtype=torch.int64),
        "cos_sin": meta(99, 64),
    }
    with cutegen.override(arch="sm90"):
        return plan(cutegen.rope_index_queries, **arguments | changes)


def test_the_table_selects_the_kernel():
    wide = planned(cos_sin=meta(99, 64, dtype=torch.float32), latent_q=meta(5, 16, 64))
    assert list(planned().kernels) == ["rope_index_queries_sm90_bf16_bf16table"]
    assert list(wide.kernels) == ["rope_index_queries_sm90_bf16_fp32table"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": meta(5, 128)}, r"q has shape \[5, 128\]"),
        ({"q": meta(5, 64, 96)}, "96"),
        ({"weights": meta(5, 64, dtype=torch.float16)}, "weights is torch.float16"),
        ({"positions": meta(4, dtype=torch.int32)}, r"positions has shape \[4\]"),
        ({"cos_sin": meta(99, 24)}, "cos_sin has 24 columns"),
        ({"cos_sin": meta(99, 256)}, "cos_sin has 256 columns"),
        ({"latent_q": meta(5, 16, 32)}, r"latent_q has shape \[5, 16, 32\]"),
        ({"latent_cos_sin": meta(99, 64)}, "latent_q is None"),
        ({"latent_q": meta(5, 16, 64), "latent_cos_sin": meta(9, 64)}, "must match cos_sin"),
        ({"scale": meta()}, "scale is a tensor"),
        ({"out": meta(5, 64, 128)}, "out is torch.bfloat16"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        planned(**changes)
