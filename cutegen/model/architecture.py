"""From a decoder's config to its layers. Models differ in the keys that they have, so this goes by
keys, and by a model's type only for what no key says."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.emitters.attention.choose import check_heads, check_page_size
from cutegen.emitters.attention.variants import Features
from cutegen.emitters.elements import DataType
from cutegen.emitters.marlin.helpers import MAX_EXPERTS
from cutegen.model import schemes
from cutegen.model.config import Config, Section
from cutegen.model.layers import Attention, Experts, Layer, Linear, Weight
from cutegen.model.schemes import Scheme

_DTYPES = {"bfloat16": DataType.bf16, "float16": DataType.f16, "float32": DataType.bf16}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu2": "relu2"}
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_BIASES = "attention_bias", "qkv_bias", "mlp_bias", "use_bias", "add_qkv_bias"


@dataclass(frozen=True)
class Deployment:
    """What a config does not say. None leaves a choice to the config."""

    tp: int = 1
    expert_parallel: bool = False  # ranks have whole experts, not a part of each
    dtype: DataType | None = None
    cache: DataType | None = None
    page_size: int = 16
    scheme: Scheme | None = None  # for the layers that are stored in floats


class _Matrix(NamedTuple):
    """A linear layer. Ranks divide its rows or its columns; n and k are one rank's."""

    n: int
    k: int
    split: str = ""


def layers(config: Config, deployment: Deployment) -> list[Layer]:
    """Each different one that any rank has."""
    check_page_size(deployment.page_size)
    text, tp = config.text, deployment.tp
    dtype = deployment.dtype or dtype_of(config)
    found: list[Layer] = [*_attentions(text, deployment, dtype)]
    matrices = [*_attention_matrices(text, tp), *_mlp_matrices(text, tp)]
    for scheme in filter(None, [*schemes.read(config), deployment.scheme]):
        for matrix, rank, bias in itertools.product(matrices, range(tp), _biases(text, scheme)):
            if scheme.storage != "gpt-oss":  # which quantises only its experts
                found.append(Linear(_shard(scheme, matrix, rank, tp), dtype, bias))
        found += _experts(text, deployment, scheme, dtype)
    return list(dict.fromkeys(found))


def dtype_of(config: Config) -> DataType:
    """The activations'. A model in fp32 runs in bf16."""
    keys = "dtype", "torch_dtype"
    return _DTYPES[config.holder(*keys).word(*keys, among=_DTYPES, default="bfloat16")]


def activation_of(text: Section) -> str:
    """The experts'."""
    if _family(text, "gpt_oss"):
        if text.number("swiglu_limit", default=7) != 7:
            text.refuse("swiglu_limit", "it must be 7")
        return "swigluoai"
    keys = "hidden_act", "hidden_activation"
    return _ACTIVATIONS[text.word(*keys, among=_ACTIVATIONS, default="silu")]


def _family(text: Section, *starts: str) -> bool:
    return text.word("model_type", default="").startswith(starts)


def _biases(text: Section, scheme: Scheme) -> tuple[bool, ...]:
    """Some models have biases that no key tells of, so only a key can rule them out. Even then,
    GPTQ's tools have written biases of zero."""
    denied = text.has(*_BIASES) and not any(text.flag(key) for key in _BIASES)
    others = any(value is True for key, value in text.values.items() if "bias" in key)
    implied = _family(text, "qwen2", "gpt_oss") or scheme.storage.startswith("gptq")
    return (False,) if denied and not (others or implied) else (False, True)


def _shard(scheme: Scheme, matrix: _Matrix, rank: int, tp: int) -> Weight:
    def span(size: int, split: str) -> range:
        start = rank * size * (matrix.split == split)
        return range(start, start + size)

    columns = matrix.k * (tp if matrix.split == "columns" else 1)
    return Weight.of(scheme, span(matrix.n, "rows"), span(matrix.k, "columns"), columns)


def _share(text: Section, tp: int, *keys: str) -> int:
    if (size := text.count(*keys)) % tp:
        text.refuse(text.has(*keys) or keys[0], f"{tp} ranks cannot share it evenly")
    return size // tp


