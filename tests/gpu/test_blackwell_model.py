"""The model of Blackwell gives CUTLASS's own kernels the right results, unless it is spoiled."""

import pytest
from blackwell import calibrated, calibration, state
from blackwell.kernels import KERNELS
from blackwell.model import ModelFault, Settings

from cutegen.runtime import headers

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.own_target,
    pytest.mark.timeout(1800),  # nvcc takes a minute for a kernel, the first time
]

# The kernel that exposes each deliberate error.
WITNESSES = {
    "NoSwizzle": "e4m3_256x128_unbatched",
    "StridesExchanged": "fp16_256x256_mn_major",
    "AlwaysKMajor": "fp16_256x256_mn_major",
    "TypesExchanged": "fp16_256x256_mn_major",
    "NeverAccumulate": "e4m3_128x8_k_major",
    "AlwaysAccumulate": "e4m3_128x8_k_major",
    "HalvesExchanged": "e4m3_256x128_unbatched",
    "PackingExchanged": "attention_bf16_128",
    "LanesReversed": "e4m3_128x8_k_major",
    "NoMulticast": "e4m3_256x128_unbatched",
    "OwnBarrier": "e4m3_256x128_unbatched",
    "UnswizzledLoads": "e4m3_256x128_unbatched",
    "RowScalesExchanged": "mxfp4_mxfp8",
    "ColumnScaleLane": "mxfp4_mxfp8",
    "ScaleBytesReversed": "nvfp4_nvfp4",
    "ScaleBias": "mxfp4_mxfp8",
    "CodeInLowBits": "mxfp4_mxfp8",
    "UnpackReversed": "mxfp4_mxfp8",
}


@pytest.fixture(autouse=True)
def on_hopper_with_nvcc(target):
    if target.name != "sm90" or not headers.find_nvcc():
        pytest.skip("calibration needs Hopper and nvcc")


@pytest.mark.parametrize("late", [False, True], ids=["eager", "late"])
@pytest.mark.parametrize("name", KERNELS)
def test_cutlass_kernels_match_fp64(name, late):
    error = calibration.subject(name).error(Settings(late=late))
    assert error <= calibration.tolerance(KERNELS[name])


@pytest.mark.parametrize("spoiling", list(state.SPOILINGS)[1:])
def test_a_spoiled_model_fails(spoiling):
    subject = calibration.subject(WITNESSES[spoiling])
    try:
        error = subject.error(Settings(spoiling=spoiling))
    except ModelFault as fault:
        assert fault.kind in ("Deadlock", "OutsideShared")
    else:
        assert not error < 0.1  # it may be NaN
    assert subject.error(Settings()) <= calibration.tolerance(subject.kernel)


def test_the_model_allows_exactly_what_calibration_exercises():
    assert calibration.exercised() == calibrated.recorded()
