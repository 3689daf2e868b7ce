"""The plug-in's steps in one worker: take layers, load their kernels, and reserve workspace."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import cutegen
from cutegen.vllm import (
    _attention,
    _fusion,
    _latent,
    _linear,
    _moe,
    _options,
    _private,
    _report,
    _selection,
    _sparse,
)
from cutegen.vllm._report import Declined, LayerReport
from cutegen.vllm._served import Limits, Served

# vLLM prints only what is logged under its own name.
logger = init_logger("vllm.cutegen")


def attach(worker: Any) -> None:
    """Hook the plug-in into a worker that has not yet loaded its model."""
    plugin = Plugin(worker.vllm_config)
    _private.around_model_loading(worker, plugin.load_model)
    _private.around_memory_profiling(worker, plugin.profile_memory)


class Plugin:
    """The plug-in's state in one worker. Making it installs the hooks that model loading runs."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._served: dict[Any, Served] = {}  # one layer of each signature
        self._attention: WeakKeyDictionary[Module, tuple[bool, str]] = WeakKeyDictionary()
        self._reserved_bytes = 0
        _report.entries.clear()
        if envs.VLLM_BATCH_INVARIANT:
            cutegen.configure(batch_invariant=True)
        if folder := _options.bundle():
            cutegen.load(folder)
        if _attention.NAME not in AttentionBackendEnum.__members__:
            register_backend(_attention.NAME, f"{_attention.__name__}.CutegenBackend")
            register_backend(_latent.NAME, f"{_latent.__name__}.CutegenLatentBackend")
            register_backend(_sparse.NAME, f"{_sparse.__name__}.CutegenSparseBackend")
        _private.on_attention_selection(self._select_attention)
        _private.around_weight_processing(self._take_layers)

    def load_model(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if _report.entries:
            logger.info("%s", _report.table(_report.entries))
        else:
            logger.warning(
                "cutegen serves no linear or MoE layer, because the load format %s bypasses it",
                self._config.load_config.load_format,
            )
        self.load_kernels()

    def profile_memory(self, original: Callable[[], int]) -> int:
        """Hold the workspace that the profile run misses, so that the cache leaves room for it."""
        device = self._config.device_config.device
        reserve = torch.empty(self._reserved_bytes, dtype=torch.uint8, device=device)
        try:
            return original()
        finally:
            del reserve

    def load_kernels(self) -> None:
        """Load every kernel that a batch can need, so that no request waits for a compiler."""
        began, scheduler = time.perf_counter(), self._config.scheduler_config
        limits = Limits(
            tokens=scheduler.max_num_batched_tokens,
            requests=scheduler.max_num_seqs,
            length=self._config.model_config.max_model_len,
        )
        needs = [served.needs(limits) for served in self._served.values()]
        self._served.clear()  # the hooks outlive the model, and must not keep its weights
        kernels = list(dict.fromkeys(name for each in needs for name in each.kernels))
        self._reserved_bytes = max((each.unprofiled_bytes for each in needs), default=0)
        logger.info("cutegen is loading %d kernels, and compiles those that are new", len(kernels))
        missing = cutegen.generator.preload(kernels)
        if missing:
            chip = f"sm{current_platform.get_device_capability().to_int()}"
            command = (
                "cutegen",
                "build",
                "--add",
                "--arch",
                chip,
                "--out",
                _options.bundle() or "DIR",
            )
            logger.warning(
                "cutegen has no compiler, so the loaded kernels stand in for %d that may be "
                "faster. Where there is a compiler, run: %s",
                len(missing),
                shlex.join([*command, *missing]),
            )
        logger.info(
            "cutegen loaded %d kernels in %.1f s, and reserves %.1f MiB of workspace",
            len(kernels) - len(missing),
            time.perf_counter() - began,
            self._reserved_bytes / 2**20,
        )

    def _attempt(self, part: str, take: Callable[[], Served]) -> tuple[bool, str]:
        """Return whether cutegen took a layer, and the table's text for it."""
        try:
            _selection.check_engine(part, self._config)
            served = take()
        except (Declined, cutegen.ArgumentError) as reason:
            return False, str(reason)
        self._served.setdefault((type(served), served.signature), served)
        return True, served.detail

    def _select_attention(self, layer: Module, *details: Any) -> type | None:
        if isinstance(layer, MLAAttention):
            return self._select_latent(layer, *details)
        outcome = self._attempt("attention", lambda: _selection.served_attention(layer, *details))
        self._attention[layer] = outcome
        return _attention.CutegenBackend if outcome[0] else None

    def _select_latent(self, layer: Any, *details: Any) -> type | None:
        take = partial(_selection.served_latent, self._config, layer, *details)
        outcome = self._attention[layer] = self._attempt("attention", take)
        if (indexer_cache := getattr(layer.indexer, "k_cache", None)) is not None:
            self._attention[indexer_cache] = (True, "indexer, FP8 keys") if outcome[0] else outcome
        if not outcome[0]:
            return None
        if type(layer) is MLAAttention:
            return _latent.CutegenLatentBackend
        if layer.indexer is not None:
            _sparse.take_indexer(layer)
        return _sparse.CutegenSparseBackend

    def _take_layers(self, original: Callable[..., None], model: Module, *rest: Any) -> None:
        """Take the layers around vLLM's own repacking, which then skips their weights."""
        fusions: dict[Any, tuple[bool, str]] = {}
        packed: dict[Module, str] = {}
        for module, take, weights in _fusion.of_weights(model, self._config):
            fusions[module] = self._attempt("fusion", take)
            if fusions[module][0]:
                packed |= dict.fromkeys(weights, module.forward.weights_detail)
        outcomes = list(self._outcomes(model, packed))
        original(model, *rest)
        for module, take, _ in _fusion.of_layers(model, self._config):
            fusions[module] = self._attempt("fusion", take)
        outcomes += [(k, "fusion", fusions[x]) for k, x in model.named_modules() if x in fusions]
        with contextlib.suppress(Declined):
            _selection.check_engine("fusion", self._config)
            _fusion.split_graphs_at_attention(self._config)
            cutegen.configure(constant_weights=True)

        prefix = "draft." if _report.entries else ""  # a worker loads its target model first
        for name, part, outcome in outcomes:
            _report.entries.append(LayerReport(prefix + name, part, *outcome))

    def _outcomes(
        self, model: Module, packed: dict[Module, str]
    ) -> Iterator[tuple[str, str, tuple[bool, str]]]:
        """Take each layer. Those in `packed` have already gone into a fused module."""
        # Latent attention multiplies by the two halves of this weight itself.
        absorbed = {getattr(each, "kv_b_proj", None) for each in model.modules()}
        for name, layer in model.named_modules():
            if layer in packed:
                yield (
                    name,
                    "linear" if isinstance(layer, LinearBase) else "moe",
                    (True, packed[layer]),
                )
            elif layer in absorbed:
                yield name, "linear", (False, "latent attention reads its weight directly")
            elif isinstance(layer, LinearBase):
                yield name, "linear", self._attempt("linear", partial(_linear.convert, layer))
            elif isinstance(layer, RoutedExperts):
                yield name, "moe", self._attempt("moe", partial(_moe.convert, layer))
            elif isinstance(layer, AttentionLayerBase):
                reason = f"cutegen lacks {type(layer).__name__}"
                if type(layer) in (Attention, MLAAttention):
                    reason = "the model chooses its back end"
                yield name, "attention", self._attention.get(layer, (False, reason))