def _heads(text: Section, tp: int) -> tuple[int, int, int, int]:
    """One rank's query heads and KV heads, and their dims. Ranks may have the same KV head."""
    every, heads = text.count("num_attention_heads"), _share(text, tp, "num_attention_heads")
    if text.has("kv_lora_rank"):
        key = "qk_nope_head_dim"
        dim = text.count(key) + text.count("qk_rope_head_dim")
        sizes = heads, heads, dim, text.count("v_head_dim")
    else:
        kv_heads = text.count("num_key_value_heads", default=every)
        if every % kv_heads or (kv_heads % tp and tp % kv_heads):
            text.refuse("num_key_value_heads", f"it does not go with {every} heads on {tp} ranks")
        key = "head_dim" if text.has("head_dim") else "hidden_size"
        dim = text.count("head_dim", default=text.count("hidden_size") // every)
        sizes = heads, max(kv_heads // tp, 1), dim, text.count("v_head_dim", default=dim)
    try:
        check_heads(*sizes)
    except ArgumentError as error:
        text.refuse(key, f"so {error}")
    return sizes


def _attentions(text: Section, deployment: Deployment, dtype: DataType) -> Iterator[Attention]:
    window = text.count("sliding_window", default=0, least=-1) > 0
    local = window and text.flag("use_sliding_window", default=True)
    local |= bool(text.has("attention_chunk_size"))
    softcap = text.number("attn_logit_softcapping", default=0) > 0
    storage = dtype, deployment.cache or dtype, deployment.page_size
    for each in sorted({False, local}):
        features = Features(local=each, softcap=softcap, alibi=text.flag("alibi"))
        yield Attention(*_heads(text, deployment.tp), *storage, features)


def _attention_matrices(text: Section, tp: int) -> Iterator[_Matrix]:
    """Each by itself, and fused as servers have them."""
    hidden, (heads, kv_heads, dim, dim_v) = text.count("hidden_size"), _heads(text, tp)
    yield _Matrix(hidden, heads * dim_v, "columns")
    if not text.has("kv_lora_rank"):
        widths = heads * dim, kv_heads * dim, kv_heads * dim_v
        yield from (_Matrix(n, hidden, "rows") for n in widths)
        yield _Matrix(sum(widths), hidden)
        return
    q_rank, kv_rank = text.count("q_lora_rank", default=0, least=0), text.count("kv_lora_rank")
    latent = kv_rank + text.count("qk_rope_head_dim")
    yield from (_Matrix(n, hidden) for n in (q_rank, latent, q_rank + latent) if n)
    yield _Matrix(heads * dim, q_rank or hidden, "rows")
    yield _Matrix(heads * (text.count("qk_nope_head_dim") + dim_v), kv_rank, "rows")


def _inner_key(text: Section) -> str:
    return text.has("moe_intermediate_size") or "intermediate_size"


def _mlp_matrices(text: Section, tp: int) -> Iterator[_Matrix]:
    """Those of dense layers and of shared experts."""
    hidden, sparse = text.count("hidden_size"), text.count(*_EXPERTS, default=0, least=0) > 0
    dense = (
        not sparse
        or _family(text, "llama4")
        or text.items("mlp_only_layers")
        or text.count("decoder_sparse_step", default=1) > 1
        or text.count("first_k_dense_replace", default=0, least=0)
    )
    widths = [_share(text, tp, "intermediate_size")] if dense else []
    for key in ("intermediate_size_mlp", "shared_expert_intermediate_size"):
        widths += [_share(text, tp, key)] if text.count(key, default=0, least=0) else []
    if shared := text.count("n_shared_experts", "num_shared_experts", default=0, least=0):
        widths.append(ceil_div(shared * text.count(_inner_key(text)), tp))
    for inner in widths:
        yield from (_Matrix(inner, hidden, "rows"), _Matrix(2 * inner, hidden))
        yield _Matrix(hidden, inner, "columns")


def _experts(
    text: Section, deployment: Deployment, scheme: Scheme, dtype: DataType
) -> Iterator[Experts]:
    if not (spread := text.count(*_EXPERTS, default=0, least=0)):
        return
    tp, ep = (1, deployment.tp) if deployment.expert_parallel else (deployment.tp, 1)
    hidden, count = text.count("hidden_size"), _share(text, ep, *_EXPERTS)
    if count > MAX_EXPERTS:
        text.refuse(text.has(*_EXPERTS) or "", f"a rank may have at most {MAX_EXPERTS}")
    inner = _share(text, tp, _inner_key(text))
    top_k = text.count("num_experts_per_tok", "experts_per_token", "moe_k", default=min(2, spread))
    use = activation_of(text), _family(text, "gpt_oss"), _family(text, "llama4")
    for rank in range(tp):
        up = _shard(scheme, _Matrix(inner, hidden, "rows"), rank, tp)
        down = _shard(scheme, _Matrix(hidden, inner, "columns"), rank, tp)
        yield Experts(up, down, dtype, count, spread, min(top_k, spread), *use)
