"""A loaded model with latent attention, whose layers' specs give the shapes of their caches."""

from collections import defaultdict

import torch
from loaded_model import DEVICE, LONGEST, LoadedModel
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase


class LatentModel(LoadedModel):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.attention = [x for x in self.model.modules() if isinstance(x, MLAAttention)]

    def allocate_caches(self, requests, page_size=64):
        """Fill the caches with NaN, and leave a gap between pages, as a pool of layers does."""
        pages, groups = requests * -(-LONGEST // page_size) + 1, defaultdict(list)
        self.config.cache_config.block_size = page_size
        layers = get_layers_from_vllm_config(self.config, AttentionLayerBase)
        for name, layer in layers.items():
            spec = layer.get_kv_cache_config(self.config).spec
            sizes = pages, 2, page_size, spec.state_content_size_bytes
            pool = torch.full(sizes, 255, dtype=torch.uint8, device=DEVICE)
            layer.bind_kv_cache(pool.view(spec.dtype)[:, :1])
            groups[layer.get_attn_backend().get_builder_cls(), spec].append(name)
        with set_current_vllm_config(self.config):
            self.builders = [
                (names, builder(spec, names, self.config, torch.device(DEVICE)))
                for (builder, spec), names in groups.items()
            ]
        self.table = 1 + torch.randperm(pages - 1, dtype=torch.int32).view(requests, -1)
        self.page_size, self.lengths, self.batches = page_size, [0] * requests, []

    def metadata(self, batch):
        built = {}
        for names, builder in self.builders:
            built |= dict.fromkeys(names, builder.build(0, batch))
        self.batches.append(built[self.attention[0].layer_name])
        return built
