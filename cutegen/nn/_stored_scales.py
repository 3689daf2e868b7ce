"""The scales that a checkpoint's calibration found for the KV cache and for layers' inputs."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from cutegen._errors import CheckpointError
from cutegen.model import schemes
from cutegen.model.config import Config
from cutegen.model.layers import w8a8_dtype
from cutegen.nn._assembly import ExpertMatrices
from cutegen.nn._stored import floats
from cutegen.nn._stored_transforms import StoredTransforms
from cutegen.nn._tensors import Tensors
from cutegen.ops import _checks as check

# Under an attention module, with "k" or "v" for {x}.
_KV_SCALES = (
    "{x}_scale",
    "attn.{x}_scale",
    "{x}_proj.{x}_scale",
    "{x}_proj.output_scale",
    "kv_scale",
)
_KV_OFFSETS = "{x}_zero_point", "{x}_proj.{x}_bias", "{x}_proj.output_zero_point"
_KV_KEYS = "kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype"
_CACHE_WORDS = {
    torch.float8_e4m3fn: ("fp8", "float8", "fp8_e4m3", "float8_e4m3fn"),
    torch.int8: ("int8",),
}
_INPUT_SCALES = ".input_scale", ".activation_scale", ".qscale_act", "_input_scale"
_INPUT_DIVISOR = ".input_global_scale"


class StoredScales:
    """The methods of Checkpoint that read calibrated scales."""

    _config: Config
    _tensors: Tensors
    _transforms: StoredTransforms

    def kv_scales(self, name: str, dtype: torch.dtype = torch.float8_e4m3fn) -> dict[str, Tensor]:
        """Return an attention layer's scales for an 8-bit KV cache, as keywords for the ops.

        Args:
            name: The attention module's name, such as "model.layers.0.self_attn".
            dtype: The cache's dtype, float8_e4m3fn or int8.

        Returns:
            `k_scale` and `v_scale` for `append_kv` and `paged_attention`, each fp32 [1] or
                [kv_heads]. The result is empty if the layer stores none.

        Raises:
            CheckpointError: The folder has no such module, or its scales are incomplete, or were
                calibrated for another dtype, with offsets, or for rotated keys.

        Examples:
            >>> cutegen.nn.Checkpoint("my-model").kv_scales("model.layers.0.self_attn")
            {}
        """
        check.dtype("dtype", dtype, tuple(_CACHE_WORDS))
        self._require_module(name)
        stored = {x: [f"{name}.{each.format(x=x)}" for each in _KV_SCALES] for x in "kv"}
        found = {x: self._only(names) for x, names in stored.items()}
        if not any(found.values()):
            return {}
        self._check_cache(name, dtype)
        return {f"{x}_scale": self._scale(found[x] or stored[x][0]) for x in "kv"}

    def input_scale(self, name: str) -> Tensor | None:
        """Return a linear layer's static activation scale, or None if it stores none.

        Args:
            name: The layer's name, without a suffix such as ".weight".

        Returns:
            fp32 [1], or one value for each projection of a fused layer. It multiplies the input's
                codes, so compressed-tensors' `input_global_scale` gives its reciprocal.

        Raises:
            CheckpointError: The folder has no such layer, a scale is not positive, or the input
                also has a zero point.

        Examples:
            >>> checkpoint = cutegen.nn.Checkpoint("my-model")
            >>> checkpoint.input_scale("model.layers.0.self_attn.q_proj") is None
            True
        """
        self._require_module(name)
        found = self._only([name + suffix for suffix in (*_INPUT_SCALES, _INPUT_DIVISOR)])
        if found is None:
            return None
        self._refuse_offsets([f"{name}.input_zero_point"])
        scale = self._scale(found)
        return scale.reciprocal() if found.endswith(_INPUT_DIVISOR) else scale

    def _static_scales(self, experts: ExpertMatrices) -> tuple[float, float] | None:
        """Return the static scales of the inputs of the experts' two GEMMs, if both have one."""
        both = experts.up.scheme, experts.down.scheme
        up, down = map(self._static_scale, experts.layers, both)
        return (up, down) if up and down else None

    def _static_scale(self, names: Iterable[str], scheme: schemes.Scheme) -> float | None:
        """Return the static scale of W8A8 layers that share one quantizer, as experts do.

        It is the largest of their own scales, as in vLLM, so an expert that calibration never
        reached does no harm. If a layer stores no scale, all of them use dynamic ones.
        """
        if not (scheme.static and w8a8_dtype(scheme)):
            return None
        largest, where = 0.0, ""
        for name in names:
            if (found := self._only([name + suffix for suffix in _INPUT_SCALES])) is None:
                return None
            self._refuse_offsets([f"{name}.input_zero_point"])
            where = f"{self._tensors.folder}: {found}"
            values = floats(where, self._tensors[found]).flatten().tolist()
            if not all(0 <= x < math.inf for x in values):
                raise CheckpointError(f"{where} is {values}; it must be positive and finite")
            largest = max([largest, *values])
        if not largest:
            raise CheckpointError(f"{where} is zero; it must be positive and finite")
        return largest

    def _require_module(self, name: str) -> None:
        if name not in self._tensors and not self._tensors.starting_with(f"{name}."):
            raise CheckpointError(f"{self._tensors.folder} has no tensor under {name}")

    def _only(self, names: list[str]) -> str | None:
        stored = [name for name in names if name in self._tensors]
        if len(stored) > 1:
            raise CheckpointError(
                f"{self._tensors.folder} has one scale twice, as {' and '.join(stored)}"
            )
        return stored[0] if stored else None

    def _scale(self, name: str) -> Tensor:
        where = f"{self._tensors.folder}: {name}"
        scale = floats(where, self._tensors[name]).float().flatten()
        if not (len(scale) and (scale.isfinite() & (scale > 0)).all()):
            raise CheckpointError(f"{where} is {scale.tolist()}; it must be positive and finite")
        return scale

    def _refuse_offsets(self, names: list[str]) -> None:
        for name in names:
            if name in self._tensors and self._tensors[name].float().any():
                raise CheckpointError(
                    f"{self._tensors.folder}: {name} is not zero, so the scale is wrong by itself"
                )

    def _check_cache(self, name: str, dtype: torch.dtype) -> None:
        settings = schemes.settings(self._config)
        key = settings.has(*_KV_KEYS)
        if key is None:
            word = "fp8"
        elif isinstance(settings.values[key], dict):
            scheme = settings.section(key)
            word = f"{scheme.word('type', default='int')}{scheme.count('num_bits', default=8)}"
            scheme.require("strategy", "tensor", "attn_head")
        else:
            word = settings.word(key)
        if word not in _CACHE_WORDS[dtype]:
            settings.refuse(key or _KV_KEYS[0], f"the stored scales are not for a {dtype} cache")
        self._refuse_offsets([f"{name}.{each.format(x=x)}" for each in _KV_OFFSETS for x in "kv"])
        if rotation := self._transforms.of_keys():
            raise CheckpointError(
                f"{rotation.source}, so the scales of {name} are for rotated keys; cutegen does "
                "not rotate them"
            )
