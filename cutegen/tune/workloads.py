"""Layers with random weights for the tuner to time, and their reference results."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm.problem import Epilogue
from cutegen.model import layers
from cutegen.model.layers import Weight
from cutegen.model.schemes import BLOCKWISE, Scheme
from cutegen.nn import BlockwiseLinear, Experts
from cutegen.nn import _assembly as assembly
from cutegen.nn._assembly import AnyMatrix, FloatMatrix, Matrix
from cutegen.ops import blockwise_gemm, quantize_fp8
from cutegen.ops._activations import activate
from cutegen.ops._checks import E4M3
from cutegen.ops._signature import TORCH_DTYPES
from cutegen.tune import timing

_DIFFERENT_EXPERTS = 5  # further experts are copies of these
# Bounds on a row's relative error: several times that of rounding, far below a wrong tile's.
_ROUNDING, _8_BIT_ROUNDING = 0.02, 0.12
_STATIC_SCALES = 32 / 448, 32 / 448  # for FP8; no one scale would keep int8 within the bound


class Trial(NamedTuple):
    calls: list[Callable[[], Tensor]]  # the same work, on enough memory to find L2 cold
    expected: Tensor  # the first call's reference result
    tolerance: float


Workload = Callable[[int], Trial]  # by the number of tokens


def _normal(*shape: int, dtype: DataType = DataType.bf16) -> Tensor:
    return torch.randn(shape, dtype=TORCH_DTYPES[dtype], device="cuda")


def _matrix(scheme: Scheme, n: int, k: int, bias: bool = False) -> Matrix:
    return assembly.quantized(_normal(n, k) / k**0.5, _normal(n) if bias else None, scheme)


def _reference_linear(x: Tensor, matrix: AnyMatrix) -> Tensor:
    weight = matrix.weight.dequantize() if isinstance(matrix, Matrix) else matrix.weight.float()
    y = x.float() @ weight.T
    return y if matrix.bias is None else y + matrix.bias


def _copies(layer: torch.nn.Module) -> list[torch.nn.Module]:
    nbytes = sum(buffer.nbytes for buffer in layer.buffers())
    return timing.rotation(layer, partial(copy.deepcopy, layer), nbytes)


def gemm(n: int, k: int, epilogue: Epilogue) -> Workload:
    matrix = _matrix(Scheme.named(BLOCKWISE), n, k)
    bias = epilogue.bias and _normal(n, dtype=epilogue.bias)
    weights = [
        (x.get_buffer("codes")[0].view(E4M3), x.get_buffer("scales")[0])
        for x in _copies(BlockwiseLinear(matrix.weight))
    ]

    def trial(tokens: int) -> Trial:
        a, scale = quantize_fp8(_normal(tokens, k))
        out = torch.zeros(tokens, n, dtype=TORCH_DTYPES[epilogue.out], device=a.device)

        def call(weight: tuple[Tensor, Tensor]) -> Tensor:
            target = out.zero_() if epilogue.accumulate else out
            return blockwise_gemm(
                a, scale, *weight, bias=bias, accumulate=epilogue.accumulate, out=target
            )

        x = a.float() * scale.repeat_interleave(128, 1)[:, :k]
        expected = _reference_linear(x, matrix._replace(bias=bias))
        return Trial([partial(call, weight) for weight in weights], expected, _ROUNDING)

    return trial


def _columns(weight: Weight) -> range:
    return range(weight.column_offset, weight.column_offset + weight.k)


def linear(layer: layers.Linear) -> Workload:
    weight, columns = layer.weight, _columns(layer.weight)
    if weight.blockwise:
        return gemm(weight.n, weight.k, Epilogue(layer.dtype, DataType.f32 if layer.bias else None))
    matrix = _matrix(weight.scheme, weight.n, columns.stop, layer.bias).shard(-1, columns)
    whole = range(weight.n), range(weight.k)
    if weight.scheme.blocks:  # The shard cuts its blocks, so it runs on Marlin.
        matrix = matrix.weight_only()
    modules = _copies(assembly.linear(matrix, *whole))
    tolerance = _8_BIT_ROUNDING if weight.w8a8_dtype or weight.activation_dtype else _ROUNDING

    def trial(tokens: int) -> Trial:
        x = _normal(tokens, weight.k, dtype=layer.dtype)
        return Trial(
            [partial(module, x) for module in modules], _reference_linear(x, matrix), tolerance
        )

    return trial


def _expert(layer: layers.Experts) -> list[AnyMatrix]:
    """Return this rank's shard of one expert's gate, up and down weights."""
    hidden, intermediate = layer.up.k, _columns(layer.down)
    shapes = (intermediate.stop, hidden), (intermediate.stop, hidden), (hidden, intermediate.stop)
    if layer.plain:
        return [
            FloatMatrix(
                _normal(n, k, dtype=layer.dtype) / k**0.5, _normal(n) if layer.bias else None
            )
            for n, k in shapes
        ]
    whole = [_matrix(layer.up.scheme, *shape, layer.bias) for shape in shapes]
    return [x.shard(dim, intermediate) for x, dim in zip(whole, (-2, -2, -1), strict=True)]


def experts(layer: layers.Experts) -> Workload:
    kinds = [_expert(layer) for _ in range(_DIFFERENT_EXPERTS)]
    every = list(itertools.islice(itertools.cycle(kinds), layer.count))
    gate, up, down = (assembly.stacked(each) for each in zip(*every, strict=True))
    static = _STATIC_SCALES if layer.static and layer.w8a8_dtype == DataType.e4m3 else None
    numbers = torch.arange(layer.global_count)
    module = Experts(
        assembly.experts(gate if layer.gated else None, up, down, static),
        activation=layer.activation,
        expert_map=numbers.where(numbers < layer.count, -1) if layer.mapped else None,
        router_weight_on_input=layer.on_input,
        activation_dtype=assembly.activation_dtype(layer.up.scheme, layer.down.scheme),
        power_of_two=layer.blockwise and layer.up.scheme.power_of_two,
    )  # fmt: skip
    modules = _copies(module)

    def trial(tokens: int) -> Trial:
        x = _normal(tokens, layer.up.k, dtype=layer.dtype)
        routes = [
            _normal(tokens, layer.global_count, dtype=DataType.f32).softmax(-1).topk(layer.top_k)
            for _ in range(max(len(modules), min(layer.count // tokens, 32)))
        ]
        calls = [partial(m, x, *r) for m, r in zip(itertools.cycle(modules), routes)]
        is_rounded = layer.blockwise or layer.w8a8_dtype or layer.activation_dtype
        tolerance = _8_BIT_ROUNDING if is_rounded else _ROUNDING
        return Trial([*calls], _reference_moe(layer, kinds, x, *routes[0]), tolerance)

    return trial


def _reference_moe(
    layer: layers.Experts, kinds: list[list[AnyMatrix]], x: Tensor, gates: Tensor, ids: Tensor
) -> Tensor:
    total = torch.zeros(x.shape, device=x.device)
    for kind, (gate, up, down) in enumerate(kinds):
        tokens, slots = ((ids < layer.count) & (ids % len(kinds) == kind)).nonzero(as_tuple=True)
        weights = gates[tokens, slots, None]
        rows = x[tokens] * (weights if layer.on_input else 1)
        gated = _reference_linear(rows, gate) if layer.gated else None
        hidden = activate(layer.activation, gated, _reference_linear(rows, up))
        y = _reference_linear(hidden, down)
        total.index_add_(0, tokens, y * (1 if layer.on_input else weights))
    return total


# The search finds a workload's problems by running it, so it needs no knowledge of families.
BY_LAYER_KIND: dict[str, Callable[[Any], Workload]] = {"linear": linear, "experts": experts}
