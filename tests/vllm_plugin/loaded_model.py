"""A model that vLLM's own loader has loaded in this process, and steps of it without an engine."""

from contextlib import contextmanager
from itertools import accumulate

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker.worker_base import WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

import cutegen.vllm

DEVICE = current_platform.device_type
MOST_TOKENS, MOST_REQUESTS, LONGEST = 160, 8, 512
_IR_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
_SETTINGS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": LONGEST,
    "max_num_batched_tokens": MOST_TOKENS,
    "max_num_seqs": MOST_REQUESTS,
    # The layers around cutegen's run as plain torch.
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"ir_op_priority": {op: ["native"] for op in _IR_OPS}},
}


@contextmanager
def one_rank(folder):
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    init_workspace_manager(torch.device(DEVICE))
    try:
        yield
    finally:
        reset_workspace_manager()
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


class Worker(WorkerBase):
    def load_model(self):
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)

    def determine_available_memory(self):
        return 1 << 30


class LoadedModel:
    """With `ranks`, it is one rank's share of the model, and its all-reduce does nothing."""

    def __init__(self, folder, monkeypatch, preloaded, rank=0, ranks=1, **options):
        cutegen.vllm.register()
        self.config = EngineArgs(str(folder), **_SETTINGS | options).create_engine_config()
        self.config.parallel_config.tensor_parallel_size = ranks
        group = distributed.get_tp_group()
        for name, value in {"world_size": ranks, "rank_in_group": rank, "device": DEVICE}.items():
            monkeypatch.setattr(group, name, value)
        monkeypatch.setattr(group, "all_reduce", lambda x: x)
        preloaded.clear()
        self.worker = Worker(self.config, 0, 0, "")
        self.worker.load_model()
        self.model, self.report = self.worker.model, cutegen.vllm.report()
        self.preloaded = set(preloaded)
        self.attention = [x for x in self.model.modules() if isinstance(x, Attention)]
        self.lengths = []

    def served(self, part):
        return [entry.layer for entry in self.report if entry.part == part and entry.served]

    def reasons(self, part):
        return {entry.detail for entry in self.report if entry.part == part and not entry.served}

    def allocate_caches(self, requests, page_size=16, layout=KVCacheLayout.LBNHC):
        """Give every layer a cache that is full of NaN, and every request pages in no order."""
        pages, first = requests * -(-LONGEST // page_size) + 1, self.attention[0]
        sizes = len(self.attention), pages, first.num_kv_heads, page_size, 2 * first.head_size
        order = layout.stride_order
        stored = torch.empty([sizes[x] for x in order], dtype=first.kv_cache_torch_dtype)
        stored.view(torch.uint8).fill_(255)
        caches = stored.to(DEVICE).permute([order.index(x) for x in range(5)])
        for layer, cache in zip(self.attention, caches, strict=True):
            layer.bind_kv_cache(cache)
        self.table = 1 + torch.randperm(pages - 1, dtype=torch.int32).view(requests, -1)
        self.page_size, self.lengths = page_size, [0] * requests

    @contextmanager
    def step(self, counts, padding=0, causal=True):
        """Enter a step with so many new tokens for each request, and give their positions.

        `padding` adds tokens and requests as a CUDA graph does, with slot -1 and length 0.
        """
        old, self.lengths = self.lengths, [x + y for x, y in zip(self.lengths, counts, strict=True)]
        positions = [torch.arange(x, y) for x, y in zip(old, self.lengths, strict=True)]
        slots = [
            pages[x // self.page_size] * self.page_size + x % self.page_size
            for pages, x in zip(self.table, positions, strict=True)
        ]
        starts = torch.tensor([0, *accumulate([*counts, *[0] * padding])], dtype=torch.int32)
        batch = CommonAttentionMetadata(
            query_start_loc=starts.to(DEVICE),
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor(self.lengths + [0] * padding, dtype=torch.int32, device=DEVICE),
            num_reqs=len(counts) + padding,
            num_actual_tokens=sum(counts) + padding,
            max_query_len=max(counts),
            max_seq_len=max(self.lengths),
            block_table_tensor=torch.nn.functional.pad(self.table, (0, 0, 0, padding)).to(DEVICE),
            slot_mapping=torch.cat([*slots, torch.full((padding,), -1)]).to(DEVICE),
            causal=causal,
            seq_lens_cpu_upper_bound=torch.tensor(self.lengths + [0] * padding, dtype=torch.int32),
        )
        metadata = self.metadata(batch)
        with self.running(metadata, dict.fromkeys(metadata, batch.slot_mapping)):
            yield torch.cat([*positions, torch.zeros(padding, dtype=torch.int64)]).to(DEVICE)

    def metadata(self, batch):
        names = [layer.layer_name for layer in self.attention]
        builder = self.attention[0].get_attn_backend().get_builder_cls()
        return dict.fromkeys(names, builder(None, names, self.config, DEVICE).build(0, batch))

    @contextmanager
    def running(self, metadata=None, slots=None):
        context = set_forward_context(metadata, self.config, slot_mapping=slots)
        with set_current_vllm_config(self.config), context, torch.inference_mode():
            yield

    def logits(self, prompts, schedule):
        """Feed the prompts in the steps of `schedule`, and return each one's logits."""
        results = [[] for _ in prompts]
        for counts in schedule:
            ids = [
                x[n : n + count] for x, n, count in zip(prompts, self.lengths, counts, strict=True)
            ]
            with self.step(counts, padding=2) as positions:
                hidden = self.model(torch.cat([*ids, positions[-2:].cpu()]).to(DEVICE), positions)
                logits = self.model.compute_logits(hidden[:-2]).float().cpu()
            for result, part in zip(results, logits.split(counts), strict=True):
                result.append(part)
        return [torch.cat(result) for result in results]
