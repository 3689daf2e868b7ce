"""The registry's record of the indexer's kernels."""

import itertools
from typing import TYPE_CHECKING

from cutegen._errors import ArgumentError
from cutegen.archs import Arch
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import FLOATS, DataType
from cutegen.core.registry import ExplainOptions, Explanation, Family
from cutegen.core.spec import Spec
from cutegen.emitters.indexer import blocks, queries
from cutegen.emitters.indexer.append import AppendKeysSpec
from cutegen.emitters.indexer.logits import DIMS, HEAD_CLASSES, logits_spec
from cutegen.emitters.indexer.topk import TopKSpec

if TYPE_CHECKING:
    from cutegen.model.layers import BlockIndexer, Indexer

_FLAGS = (False, True)


def _with_helpers(arch: Arch, logits: list[Spec], dtypes: list[DataType]) -> list[Spec]:
    appends = [AppendKeysSpec(arch=arch.name, dtype=dtype) for dtype in dtypes]
    ropes = [spec for x in dtypes if x != DataType.f32 for spec in queries.specs(arch.name, x)]
    return [*dict.fromkeys(logits), TopKSpec(arch=arch.name), *appends, *ropes]


def _variants(arch: Arch, pattern: str = "*") -> list[Spec]:
    options = itertools.product(HEAD_CLASSES, _FLAGS, _FLAGS)
    logits = [logits_spec(arch, *x) for x in options]
    scores = itertools.product(blocks.DTYPES, blocks.HEAD_CLASSES, _FLAGS)
    return [
        *_with_helpers(arch, [*logits], [*FLOATS.values()]),
        *(blocks.scores_spec(arch, *x) for x in scores),
    ]


def _catalog(arch: Arch) -> list[Spec]:
    options = [*((heads, False) for heads in HEAD_CLASSES), (64, True)]
    return [
        *_with_helpers(arch, [logits_spec(arch, *x) for x in options], [*FLOATS.values()]),
        blocks.scores_spec(arch, DataType.bf16, 4, decodes=False),
        blocks.scores_spec(arch, DataType.f16, 1, decodes=True),
    ]


def _samples(arch: Arch) -> list[Spec]:
    lightning = _with_helpers(arch, [logits_spec(arch, 64, False)], [DataType.bf16])[:-1]
    return [*lightning, blocks.scores_spec(arch, DataType.bf16, 4, decodes=False)]


def _explain(options: ExplainOptions, machine: Machine) -> Explanation:
    """Explain the logits of m paged requests of `q_len` tokens. A score counts the padded heads."""
    heads, dim = options.heads, options.head_dim
    if options.m < 1 or heads > max(HEAD_CLASSES) or dim not in DIMS:
        raise ArgumentError(
            f"indexer takes --m of at least 1, --heads of at most {max(HEAD_CLASSES)}, and a "
            f"--head-dim among {DIMS}"
        )
    spec = logits_spec(machine.arch, heads, options.q_len == 1, machine.debug)
    problem = f"index_logits requests={options.m} tokens={options.q_len} heads={heads} dim={dim}"
    launch = {"ctas": machine.sm_count, "cluster_ctas": 1}
    return Explanation(problem, [Choice(spec, launch, spec.heads / heads)])


def _layer_kernels(layer: "Indexer", machine: Machine) -> list[Spec]:
    logits: list[Spec] = [logits_spec(machine.arch, layer.heads, x, machine.debug) for x in _FLAGS]
    return _with_helpers(machine.arch, logits, [layer.dtype])


def _block_layer_kernels(layer: "BlockIndexer", machine: Machine) -> list[Spec]:
    scores = [blocks.scores_spec(machine.arch, layer.dtype, layer.heads, x) for x in _FLAGS]
    return [*scores, TopKSpec(arch=machine.arch.name)]


INDEXER = Family(
    name="indexer",
    catalog=_catalog,
    samples=_samples,
    variants=_variants,
    explain={"indexer": _explain},
    layer_kernels={"indexer": _layer_kernels, "block_indexer": _block_layer_kernels},
)
