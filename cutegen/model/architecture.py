"""From a decoder's config to the layers that have kernels, and to the names of those that do not.

Models differ in the keys that they have, so this goes by keys, and by a model's type only for what
no key says.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutegen.core.dtypes import DataType
from cutegen.emitters import activations
from cutegen.emitters.attention.problem import check_page_size
from cutegen.model import (
    attention,
    block_indexer,
    blocks,
    coverage,
    expert_math,
    feed_forward,
    fusions,
    latent,
    schemes,
)
from cutegen.model.config import Config, Section
from cutegen.model.expert_math import Obstacle, activation_of, router_weight_on_input
from cutegen.model.keys import Matrix, in_family, layer_overrides, overridden
from cutegen.model.layers import Attention, Experts, Layer, Linear, Weight
from cutegen.model.schemes import Scheme

__all__ = ["Deployment", "Survey", "activation_of", "dtype_of", "router_weight_on_input", "survey"]

_DTYPES = {"bfloat16": DataType.bf16, "float16": DataType.f16, "float32": DataType.bf16}
_BIASES = "attention_bias", "qkv_bias", "mlp_bias", "use_bias", "add_qkv_bias"
_ONLY_EXPERTS = "gpt-oss", "fp4-experts"  # the storages that no linear layer has


@dataclass(frozen=True)
class Deployment:
    """How a model is served. A field that is None leaves the choice to the config."""

    tp: int = 1
    expert_parallel: bool = False  # ranks have whole experts, not a part of each
    dtype: DataType | None = None
    cache: DataType | None = None
    page_size: int = 16
    scheme: Scheme | None = None  # for the layers that are stored in floats
    cache_format: str | None = None  # of a packed latent cache


class Survey(NamedTuple):
    """A language model's layers, divided by whether cutegen has kernels for them."""

    layers: list[Layer]  # each distinct layer that any rank has
    uncovered: list[str]  # the name of each kind of layer that has no kernels


def survey(config: Config, deployment: Deployment) -> Survey:
    check_page_size(deployment.page_size)
    dtype = deployment.dtype or dtype_of(config)
    formats = [x for x in (*schemes.read(config), deployment.scheme) if x]
    floats = not deployment.scheme and schemes.may_keep_experts_in_floats(config)
    expert_formats = [*formats, schemes.PLAIN] if floats else formats
    usual = blocks.overrides(config.text) or [{}]
    overrides = {repr(x): x for x in (*usual, *layer_overrides(config.text).values())}
    found: list[Layer | str] = []
    for text in (overridden(config.text, changes) for changes in overrides.values()):
        found += coverage.uncovered(text)
        found += _attentions(text, deployment, dtype)
        cache = deployment.cache or dtype, deployment.cache_format
        found += latent.layers(text, deployment.tp, dtype, *cache)
        found += block_indexer.layers(text, deployment.tp, dtype)
        found += _linears(text, deployment.tp, formats, dtype)
        if feed_forward.has_experts(text):
            found += _experts(text, deployment, expert_formats, dtype)
        found += list(fusions.layers(text, deployment.tp, dtype, found))
    distinct = list(dict.fromkeys(found))
    return Survey(
        layers=[x for x in distinct if not isinstance(x, str)],
        uncovered=[x for x in distinct if isinstance(x, str)],
    )


def dtype_of(config: Config) -> DataType:
    """Return the activation dtype. A model in fp32 runs in bf16."""
    keys = "dtype", "torch_dtype"
    return _DTYPES[config.holder(*keys).word(*keys, among=_DTYPES, default="bfloat16")]


def _attentions(text: Section, deployment: Deployment, dtype: DataType) -> Iterator[Layer | str]:
    storage = dtype, deployment.cache or dtype, deployment.page_size
    lists = block_indexer.is_present(text)
    for variant in attention.variants(text):
        heads = variant.heads(deployment.tp)
        if heads.have_kernels:
            yield from (Attention(*heads, *storage, x, lists) for x in variant.features())
        elif heads.dim == heads.dim_v:
            yield f"attention with head dim {heads.dim}"
        else:
            yield f"attention with head dim {heads.dim} for K and {heads.dim_v} for V"


def _linears(text: Section, tp: int, formats: list[Scheme], dtype: DataType) -> Iterator[Linear]:
    matrices = [matrix for variant in attention.variants(text) for matrix in variant.matrices(tp)]
    matrices += latent.matrices(text, tp)
    matrices += block_indexer.matrices(text, tp)
    matrices += feed_forward.matrices(text, tp)
    matrices += blocks.matrices(text)
    for scheme in formats:
        if scheme.storage not in _ONLY_EXPERTS:
            for matrix, rank, bias in itertools.product(matrices, range(tp), _biases(text, scheme)):
                yield Linear(_shard(scheme, matrix, rank, tp), dtype, bias)


def _experts(
    text: Section, deployment: Deployment, formats: list[Scheme], dtype: DataType
) -> Iterator[Layer | str]:
    tp, ep = (1, deployment.tp) if deployment.expert_parallel else (deployment.tp, 1)
    gated = feed_forward.is_gated(text)
    for activation in expert_math.activations(text):
        if isinstance(activation, Obstacle):
            yield f"experts with {activation.feature}"
            continue
        if not activations.exists(activation, gated):
            yield f"experts with {activation} and no gate"
            continue
        for scheme, rank in itertools.product(formats, range(deployment.tp)):
            sizes, rank = feed_forward.expert_sizes(text, tp, ep, rank), rank % tp
            yield Experts(
                up=_shard(scheme, Matrix(sizes.intermediate, sizes.hidden, "rows"), rank, tp),
                down=_shard(scheme, Matrix(sizes.hidden, sizes.intermediate, "columns"), rank, tp),
                dtype=dtype,
                count=sizes.local_count,
                global_count=sizes.global_count,
                top_k=sizes.top_k,
                activation=activation,
                bias=in_family(text, "gpt_oss", "openai_privacy_filter"),
                on_input=router_weight_on_input(text),
                gated=gated,
            )


def _biases(text: Section, scheme: Scheme) -> tuple[bool, ...]:
    """Some models have biases that no key tells of, so only a key can rule them out. Even then,
    GPTQ's tools have written biases of zero."""
    denied = text.has(*_BIASES) and not any(text.flag(key) for key in _BIASES)
    others = any(value is True for key, value in text.values.items() if "bias" in key)
    implied = in_family(text, "qwen2", "gpt_oss") or scheme.storage.startswith("gptq")
    return (False,) if denied and not (others or implied) else (False, True)


def _shard(scheme: Scheme, matrix: Matrix, rank: int, tp: int) -> Weight:
    def span(size: int, split: str) -> range:
        start = rank * size if matrix.split == split else 0
        return range(start, start + size)

    columns = matrix.k * (tp if matrix.split == "columns" else 1)
    return Weight.of(scheme, span(matrix.n, "rows"), span(matrix.k, "columns"), columns)
