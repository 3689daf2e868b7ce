"""Finding what the part `fusion` can take in a model.

A fusion replaces a module's `forward`, so it takes only the classes whose code it has been compared
with. Each fused module still accepts what vLLM's own modules around it would give it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch.nn import Module
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from cutegen.vllm import (
    _fused_attention,
    _fused_latent,
    _fused_layer,
    _fused_mlp,
    _fused_moe,
    _fused_sparse,
    _fused_transformers,
    _private,
    _selection,
    _served,
    _sparse,
)
from cutegen.vllm._report import Declined


class Candidate(NamedTuple):
    module: Any
    take: Callable[[], _served.Served]
    weights: tuple[Module, ...] = ()  # the linear layers and experts that it takes with it


def of_weights(model: Any, config: Any) -> Iterator[Candidate]:
    """Yield the fusions that pack several layers' weights, before those layers are converted."""
    runners = [x for x in model.modules() if type(x) is MoERunner]
    shared = [_private.shared_expert(x) for x in runners]
    for runner, mlp in zip(runners, shared, strict=True):
        linears = tuple(x for x in mlp.children() if hasattr(x, "quant_method")) if mlp else ()
        take = partial(_take_moe, runner, config, bool(linears))
        yield Candidate(runner, take, (runner.routed_experts, *linears))
    for x in model.modules():
        is_known = _served.class_of(x) in _fused_mlp.CLASSES and hasattr(x, "gate_up_proj")
        if is_known and x not in shared:
            yield Candidate(x, partial(_take_mlp, x, config), (x.gate_up_proj, x.down_proj))


def _take_moe(runner: Any, config: Any, has_linears: bool) -> _served.Served:
    for part in ("moe", "linear") if has_linears else ("moe",):
        _selection.check_engine(part, config)
    if config.aux_output_config.enable_return_routed_experts:
        raise Declined("the engine records the router's choices")
    return _fused_moe.convert(runner)


def _take_mlp(mlp: Any, config: Any) -> _served.Served:
    _selection.check_engine("linear", config)
    return _fused_mlp.convert(mlp)


def of_layers(model: Module, config: Any) -> Iterator[Candidate]:
    """Yield the fusions that build on finished layers. A decoder layer follows its attention."""
    dtype = config.model_config.dtype
    for x in model.modules():
        if _served.class_of(x) in _fused_attention.CLASSES:
            yield Candidate(x, partial(_fused_attention.convert, x, dtype))
        elif type(x) is MultiHeadLatentAttentionWrapper:
            yield Candidate(x, partial(_fused_latent.convert, x, dtype))
        elif _served.class_of(x) == _sparse.LAYER:
            yield Candidate(x, partial(_fused_sparse.convert, x, dtype))
    for x in model.modules():
        if _served.class_of(x) in _fused_layer.CLASSES:
            yield Candidate(x, partial(_fused_layer.convert, x, config, _fused_layer.FusedLayer))
        elif _served.class_of(x) in _fused_transformers.MODELS:
            yield from _of_transformers(x, config)


def _of_transformers(model: Any, config: Any) -> Iterator[Candidate]:
    layers: list[Any] = [*model.layers, None]
    for layer, following in pairwise(layers):
        if _served.class_of(layer) in _fused_transformers.LAYERS:  # not another pipeline stage's
            arguments = layer.self_attn, model.rotary_emb, config
            yield Candidate(
                layer.self_attn, partial(_fused_transformers.convert_attention, *arguments)
            )
            fuse = partial(_fused_transformers.TransformersLayer, following=following)
            yield Candidate(layer, partial(_fused_layer.convert, layer, config, fuse))


def split_graphs_at_attention(config: Any) -> None:
    """Make vLLM's piecewise graphs leave out the fused attention op, if they leave out its own."""
    ops = config.compilation_config.splitting_ops or []
    if "vllm::unified_attention_with_output" in ops and _fused_attention.OP not in ops:
        ops.append(_fused_attention.OP)
