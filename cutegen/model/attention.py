"""A config's attention layers and their projections, as one rank has them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutegen._errors import ArgumentError
from cutegen.emitters.attention.problem import Features, check_heads
from cutegen.model import latent, layer_types
from cutegen.model.config import Section
from cutegen.model.keys import Matrix, in_family, optional, overridden, share

_HEAD_DIMS = ("head_dim", "attention_head_dim", "kv_channels")
_WINDOWS = ("sliding_window", "sliding_window_size", "attention_window_size")
_FUSED_GATES = ("attn_output_gate", "attention_output_gate")
_HEAD_GATES = ("gating", "use_head_wise_attn_gate")
# Keys that hold for the local layers only, or for the full ones, and the keys that they replace.
_OF_LOCAL = {
    "swa_num_attention_heads": "num_attention_heads",
    "num_sliding_attention_heads": "num_attention_heads",
    "swa_num_key_value_heads": "num_key_value_heads",
    "swa_head_dim": "head_dim",
    "swa_v_head_dim": "v_head_dim",
}
_OF_FULL = {"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"}
KEYS = frozenset({
    *_HEAD_DIMS, *_WINDOWS, *_FUSED_GATES, *_HEAD_GATES, *_OF_LOCAL, *_OF_FULL, *_OF_LOCAL.values(),
    "num_attention_heads_per_layer", "use_sliding_window", "attention_chunk_size", "alibi",
    "attn_logit_softcapping", "position_embedding_type", "attention_k_eq_v", "kv_lora_rank",
    "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim",
})  # fmt: skip


class Heads(NamedTuple):
    """One rank's heads. Several ranks may have the same KV head."""

    heads: int
    kv_heads: int
    dim: int
    dim_v: int

    @property
    def have_kernels(self) -> bool:
        try:
            check_heads(*self)
        except ArgumentError:
            return False
        return True


class Variant(NamedTuple):
    """The attention layers that share their sizes and their mask."""

    text: Section  # with these layers' own sizes under the usual keys
    local: bool

    def heads(self, tp: int) -> Heads:
        text = self.text
        every, count = text.count("num_attention_heads"), share(text, tp, "num_attention_heads")
        if text.has("kv_lora_rank"):
            dim = text.count("qk_nope_head_dim") + text.count("qk_rope_head_dim", least=0)
            return Heads(count, count, dim, text.count("v_head_dim"))
        kv_heads = text.count("num_key_value_heads", default=every)
        if every % kv_heads or (kv_heads % tp and tp % kv_heads):
            text.refuse("num_key_value_heads", f"it does not go with {every} heads on {tp} ranks")
        if not (dim := text.count(*_HEAD_DIMS, default=text.count("hidden_size") // every)):
            text.refuse("hidden_size", f"it must be at least num_attention_heads = {every}")
        return Heads(count, max(kv_heads // tp, 1), dim, text.count("v_head_dim", default=dim))

    def features(self) -> list[Features]:
        """A local layer also takes the plain kernels, while all its keys fit in the window."""
        text = self.text
        softcap = text.number("attn_logit_softcapping", default=0) > 0
        alibi = text.flag("alibi") or text.values.get("position_embedding_type") == "alibi"
        plain = Features(softcap=softcap, alibi=alibi)
        return [plain, plain._replace(local=True)] if self.local else [plain]

    def matrices(self, tp: int) -> Iterator[Matrix]:
        """Yield each projection by itself, and fused as serving engines have them."""
        text = self.text
        hidden, (heads, kv_heads, dim, dim_v) = text.count("hidden_size"), self.heads(tp)
        yield Matrix(hidden, heads * dim_v, "columns")
        if text.has("kv_lora_rank"):
            q_rank, kv_rank = optional(text, "q_lora_rank"), text.count("kv_lora_rank")
            key = kv_rank + optional(text, "qk_rope_head_dim")
            yield from (Matrix(n, hidden) for n in (q_rank, key, q_rank + key) if n)
            yield Matrix(heads * dim, q_rank or hidden, "rows")
            yield Matrix(heads * (text.count("qk_nope_head_dim") + dim_v), kv_rank, "rows")
            return
        # q_proj also computes the output gate in these models.
        gated = text.flag(*_FUSED_GATES, default=in_family(text, "qwen3_next", "qwen3_5", "qwen4"))
        widths = heads * dim * (2 if gated else 1), kv_heads * dim, kv_heads * dim_v
        yield from (Matrix(n, hidden, "rows") for n in widths)
        yield Matrix(sum(widths), hidden)
        if any(text.values.get(key) in (True, "per-head") for key in _HEAD_GATES):
            yield Matrix(heads, hidden, "rows")


def variants(text: Section) -> list[Variant]:
    """Return the config's kinds of attention layer that have separate keys and values."""
    text.count("num_attention_heads")  # every variant starts from it
    if latent.has_shared_kv(text):
        return []
    kinds = layer_types.mixers(text)
    window = text.count(*_WINDOWS, default=0, least=-1) > 0
    local = window and text.flag("use_sliding_window", default=True)
    local = local or bool(text.has("attention_chunk_size")) or layer_types.LOCAL in kinds
    found = []
    # A list with no known attention layer may still mean one by an entry that is not known.
    if layer_types.FULL in kinds or layer_types.LOCAL not in kinds:
        found.append(Variant(overridden(text, _full_changes(text)), local=False))
    if local:
        found.append(Variant(overridden(text, _local_changes(text)), local=True))
    counts = text.items("num_attention_heads_per_layer")
    return [
        variant._replace(text=overridden(variant.text, {"num_attention_heads": count}))
        for variant in found
        for count in _distinct(counts) or [variant.text.values["num_attention_heads"]]
    ]


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def _renamed(text: Section, names: dict[str, str]) -> dict[str, Any]:
    return {usual: text.count(own) for own, usual in names.items() if text.has(own)}


def _full_changes(text: Section) -> dict[str, Any]:
    changes = _renamed(text, _OF_FULL)
    if not text.flag("attention_k_eq_v", default=True):
        changes.pop("num_key_value_heads", None)
    if in_family(text, "gemma4") and "per_layer_config" not in text.values:
        changes.setdefault("head_dim", 512)
    return changes


def _local_changes(text: Section) -> dict[str, Any]:
    changes = _renamed(text, _OF_LOCAL)
    if in_family(text, "mimo_v2_flash") and text.has("num_key_value_heads"):
        changes.setdefault("num_key_value_heads", 2 * text.count("num_key_value_heads"))
    return changes
