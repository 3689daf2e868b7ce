"""Stand-ins for the GPU, to test what lies above the kernels without one."""

import copy
import inspect
from functools import cache
from types import SimpleNamespace

import heads
import torch
import weights

from cutegen.core.render import _environment
from cutegen.jit import kernels
from cutegen.nn import _assembly, _hf_attention, _layers, _scaled_linear
from cutegen.ops import _checks, _library
from cutegen.runtime import counters, driver, green_contexts

CARD = "a stand-in H100"


class Taken(list):
    """The kernels that the ops have launched, and in `launches` each one's arguments by name."""

    def __init__(self):
        super().__init__()
        self.launches = []


@cache
def _binding_parameters(spec):
    namespace = {}
    exec(_environment().get_template("binding.py.j2").render(spec=spec), namespace)
    return list(inspect.signature(namespace["Binding"].launch).parameters)[1:]


def dry(monkeypatch):
    taken = Taken()

    def load(spec, device):
        def launch(*values):
            taken.append(spec)
            taken.launches.append(dict(zip(_binding_parameters(spec), values, strict=True)))

        return kernels._Loaded(None, lambda function: SimpleNamespace(launch=launch))

    def allocate(shape, strides, dtype, device):
        return torch.empty_strided(shape, strides, dtype=dtype).zero_()

    monkeypatch.setattr(driver, "device", lambda index: driver.Device(0, CARD, (9, 0), 132))
    monkeypatch.setattr(kernels, "_load", load)
    monkeypatch.setattr(_checks, "one_gpu", lambda arguments, tracing=False: None)
    monkeypatch.setattr(_library, "allocate", allocate)
    monkeypatch.setattr(_library, "current_stream", lambda device: 0)
    monkeypatch.setattr(counters, "of", lambda *arguments: counters._Slots(0))
    monkeypatch.setattr(counters, "_fresh_slot", lambda device, nbytes: 0)
    monkeypatch.setattr(green_contexts, "largest_cluster", lambda device, stream: None)
    kernels.choose_afresh()
    return taken


def scaled_quantize(x, dtype, scale, amax_limit):
    top = 127 if dtype == torch.int8 else 448
    if scale is None:
        scale = x.float().abs().amax(1, keepdim=True).clamp(1e-4, amax_limit) / top
    scaled = (x.float() / scale).clamp(-top, top)
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scale.expand(len(x), 1)


def scaled_gemm(a, a_scale, b, b_scale, bias, out_dtype):
    return torch.nn.functional.linear(a.float() * a_scale, b.float() * b_scale, bias).to(out_dtype)


def plain_ops(monkeypatch):
    """cutegen.nn computes with plain torch, from the weights that it was given to pack."""
    sources = {}

    def remembering(module, name):
        def pack(*unpacked, **options):
            kept = copy.deepcopy(unpacked)  # Packing frees or overwrites a loader's codes.
            packed = original(*unpacked, **options)
            if packed.device.type != "meta":
                sources[address(packed)] = kept, options, packed
            return packed

        original = getattr(module, name)
        monkeypatch.setattr(module, name, pack)

    def address(packed):
        return list(packed.state_dict().values())[1].data_ptr()  # the tensor after the header

    def marlin_gemm(x, weight, bias, activation_dtype):
        dequantized = sources[address(weight)][0][0].dequantize()
        return torch.nn.functional.linear(x.float(), dequantized, bias).to(x.dtype)

    def blockwise_gemm(x, b, b_scale, bias, out_dtype):
        scales = b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        weight = b.float() * scales[: b.shape[0], : b.shape[1]]
        return torch.nn.functional.linear(x.float(), weight, bias).to(out_dtype)

    def fused_moe(x, experts, gates, ids, activation, expert_map, **options):
        if address(experts) in sources:
            unpacked, given, _ = sources[address(experts)]
            biases = [given[f"{name}_bias"] for name in ("gate", "up", "down")]
        else:  # A loader's gated 16-bit experts, which are packed as they are stored.
            unpacked = [*experts._up.values.chunk(2, 1), experts._down.values]
            up_biases = [None] * 2 if experts._up_bias is None else experts._up_bias.chunk(2, 1)
            biases = [*up_biases, experts._down_bias]
        ids = ids if expert_map is None else expert_map[ids]
        math = torch.float32, activation, biases, options["router_weight_on_input"]
        return weights.layer(x, unpacked, gates, ids, *math).to(x.dtype)

    def attention(q, k, v, scale, softcap, sinks, mask=None, **mask_bounds):
        counts = {name: mask_bounds.pop(name, None) for name in heads.COUNTS}
        if (lists := mask_bounds.pop("block_indices", None)) is not None:
            blocks = torch.arange(k.shape[1]) // mask_bounds.pop("block_size")
            mask = (lists[..., None] == blocks).any(3).transpose(1, 2)
            mask = mask.repeat_interleave(q.shape[2] // lists.shape[2], 1)
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).float() for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * scale
        seen = heads.visible_if_trimmed(q.shape[1], k.shape[1], **counts, **mask_bounds)
        scores = scores.masked_fill(~(seen if mask is None else seen & mask), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        out = torch.einsum("bhqk,bkhd->bqhd", (scores - total).exp().nan_to_num(), v)
        return out.to(q.dtype).contiguous()

    remembering(_layers, "pack_weight")
    remembering(_assembly, "pack_experts")
    for op in (marlin_gemm, blockwise_gemm, fused_moe):
        monkeypatch.setattr(_layers, op.__name__, op)
    monkeypatch.setattr(_layers, "quantize_fp8", lambda x, power_of_two: (x,))
    monkeypatch.setattr(_scaled_linear, "scaled_quantize", lambda x, dtype, **scales: (x, 1))
    monkeypatch.setattr(_scaled_linear, "scaled_gemm", scaled_gemm)
    monkeypatch.setattr(_hf_attention, "attention", attention)
