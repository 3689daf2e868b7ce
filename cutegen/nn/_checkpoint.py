"""Reading layers from a checkpoint's folder, whole or as one rank's shard."""

import functools
import os
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, CheckpointError, UnsupportedError
from cutegen.model import architecture, schemes
from cutegen.model.config import Config
from cutegen.model.schemes import Scheme
from cutegen.nn import _assembly as assembly
from cutegen.nn import _stored, _stored_experts
from cutegen.nn._accounting import LayerTensors
from cutegen.nn._assembly import ExpertMatrices, Linear, Matrix
from cutegen.nn._expert_shards import Reader, from_members, from_stacks
from cutegen.nn._float_shards import StoredFloats, gather_floats
from cutegen.nn._layers import Experts
from cutegen.nn._ranks import ONLY_RANK, Rank
from cutegen.nn._shards import StoredMatrix, gather
from cutegen.nn._stored_scales import StoredScales
from cutegen.nn._stored_transforms import StoredTransforms
from cutegen.nn._tensors import Tensors
from cutegen.nn._transformed import TransformedLinear
from cutegen.nn._windows import Window
from cutegen.ops import _checks as check
from cutegen.quant import QuantizedWeight

# A config group may target a class, and without the model only the name shows a layer's class.
_EMBEDDING = re.compile(r"(.*\.)?(embed|embed_in|embed_tokens\w*|\w*embeddings?|wte|wpe)")


def check_device(device: torch.device | str | int) -> None:
    try:  # A bare index means a GPU, and without one torch refuses even to parse it.
        is_gpu = type(device) is int or torch.device(device).type == "cuda"
    except (RuntimeError, TypeError):
        raise ArgumentError(
            f"device is {device!r}; it must name one device, as 'cuda:0' or 'cpu' does"
        ) from None
    if is_gpu and not torch.cuda.is_available():
        raise UnsupportedError(f"device is {device}, but torch sees no GPU; try `cutegen doctor`")


def _expert_map(kept: range, total: int, given: Tensor | None) -> Tensor:
    """Return the map of a rank that holds these experts. A caller's own map must be the same."""
    local = [expert - kept.start if expert in kept else -1 for expert in range(total)]
    check.tensors(expert_map=given, optional=True)
    if given is not None and given.tolist() != local:
        raise ArgumentError(
            f"expert_map is {given.tolist()}, but split='experts' gives this rank the experts "
            f"{kept.start} to {kept.stop - 1} of {total}; leave it out to get their map"
        )
    return torch.tensor(local)


