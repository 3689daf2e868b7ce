"""The CMake example gives the ops' bits."""

import subprocess

import cpp_example
import pytest
import torch

from cutegen import archs

pytestmark = [pytest.mark.gpu, cpp_example.needs_toolkit]


@pytest.mark.timeout(600, method="thread")
def test_the_example_gives_the_same_bits_as_the_ops(target, tmp_path):
    chip = archs.of_capability(torch.cuda.get_device_capability())
    gemm, attention = cpp_example.kernels(None)
    program = cpp_example.build(
        tmp_path / "build",
        CUTEGEN_ARCH=target.name,
        CUTEGEN_GEMM=gemm,
        CUTEGEN_ATTENTION=attention,
        CUTEGEN_CHIP=chip.code,
    )
    subprocess.run([program, tmp_path], check=True, timeout=60)
    tensors = {
        name: torch.frombuffer(bytearray((tmp_path / name).read_bytes()), dtype=dtype)
        .view(shape)
        .cuda()
        for name, (shape, dtype) in cpp_example.TENSORS.items()
    }
    for name, call in cpp_example.calls(tensors).items():
        assert tensors[name].isfinite().all()
        assert torch.equal(call().view(torch.int16), tensors[name].view(torch.int16)), name
