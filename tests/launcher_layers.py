"""Cases, as in launcher_cases.py, that compose fused_moe from its kernels' C++ launchers."""

from functools import partial

import torch
from launcher_cases import indices, maybe, packed, size
from mock_cuda import At
from planned_calls import BF16, E4M3, F32, blocks, fp8, new

from cutegen.emitters.marlin.problem import sorted_slots
from cutegen.ops import moe


class _Layer:
    """One call's sizes and inputs. Each method gives the fields of the op that it is named for."""

    def __init__(self, random):
        self.tokens, self.top_k, self.experts = (
            size(random, 3000),
            size(random, 8),
            size(random, 64),
        )
        self.hidden, self.inner = size(random, 2048, 128), size(random, 1024, 128)
        self.rows = self.tokens * self.top_k
        self.x, self.out = new(self.tokens, self.hidden), new(self.tokens, self.hidden)
        self.gates = new(self.tokens, self.top_k, dtype=F32)
        self.choices = {"topk_ids": indices(random, self.tokens, self.top_k)}
        self.choices["expert_map"] = maybe(random, indices(random, 2 * self.experts))
        self.sizes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        self.tables, self.weights, self.x_scale = {}, [], None

    def run(self, op, *weights, last=()):
        routing = None, None, self.gates, *self.choices.values(), "silu", False
        _, launches = yield partial(op, self.out, self.x, *weights, *routing, *last)
        return [(spec, getattr(self, spec.op)(spec, values)) for spec, values in launches]

    def moe_align(self, spec, values):
        if spec.places:
            lengths, options = {"places": self.rows, "offsets": self.experts + 1}, {}
        else:
            options = {"block_size": values["block_rows"]}
            slots = sorted_slots(self.rows, self.experts, values["block_rows"])
            lengths = {"sorted_ids": slots, "block_experts": -(-slots // values["block_rows"])}
            lengths["padded_rows"] = 1
        self.tables = {name: At(values[name], (n,), 4) for name, n in lengths.items()} | options
        balanced = None if spec.places else True
        return self.choices | self.tables | {"num_experts": self.experts, "balanced": balanced}

    def _multiplied(self, spec, values, element_bytes=2):
        """Return a GEMM's operands, and make its result the next kernel's input."""
        x, columns = self.x, self.inner if spec.activation else self.hidden
        self.x = At(values["out"], (self.rows, columns), element_bytes)
        pending = values.get("only_x_pending")
        return {"x": x, "out": self.x, "only_x_pending": pending, **self.weights.pop(0)}

    def marlin_gemm(self, spec, values):
        routing = self.choices
        if spec.routing == "sorted":
            mapped = self.choices["expert_map"] is not None
            routing = self.tables | {"top_k": self.top_k}
            routing["global_experts"] = 2 * self.experts if mapped else None
        return self._multiplied(spec, values) | routing | {"x_scale": self.x_scale}

    def quantize_tokens(self, spec, values):
        x, self.x = self.x, At(values["out"], self.x.shape, 1)
        self.x_scale = At(values["scale"], x.shape[:1], 4)
        pending = values.get("only_x_pending")
        return {"x": x, "out": self.x, "scale": self.x_scale, "only_x_pending": pending}

    def expert_gemm(self, spec, values):
        fields = self._multiplied(spec, values, 4 if spec.blockwise and spec.gated else 2)
        return fields | self.choices | self.tables | {"x_scale": self.x_scale}

    def moe_quantize(self, spec, values):
        x, (rows, columns) = self.x, self.x.shape
        self.x = At(values["out"], (rows, columns), 1)
        self.x_scale = At(values["scale"], (rows, blocks(columns) if spec.blockwise else 1), 4)
        pending = values["only_x_pending"]
        return {"x": x, "out": self.x, "scale": self.x_scale, "only_x_pending": pending} | {
            "amax_limit": values.get("amax_limit")
        }

    def _scales(self, address, columns):
        return At(address, (self.rows, columns // 128), 4, (1, -(-self.rows // 4) * 4))

    def _places(self):
        return self.tables["places"]._replace(shape=(self.tokens, self.top_k))

    def quantize_fp8(self, spec, values):
        x, self.x = self.x, At(values["out"], (self.rows, self.hidden), 1)
        self.x_scale = self._scales(values["scale"], self.hidden)
        return {"x": x, "places": self._places(), "out": self.x, "scale": self.x_scale}

    def grouped_gemm(self, spec, values):
        own, a_scale = self._multiplied(spec, values, 1 if spec.activation else 2), self.x_scale
        self.x_scale = self._scales(values["out_scale"], self.inner) if spec.activation else None
        fields = {"a": own["x"], "a_scale": a_scale, "b": own["weights"], "out": own["out"]}
        fields |= {"b_scale": own["weight_scale"], "out_scale": self.x_scale}
        return fields | {"offsets": self.tables["offsets"]}

    def moe_sum(self, spec, values):
        lookup = self.choices | {"num_experts": self.experts}
        fields = {"places": self._places()} if spec.places else lookup
        return fields | {"parts": self.x, "topk_weights": self.gates, "out": self.out}


def marlin_layer(random):
    layer, arguments = _Layer(random), []
    for n, k in layer.sizes:
        header, parts = packed("int4g128", layer.experts, n, k)
        arguments += [header, *parts.values()]
        layer.weights.append(parts)
    return (yield from layer.run(moe._MARLIN_LAYER, *arguments, last=[maybe(random, E4M3)]))


def row_major_layer(random):
    layer, arguments, dtype = _Layer(random), [], random.choice([BF16, BF16, torch.int8])
    for n, k in layer.sizes:
        scales = None if dtype == BF16 else new(layer.experts, n, dtype=F32)
        arguments += [weights := new(layer.experts, n, k, dtype=dtype), scales, None]
        layer.weights.append({"weights": weights, "weight_scale": scales})
    amax_limit = None if dtype == BF16 else maybe(random, 1200.0)
    return (yield from layer.run(moe._ROW_MAJOR_LAYER, *arguments, last=[amax_limit, None, None]))


def blockwise_layer(random):
    """The grouped GEMM's launcher goes by its own rows, so they are made a bucket's size."""
    layer, arguments = _Layer(random), []
    while layer.rows.bit_count() != 1 or layer.rows == 1 or layer.choices["expert_map"] is not None:
        layer = _Layer(random)
    for n, k in layer.sizes:
        weights, scales = fp8(layer.experts, n, k, block_rows=128)
        arguments += [weights.view(torch.uint8), scales]
        layer.weights.append({"weights": weights.view(E4M3), "weight_scale": scales})
    return (yield from layer.run(moe._FP8_LAYER, *arguments, last=[False, None, None]))