class Checkpoint(StoredScales):
    """A folder with config.json and safetensors files, whose layers are read on demand.

    It reads GPTQ, AWQ, AutoRound, compressed-tensors, FP8, MXFP4 and ModelOpt checkpoints. Every
    quantization setting, and every tensor under a layer's name, is used or is known to be harmless.
    Any other raises a `CheckpointError` that names it. `name in checkpoint` tests for a tensor.

    Args:
        folder: The folder, as transformers or a quantization tool saved it.
        device: Where the layers are packed and kept. A GPU packs much faster.
        format: Quantize the layers that are stored in floats to this format, as `quantize_weight`
            does. Without it, experts stay in 16 bits and linear layers are refused.
        group_size: Columns that share a scale, for `format`.
        zero_point: Quantize asymmetrically, for `format`.
        quantize_activations: False keeps the activations in 16 bits where the checkpoint asks for
            W8A8 or W4A8, so that every quantized layer runs on Marlin.

    Raises:
        ArgumentError: `device` names no device, or `format` and its options do not agree.
        CheckpointError: The folder is incomplete, or its config has a setting that cutegen cannot
            apply.
        UnsupportedError: `device` is a GPU, and torch sees none.

    Examples:
        >>> checkpoint = cutegen.nn.Checkpoint("my-model")
        >>> "model.norm.weight" in checkpoint
        True
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: torch.device | str | int = "cpu",
        format: str | None = None,
        group_size: int | None = 128,
        zero_point: bool = False,
        quantize_activations: bool = True,
    ) -> None:
        check_device(device)
        check.flag("quantize_activations", quantize_activations)
        self._quantize_activations = quantize_activations
        self._config = Config.read(folder)
        self._rules = schemes.read_rules(self._config)
        self._fallback = None if format is None else Scheme.named(format, group_size, zero_point)
        self._tensors = Tensors(self._config.whole, torch.device(device))
        self._transforms = StoredTransforms(self._config, self._tensors, torch.device(device))

    def __contains__(self, name: object) -> bool:
        """Return whether the folder has a tensor of this name."""
        return name in self._tensors

    def tensor(self, name: str) -> Tensor:
        """Return a copy of a stored tensor, on the checkpoint's device.

        Args:
            name: The tensor's name in the safetensors files.

        Raises:
            CheckpointError: The tensor is missing or stored twice, or its file cannot be read.

        Examples:
            >>> cutegen.nn.Checkpoint("my-model").tensor("model.norm.weight").dim()
            1
        """
        return self._tensors[name]

    def is_quantized(self, name: str) -> bool:
        """Return whether a linear layer, or an MoE layer's experts, are stored quantized.

        Args:
            name: The layer's name, without a suffix such as ".weight". An unknown name gives False.

        Examples:
            >>> checkpoint = cutegen.nn.Checkpoint("my-model")
            >>> checkpoint.is_quantized("model.layers.0.mlp.experts")
            True
            >>> checkpoint.is_quantized("lm_head")
            False
        """
        ups = (names[1] for names in _stored_experts.PROJECTIONS)
        firsts = (_stored_experts.member(self._tensors, name, 0, up) for up in ups)
        layers = (LayerTensors(self._tensors, x) for x in (name, f"{name}.gate_up_proj", *firsts))
        return any(layer.is_quantized() for layer in layers)

    def weight(self, name: str) -> QuantizedWeight:
        """Return a linear layer's weight, unpacked, as [N, K].

        Args:
            name: The layer's name, without a suffix such as ".weight".

        Raises:
            CheckpointError: The layer is missing or damaged, has a tensor that would go unused, is
                stored in floats and no `format` was given, or needs a transform at run time.

        Examples:
            >>> cutegen.nn.Checkpoint("my-model").weight("model.layers.0.self_attn.q_proj").format
            'int4'
        """
        return self._matrix(name).weight

    def linear(
        self, name: str, *, split: str | None = None, rank: int = 0, world_size: int = 1
    ) -> Linear | TransformedLinear:
        """Return a linear layer, or one tensor-parallel rank's shard of it.

        Args:
            name: The layer's name, without a suffix such as ".weight".
            split: "outputs" shards N (column parallel). "inputs" shards K (row parallel); the
                ranks' results must then be added, and only rank 0 adds the bias.
            rank: This rank's index.
            world_size: The number of ranks. It must divide the sharded dimension.

        Returns:
            A `BlockwiseLinear` for FP8 with 128 x 128 scales, unless the shard cuts a block.
                A `ScaledLinear` for other W8A8 layers, unless the shard's N is no multiple of 8 or
                its K of 16. Otherwise a `MarlinLinear`. A `TransformedLinear` holds any of them if
                the checkpoint rotates or scales its activations.

        Raises:
            ArgumentError: `split`, `rank` or `world_size` is illegal.
            CheckpointError: The layer cannot be read, as for `weight`.

        Examples:
            >>> checkpoint = cutegen.nn.Checkpoint("my-model")
            >>> name = "model.layers.0.self_attn.q_proj"
            >>> shard = checkpoint.linear(name, split="outputs", rank=1, world_size=2)
            >>> checkpoint.linear(name).out_features // shard.out_features
            2
        """
        own = Rank.checked(split, ("outputs", "inputs"), rank, world_size)
        stored = self._stored_matrix(name, transformed=True)
        if stored.experts is not None:
            raise ArgumentError(f"{stored.where} is a stack of experts; a linear layer is [N, K]")
        rows, columns = own.part("outputs", stored.n), own.part("inputs", stored.k)
        matrix = gather(lambda _: stored, None, rows, columns)
        layer = assembly.linear(matrix, rows, columns, self._static_scale([name], matrix.scheme))
        return self._transforms.around(layer, name, (stored.n, stored.k), rows, columns)

    def experts(
        self,
        name: str,
        *,
        split: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Experts:
        """Return an MoE layer's experts, or one rank's shard of them.

        Args:
            name: The prefix of `0.gate_proj` or `0.w1` and so on, or of a stacked `gate_up_proj`.
            split: "inner" shards each expert's intermediate size (tensor parallel). "experts" gives
                each rank whole experts (expert parallel). Either way, add the ranks' results.
            rank: This rank's index.
            world_size: The number of ranks. It must divide the intermediate size, but not the
                number of experts: the first ranks each take one of those left over.
            dtype: bfloat16 or float16, for experts that stay in floats. Their input must have it.
                The default is the stored dtype, or bfloat16 if that is neither.
            **options: Keywords for `Experts`. By default they follow the config.
                `activation_dtype=None` keeps 16-bit activations for W4A8 and W8A8 experts, other
                than those with FP8 block scales. `split="experts"` sets `expert_map` itself.

        Raises:
            ArgumentError: `split`, `rank`, `world_size` or an option is illegal.
            CheckpointError: An expert is missing or cannot be read, or the config asks for
                arithmetic that no kernel has.

        Examples:
            >>> checkpoint = cutegen.nn.Checkpoint("my-model")
            >>> name = "model.layers.0.mlp.experts"
            >>> shard = checkpoint.experts(name, split="experts", rank=1, world_size=2)
            >>> checkpoint.experts(name).num_experts // shard.num_experts
            2
        """
        own = Rank.checked(split, ("inner", "experts"), rank, world_size)
        if dtype is not None:
            check.dtype("dtype", dtype, check.TYPES_16_BIT)
        matrices, text = self._expert_matrices(name, own, dtype), self._config.text
        if options.get("activation_dtype", True) is None and not matrices.up.scheme.blocks:
            matrices = matrices.weight_only()
        _stored_experts.check_count(text, name, matrices.total)
        if "activation" not in options:
            options["activation"] = architecture.activation_of(text, name)
            if matrices.gate is None:
                _stored_experts.check_ungated(text, name)
        options.setdefault("router_weight_on_input", architecture.router_weight_on_input(text))
        if len(kept := own.part("experts", matrices.total)) < matrices.total:
            options["expert_map"] = _expert_map(kept, matrices.total, options.get("expert_map"))
        options.setdefault("power_of_two", matrices.power_of_two)
        options.setdefault("activation_dtype", matrices.activation_dtype)
        options.setdefault("amax_limit", matrices.amax_limit)
        return Experts(matrices.packed(self._static_scales(matrices)), **options)

    def _expert_matrices(
        self, name: str, own: Rank = ONLY_RANK, dtype: torch.dtype | None = None
    ) -> ExpertMatrices:
        reader = Reader(self._stored_matrix, gather)
        if self._fallback is None and not self.is_quantized(name):
            opener = functools.partial(StoredFloats, self._tensors, self._transforms)
            reader = Reader(opener, functools.partial(gather_floats, dtype=dtype))
        if _stored_experts.are_stacked(self._tensors, name):
            return from_stacks(self._tensors, name, own, reader, self._config.text)
        return from_members(self._tensors, name, own, reader)

    def _stored_matrix(self, name: str, transformed: bool = False) -> StoredMatrix:
        layer = LayerTensors(self._tensors, name)
        scheme = self._scheme(layer, ()) if layer.is_quantized() else self._fallback
        read = functools.partial(self._matrix, name, (), transformed)
        return StoredMatrix(self._tensors, name, scheme, read)

    def _matrix(
        self,
        name: str,
        classes: Collection[str] = (),
        transformed: bool = False,
        window: Tensors | None = None,
    ) -> Matrix:
        """Read a layer and account for all its tensors. `classes` are its module's, if known."""
        layer = LayerTensors(window or self._tensors, name)
        self._transforms.claim(layer, classes, applied=transformed)
        bias, layout = layer.get("bias"), window.layout if isinstance(window, Window) else None
        try:
            if layer.is_quantized():
                scheme = self._scheme(layer, classes)
                real_zeros = layout is not None and layout.real_zeros
                read = _stored.weight_with_zeros if real_zeros else _stored.weight
                matrix = Matrix(read(layer, scheme), bias, scheme)
            else:
                values = layer.need("weight")
                if self._fallback is None:
                    raise CheckpointError(
                        f"{layer.where} is stored in floats; give a format to quantize it to"
                    )
                amax = layout.amax if layout else None
                matrix = assembly.quantized(values, bias, self._fallback, amax)
        except ArgumentError as error:
            raise CheckpointError(f"{layer.where}: {error}") from error
        layer.refuse_unread()
        rows = matrix.weight.shape[:-1]
        if bias is not None and _stored.floats(f"{layer.where}'s bias", bias).shape != rows:
            raise CheckpointError(
                f"{layer.where}'s bias has shape {list(bias.shape)}; expected {list(rows)}"
            )
        return matrix if self._quantize_activations else matrix.weight_only()

    def _scheme(self, layer: LayerTensors, classes: Collection[str]) -> Scheme:
        if not classes and _EMBEDDING.fullmatch(layer.name):
            classes = ["Embedding"]
        # Routers and experts were Linear modules to the tool, whatever they are in the model now.
        tried = (classes, ["Linear"]) if "Embedding" in classes else ([*classes, "Linear"],)
        rules = (rule for each in tried for rule in self._rules if rule.matches(layer.name, each))
        rule = next(rules, None)
        if rule is None or rule.scheme is None:
            reason = rule.reason if rule else "no quantization_config says how"
            raise CheckpointError(f"{layer.where} is quantized, but {reason}")
        return rule.scheme
