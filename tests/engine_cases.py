"""The models, formats, engine settings and requests on which the plug-in is compared with vLLM."""

import random
import re
from dataclasses import dataclass, field

from engine_checkpoints import LAYERS, LONGEST, VOCABULARY
from engine_processes import COMPILED, EAGER, GRAPHS_ONLY, SHARED_GPU

# A step takes 256 tokens, so long prompts are chunked and share their steps with decoding requests.
_ENGINE = SHARED_GPU | {
    "skip_tokenizer_init": True,
    "max_model_len": LONGEST,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 16,
    "max_logprobs": VOCABULARY,
    "enable_prefix_caching": False,
}
_PROMPT_LENGTHS = [5, 700, 33, 257, 2, 128, 401, 16, 71, 190, 9, 64]
_SCORED = {"logprobs": VOCABULARY, "ignore_eos": True, "detokenize": False}


@dataclass(frozen=True)
class Case:
    model_type: str
    format: str | None
    engine: dict = field(default_factory=lambda: GRAPHS_ONLY)
    dtype: str = "bfloat16"
    fp8_cache: bool = False

    @property
    def stock_limit(self):
        """The largest mean error that rounding explains. A misread checkpoint gives about 1."""
        # On Hopper, stock also rounds the activations of MXFP4 linear layers to FP8.
        is_rounded = re.search("fp8|ct_int8|ct_mxfp4|fbgemm|a8", self.format or "")
        return 0.25 if self.fp8_cache or is_rounded else 0.05

    @property
    def served(self):
        """The number of layers of each part that must run on cutegen."""
        counts = {"attention": LAYERS}
        if self.model_type in ("qwen3_moe", "gpt_oss"):
            counts["moe"] = LAYERS
        if self.format and self.model_type != "gpt_oss":
            counts["linear"] = LAYERS * (2 if "moe" in counts else 4)
        return counts | {"fusion": LAYERS * self.fused_modules}

    @property
    def fused_modules(self):
        """A fused layer has three: its attention, its MLP or experts, and the layer itself."""
        if self.model_type in ("llama", "mistral", "qwen3", "qwen3_moe"):
            return 2 if self.format == "fbgemm" else 3  # fused_mlp cannot bound its scales
        return 1 if self.model_type == "gpt_oss" else 0

    def job(self, waves):
        cache = {"kv_cache_dtype": "fp8"} if self.fp8_cache else {}
        return {"engine": _ENGINE | {"dtype": self.dtype} | cache | self.engine, "waves": waves}


class LatentCase(Case):
    """The first layer has an MLP, and the second has routed and shared experts."""

    @property
    def served(self):
        indexers = {"deepseek_v32": LAYERS, "glm_moe_dsa": 1}.get(self.model_type, 0)
        counts = {"attention": LAYERS + indexers, "moe": 1, "linear": 5 * LAYERS + indexers}
        return counts | {"fusion": 3 * LAYERS}


