"""The tuner's workloads for the layers whose arithmetic a checkpoint's settings decide."""

import pytest

from cutegen.core.dtypes import DataType
from cutegen.model import layers
from cutegen.model.schemes import PLAIN, Scheme
from cutegen.tune import search, workloads

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]
FP8 = Scheme("fp8", activation_dtype=DataType.e4m3, static=True)
INT8 = Scheme("int8", activation_dtype=DataType.s8)
W4A8 = Scheme("mxfp4", 32, activation_dtype=DataType.e4m3)


def experts(scheme):
    up, down = layers.Weight(scheme, 256, 512), layers.Weight(scheme, 512, 256)
    return layers.Experts(up, down, DataType.bf16, 8, 8, 2, "silu")


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (layers.Linear(layers.Weight(INT8, 256, 512), DataType.bf16), "scaled_gemm"),
        (experts(PLAIN), "expert_gemm"),
        (experts(FP8), "expert_gemm"),
        (experts(INT8), "expert_gemm"),
        (experts(W4A8), "marlin_gemm"),
    ],
    ids=["w8a8", "plain_experts", "fp8_experts", "int8_experts", "w4a8_experts"],
)
def test_the_tuner_checks_and_times_the_kernels_that_the_layer_runs(layer, kernel, target):
    trial = workloads.BY_LAYER_KIND[layer.kind](layer)(16)
    choices = [entry["choice"] for _, entry in search.tuned_configs_of(trial, 2, target)]
    assert any(choice.startswith(kernel) for choice in choices), choices
