"""SmolLM2-135M-Instruct in W4A16 on the plug-in, offline and through `vllm serve`.

ENGINE_TESTS_SMOLLM2 names the folder that examples/quantize_smollm2.py wrote.
"""

import http.client
import json
import os
import socket
import time
from contextlib import closing
from pathlib import Path

import pytest
import tokenizers
from checkout import ROOT
from engine_processes import (
    GRAPHS_ONLY,
    MARKS,
    SHARED_GPU,
    TIMEOUT,
    Engines,
    assert_served,
    long_timeout,
)

FOLDER = os.environ.get("ENGINE_TESTS_SMOLLM2")
pytestmark = [*MARKS, pytest.mark.skipif(not FOLDER, reason="needs ENGINE_TESTS_SMOLLM2")]
LAYERS, HOST = 30, "127.0.0.1"
ENGINE = SHARED_GPU | GRAPHS_ONLY | {"max_model_len": 1024, "max_num_seqs": 16}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 24}


@long_timeout
def test_perplexity_matches_stock_and_an_answer_is_sensible(tmp_path):
    engines, model = Engines("smollm2", tmp_path), Path(FOLDER)
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    page = tokenizer.encode((ROOT / "tests/data/lighthouse.txt").read_text()).ids
    waves = [
        [GREEDY | {"prompt": page, "prompt_logprobs": 0, "max_tokens": 1}],
        [GREEDY | {"prompt": QUESTION}],
    ]
    stock, ours = engines.compare(model, {"engine": ENGINE, "waves": waves})
    perplexity, answer = {}, {}
    for side, result in (("stock", stock), ("cutegen", ours)):
        scored, answered = result["outputs"]
        assert scored["prompt_logprobs"].shape == (len(page) - 1, 1)
        perplexity[side] = (-scored["prompt_logprobs"].mean()).exp().item()
        answer[side] = answered["text"]
    engines.record(tokens=len(page), perplexity=perplexity, answer=answer)
    assert_served(ours, attention=LAYERS, linear=4 * LAYERS)
    assert perplexity["stock"] < 40
    assert perplexity["cutegen"] == pytest.approx(perplexity["stock"], rel=0.01)
    assert "Paris" in answer["cutegen"]


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def request(port, method, path, body=None):
    with closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT)) as connection:
        connection.request(
            method, path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


def becomes_healthy(server, port):
    deadline = time.monotonic() + TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return request(port, "GET", "/health")[0] == 200
        except ConnectionError:
            time.sleep(0.5)
    return False


@long_timeout
def test_vllm_serve_answers_over_http(tmp_path):
    engines, port = Engines("serve", tmp_path), free_port()
    settings = ENGINE | {"host": HOST, "port": port, "served_model_name": "smollm2"}
    command = ["-m", "vllm.entrypoints.cli.main", "serve", FOLDER]
    for name, value in settings.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command += [f"--{name.replace('_', '-')}", text]
    with engines.process("cutegen", *command, VLLM_ENABLE_V1_MULTIPROCESSING="1") as server:
        assert becomes_healthy(server, port), engines.tail("cutegen")
        chat = GREEDY | {"model": "smollm2", "messages": QUESTION}
        status, body = request(port, "POST", "/v1/chat/completions", chat)
    assert status == 200, f"{body}\n{engines.tail('cutegen')}"
    answer = json.loads(body)["choices"][0]["message"]["content"]
    engines.record(answer=answer)
    assert "Paris" in answer
    # vLLM starts each line of its log with the name of the process that wrote it.
    log = engines.log("cutegen").read_text(errors="replace").splitlines()
    assert any("EngineCore" in line and "cutegen serves" in line for line in log)
