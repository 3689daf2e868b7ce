"""Run one job in vLLM and save what it gave: `python engine_run.py JOB.json RESULT.pt`.

A job has `engine`, the arguments of `LLM`, and `waves`, which are lists of requests. A wave ends
before the next one starts. A request has a `prompt`, as token ids or as chat messages, and
otherwise the arguments of `SamplingParams`.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

import torch


def watch_kernels():
    """Return a set that receives the name of every kernel that cutegen asks its disk cache for.

    Every compilation starts with such a lookup. The lookups are the same whether the cache is
    warm or cold, and whatever other processes add to it.
    """
    from cutegen.runtime import cache

    names, lookup = set(), cache.lookup

    def watched(compiler, source, target):
        names.add(source.name)
        return lookup(compiler, source, target)

    cache.lookup = watched
    return names


def plugin_report(worker):
    import cutegen.vllm

    return [dataclasses.asdict(row) for row in cutegen.vllm.report()]


def weight_bytes(worker):
    return int(worker.model_runner.model_memory_usage)


def as_tensor(positions):
    """Return log-probabilities as [positions, tokens], in the order of the token ids."""
    rows = [row for row in positions or () if row]
    return torch.tensor([[row[token].logprob for token in sorted(row)] for row in rows])


def generate(llm, wave):
    from vllm import SamplingParams

    prompts, settings = [], []
    for request in wave:
        prompts.append(request["prompt"])
        settings.append(SamplingParams(**{k: x for k, x in request.items() if k != "prompt"}))
    if isinstance(prompts[0][0], dict):
        outputs = llm.chat(prompts, settings, use_tqdm=False)
    else:
        outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], settings, use_tqdm=False)
    return [
        {
            "prompt": list(output.prompt_token_ids),
            "generated": list(output.outputs[0].token_ids),
            "text": output.outputs[0].text,
            "prompt_logprobs": as_tensor(output.prompt_logprobs),
            "decode_logprobs": as_tensor(output.outputs[0].logprobs),
        }
        for output in outputs
    ]


def run(job):
    began = time.perf_counter()
    from vllm import LLM

    plugin = bool(os.environ.get("CUTEGEN_VLLM"))
    kernels = watch_kernels() if plugin else set()
    llm = LLM(**job["engine"], disable_log_stats=False)
    at_start, started = set(kernels), time.perf_counter()
    outputs = [output for wave in job["waves"] for output in generate(llm, wave)]
    return {
        "outputs": outputs,
        "report": llm.collective_rpc(plugin_report)[0] if plugin else [],
        "weight_bytes": llm.collective_rpc(weight_bytes)[0],
        "metrics": {x.name: x.value for x in llm.get_metrics() if hasattr(x, "value")},
        "kernels_at_start": sorted(at_start),
        "kernels_later": sorted(kernels - at_start),
        "seconds": {"start": round(started - began), "run": round(time.perf_counter() - started)},
    }


if __name__ == "__main__":
    job_file, result_file = map(Path, sys.argv[1:])
    torch.save(run(json.loads(job_file.read_text())), draft := result_file.with_suffix(".draft"))
    draft.replace(result_file)