CASES = {
    "qwen3_moe-fp8": Case("qwen3_moe", "fp8", COMPILED),
    "qwen3_moe-gptq": Case("qwen3_moe", "gptq", COMPILED),
    "llama-ct_w4a16_asym": Case("llama", "ct_w4a16_asym", COMPILED),
    "qwen3_moe-awq": Case("qwen3_moe", "awq"),
    "qwen3_moe-ct_fp8": Case("qwen3_moe", "ct_fp8", EAGER),
    "qwen3_moe-ct_w4a16": Case("qwen3_moe", "ct_w4a16", EAGER),
    "qwen3_moe-ct_mxfp4": Case("qwen3_moe", "ct_mxfp4", EAGER),
    "qwen3_moe-ct_nvfp4": Case("qwen3_moe", "ct_nvfp4", EAGER),
    "qwen3_moe-modelopt_nvfp4": Case("qwen3_moe", "modelopt_nvfp4"),
    "llama-modelopt_fp8_channel": Case("llama", "modelopt_fp8_channel", EAGER),
    "llama-ct_int8_static": Case("llama", "ct_int8_static", EAGER),
    "llama-ct_fp8_static": Case("llama", "ct_fp8_static", COMPILED),
    "qwen3_moe-modelopt_fp8": Case("qwen3_moe", "modelopt_fp8", EAGER),
    "qwen3_moe-ct_int8": Case("qwen3_moe", "ct_int8"),
    "qwen3_moe-ct_mxfp8": Case("qwen3_moe", "ct_mxfp8", EAGER),
    "qwen3_moe-ct_mxfp4_fp8": Case("qwen3_moe", "ct_mxfp4_fp8", EAGER),
    "qwen3_moe-plain": Case("qwen3_moe", None),
    "gpt_oss-mxfp4": Case("gpt_oss", "mxfp4"),
    "llama-ct_w4a16-fp8_cache": Case("llama", "ct_w4a16", fp8_cache=True),
    "llama-awq-fp16": Case("llama", "awq", dtype="float16"),
    "qwen3-fp8": Case("qwen3", "fp8", COMPILED),
    "mistral-ct_fp8": Case("mistral", "ct_fp8", EAGER),
    "gemma3-gptq_int8": Case("gemma3_text", "gptq_int8"),
    "gemma2-softcap": Case("gemma2", None, EAGER),
    "bloom-alibi": Case("bloom", None),
}
LATENT_CASES = {
    "deepseek_v3-fp8": LatentCase("deepseek_v3", "fp8"),
    "deepseek_v3-fp8-fp8_cache": LatentCase(
        "deepseek_v3", "fp8", EAGER | {"kv_cache_dtype": "fp8"}
    ),
    # vLLM does not compile this model, and splits its CUDA graphs at attention instead.
    "deepseek_v32-fp8": LatentCase("deepseek_v32", "fp8", COMPILED),
    "glm_moe_dsa-fp8": LatentCase("glm_moe_dsa", "fp8"),
    "glm_moe_dsa-fp8-packed_cache": LatentCase(
        "glm_moe_dsa", "fp8", EAGER | {"kv_cache_dtype": "fp8_ds_mla"}
    ),
}
# The cache holds 1,280 tokens, which is too few for the second of `crowded_waves`.
CROWDED = Case(
    "llama",
    "gptq",
    GRAPHS_ONLY
    | {
        "enable_prefix_caching": True,
        "block_size": 16,
        "num_gpu_blocks_override": 80,
        "speculative_config": {
            "method": "ngram",
            "num_speculative_tokens": 3,
            "prompt_lookup_min": 2,
            "prompt_lookup_max": 4,
        },
    },
)


def mixed_waves():
    """Return requests that sample, since greedy decoding of a random model can fall into a loop."""
    rng = random.Random(0)
    wave = [
        _SCORED
        | {
            "prompt": rng.choices(range(VOCABULARY), k=length),
            "prompt_logprobs": VOCABULARY,
            "max_tokens": 30 + 5 * index,
            "seed": index,
        }
        for index, length in enumerate(_PROMPT_LENGTHS)
    ]
    return [wave]


def crowded_waves():
    """Return a wave that fills the prefix cache, and one that reads it and outgrows the cache.

    A request for prompt log-probabilities bypasses the prefix cache, so only the first wave has
    those. The second may generate only three tokens, so n-gram drafts are often right.
    """
    rng, tokens = random.Random(0), range(VOCABULARY)
    prefixes = [rng.choices(tokens, k=length) for length in (300, 170)]
    scored = _SCORED | {"temperature": 0}
    first = [
        scored | {"prompt": prefix, "prompt_logprobs": VOCABULARY, "max_tokens": 1}
        for prefix in prefixes
    ]
    second = [
        scored
        | {
            "prompt": prefixes[index % 2] + rng.choices(tokens, k=3 + 4 * index),
            "allowed_token_ids": rng.sample(tokens, 3),
            "max_tokens": 120,
        }
        for index in range(10)
    ]
    return [first, second]
