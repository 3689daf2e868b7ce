"""The registry's record of the indexer's kernels."""

import itertools

from cutegen.archs import Arch
from cutegen.core.dtypes import FLOATS, DataType
from cutegen.core.registry import Family
from cutegen.core.spec import Spec
from cutegen.emitters.indexer.append import AppendKeysSpec
from cutegen.emitters.indexer.logits import HEAD_CLASSES, logits_spec
from cutegen.emitters.indexer.topk import TopKSpec

_FLAGS = (False, True)


def _with_helpers(arch: Arch, logits: list[Spec], dtypes: list[DataType]) -> list[Spec]:
    appends = [AppendKeysSpec(arch=arch.name, dtype=dtype) for dtype in dtypes]
    return [*dict.fromkeys(logits), TopKSpec(arch=arch.name), *appends]


def _variants(arch: Arch, pattern: str = "*") -> list[Spec]:
    options = itertools.product(HEAD_CLASSES, _FLAGS, _FLAGS)
    return _with_helpers(arch, [logits_spec(arch, *x) for x in options], [*FLOATS.values()])


def _catalog(arch: Arch) -> list[Spec]:
    options = [*((heads, False) for heads in HEAD_CLASSES), (64, True)]
    return _with_helpers(arch, [logits_spec(arch, *x) for x in options], [*FLOATS.values()])


def _samples(arch: Arch) -> list[Spec]:
    return _with_helpers(arch, [logits_spec(arch, 64, False)], [DataType.bf16])


INDEXER = Family(name="indexer", catalog=_catalog, samples=_samples, variants=_variants)
