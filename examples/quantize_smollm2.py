"""Quantize SmolLM2-135M-Instruct to W4A16 with llm-compressor, on the CPU and with no data.

    pip install llmcompressor
    python examples/quantize_smollm2.py smollm2-w4a16
    CUTEGEN_VLLM=all vllm serve smollm2-w4a16

llm-compressor and vLLM pin different releases of their dependencies, so give each an environment.
"""

import argparse

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The usual group size of 128 does not divide the hidden size of 576.
WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64, "observer": "mse"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", help="where to write the checkpoint")
    folder = parser.parse_args().folder
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
    recipe = QuantizationModifier(
        config_groups={"group_0": {"targets": ["Linear"], "weights": WEIGHTS}}, ignore=["lm_head"]
    )
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


if __name__ == "__main__":
    main()
