"""A config's attention on a latent cache, and the indexer that chooses its keys."""

from collections.abc import Iterator

from cutegen._errors import ArgumentError
from cutegen.core.dtypes import DataType, short_name
from cutegen.emitters.indexer.logits import DIMS, HEAD_CLASSES
from cutegen.emitters.latent.records import PACKED, VALUE_DIMS, Record, plain
from cutegen.model.config import Section
from cutegen.model.keys import Matrix, optional, share
from cutegen.model.layers import Indexer, Latent, Layer

KEYS = r"o_groups|o_lora_rank|mla_.*"
_INDEXER_SIZES = ("index_n_heads", "index_head_dim", "index_topk")
# The indexer's other keys say which layers share a selection, and how the model applies RoPE.
INDEXER_KEYS = "|".join([*_INDEXER_SIZES, r"indexer_types|index_topk_(freq|pattern)|index_skip_.*"])


def has_shared_kv(text: Section) -> bool:
    """Whether the model is like DeepSeek-V4, whose single KV head is both the key and the value."""
    return bool(text.has("o_lora_rank"))


def has_cache(text: Section) -> bool:
    """Whether the model's attention reads a latent cache."""
    return has_shared_kv(text) or bool(text.has("kv_lora_rank"))


def has_indexer(text: Section) -> bool:
    """Whether a lightning indexer, with all its sizes given, chooses keys of a latent cache."""
    return has_cache(text) and all(map(text.has, _INDEXER_SIZES))


def layers(
    text: Section, tp: int, dtype: DataType, cache: DataType, cache_format: str | None
) -> Iterator[Layer | str]:
    """Yield the latent attention and the indexer, or the name of either if it has no kernels."""
    if not has_cache(text):
        if cache_format:
            raise ArgumentError(f"--cache-format is {cache_format}; the model has no latent cache")
        return
    dim, v_dim = _widths(text)
    record = _packed(cache_format, dim, dtype) if cache_format else None
    if VALUE_DIMS.get(dim) != v_dim:
        yield f"latent attention with keys of {dim} columns and values of {v_dim}"
    elif cache not in (dtype, DataType.e4m3):
        yield f"latent attention on a cache in {short_name(cache)}"
    else:
        yield Latent(share(text, tp, "num_attention_heads"), dtype, record or plain(cache, dim))
    if has_indexer(text):
        # Tensor parallelism does not divide the indexer: every rank scores all its heads.
        heads, dim = text.count("index_n_heads"), text.count("index_head_dim")
        fits = heads <= max(HEAD_CLASSES) and dim in DIMS
        yield Indexer(heads, dtype) if fits else f"an indexer with {heads} heads of dim {dim}"


def _widths(text: Section) -> tuple[int, int]:
    """Return the columns of a cached key, and those of them that are the value."""
    if has_shared_kv(text):
        return text.count("head_dim"), text.count("head_dim")
    rank = text.count("kv_lora_rank")
    return rank + optional(text, "qk_rope_head_dim"), rank


def _packed(cache_format: str, dim: int, dtype: DataType) -> Record:
    record = PACKED[cache_format]
    if record.dim != dim or dtype not in record.query_dtypes:
        raise ArgumentError(
            f"--cache-format is {cache_format}, which takes {short_name(record.wide_dtype)} keys "
            f"of {record.dim} columns; the model has {short_name(dtype)} keys of {dim}"
        )
    return record


def matrices(text: Section, tp: int) -> Iterator[Matrix]:
    """Yield the projections of the indexer, and those of attention with a shared KV head."""
    hidden, q_rank = text.count("hidden_size"), optional(text, "q_lora_rank")
    if has_indexer(text):
        dim = text.count("index_head_dim")
        yield Matrix(text.count("index_n_heads") * dim, q_rank or hidden)
        if not has_shared_kv(text):  # there the indexer's keys come from a compressor
            yield Matrix(dim, hidden)
    if has_shared_kv(text):
        dim, groups = text.count("head_dim"), text.count("o_groups", default=1)
        o_rank, heads = text.count("o_lora_rank"), text.count("num_attention_heads")
        yield from (Matrix(n, hidden) for n in (q_rank, dim, q_rank + dim) if n)
        yield Matrix(share(text, tp, "num_attention_heads") * dim, q_rank or hidden, "rows")
        if heads % groups or groups * o_rank % tp:
            text.refuse("o_groups", f"it does not go with {heads} heads on {tp} ranks")
        yield Matrix(o_rank, heads // groups * dim)  # one group of the output's first projection
        yield Matrix(hidden, groups * o_rank // tp, "columns")
