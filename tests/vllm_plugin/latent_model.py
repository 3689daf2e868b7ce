"""A loaded model with latent attention, whose caches and metadata vLLM's own functions set up."""

import torch
from engine_checkpoints import VOCABULARY
from loaded_model import DEVICE, LONGEST, LoadedModel
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.platforms import current_platform
from vllm.v1.core import kv_cache_planning
from vllm.v1.worker.gpu import attn_utils

# In vLLM's order, shortest first: prefills without and with a context, decoding, and drafts.
SCHEDULE = [[1, 3, 150], [9, 140, 135], [1, 130, 140], [1, 1, 1], [4, 4, 4], [1, 60, 70]]


class LatentModel(LoadedModel):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.attention = [x for x in self.model.modules() if isinstance(x, MLAAttention)]

    def allocate_caches(self, requests, layout="LBNHC"):
        """Give every layer a cache that is full of NaN, and every request pages in no order."""
        config, device = self.config, torch.device(DEVICE)
        with set_current_vllm_config(config):
            current_platform.update_block_size_for_backend(config)
            self.page_size, config.cache_config.kv_cache_layout = (
                config.cache_config.block_size,
                layout,
            )
            pages = requests * -(-LONGEST // self.page_size) + 1
            layers = attn_utils.get_kv_cache_layer_configs(config)
            (group,) = kv_cache_planning.get_kv_cache_groups(config, layers)  # one page table
            caches = kv_cache_planning.get_kv_cache_config_from_groups(config, [group], pages)
            (self.groups,), _, sizes = attn_utils.init_attn_backend(caches, config, device)
            modules = config.compilation_config.static_forward_context
            for cache in attn_utils.init_kv_cache(modules, caches, device, sizes, config).values():
                cache.view(torch.uint8).fill_(255)
        self.table = 1 + torch.randperm(pages - 1, dtype=torch.int32).view(requests, -1)
        self.lengths, self.batches = [0] * requests, []

    def metadata(self, batch):
        built = {}
        for group in self.groups:
            built |= dict.fromkeys(group.layer_names, group.build_metadata(batch))
        self.batches.append(built[self.attention[0].layer_name])
        return built


def errors(loaded, reference, **cache):
    """Return each token's mean error of the log-probabilities."""
    torch.manual_seed(0)
    prompts = [torch.randint(VOCABULARY, (sum(x),)) for x in zip(*SCHEDULE, strict=True)]
    loaded.allocate_caches(len(prompts), **cache)
    ours = torch.cat(loaded.logits(prompts, SCHEDULE)).log_softmax(-1)
    exact = torch.cat([reference(x[None], use_cache=False).logits[0] for x in prompts])
    return (ours - exact.log_softmax(-1)).abs().mean(-1)
