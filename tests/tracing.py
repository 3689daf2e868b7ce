"""Tensors that have no memory, and tracing the ops on them."""

import torch

BF16 = torch.bfloat16
RUNNER = {"dtype": BF16, "heads": 32, "kv_heads": 8, "head_dim": 128, "arch": "sm90"}


def empty(*shape, dtype=BF16, device="cuda"):
    return torch.empty(shape, dtype=dtype, device=device)


def meta(*shape, dtype=BF16):
    return empty(*shape, dtype=dtype, device="meta")


def on_meta(packed):
    state = {k: x if k.endswith("header") else x.to("meta") for k, x in packed.state_dict().items()}
    return type(packed).from_state_dict(state)


def traced(function):
    """Compiled whole for any sizes, with the list of the graphs that this takes."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    return torch.compile(function, backend=keep, fullgraph=True, dynamic=True), graphs
