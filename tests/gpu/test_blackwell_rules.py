"""The model of Blackwell reports each mistake that it claims to catch."""

import pytest
from blackwell import probe
from blackwell.model import ModelFault, Settings
from blackwell.ptx import UnmodelledError

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]

EAGER, LATE = Settings(), Settings(late=True)
each_mode = pytest.mark.parametrize("settings", [EAGER, LATE], ids=["eager", "late"])


@pytest.fixture(autouse=True)
def on_hopper(target):
    if target.name != "sm90":
        pytest.skip("the model runs on Hopper")


@each_mode
@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        ("NoCommit", "Deadlock"),
        ("UnseenPhase", "UnseenPhase"),
        ("SecondIssuer", "WrongIssuer"),
        ("OddAllocation", "Allocation"),
        ("NoDeallocation", "Leak"),
        ("AssumedBase", "Unallocated"),
        ("PastTheEnd", "Unallocated"),
        ("OtherQuarter", "WrongLanes"),
        ("OwnColumn", "Divergent"),
        ("OperandOutside", "OutsideShared"),
        ("DisabledLanes", "UnmodelledValue"),
    ],
)
def test_a_broken_rule_is_reported_and_the_next_launch_works(mistake, kind, settings):
    with pytest.raises(ModelFault, match=r"probe\.cu:\d+") as caught:
        probe.is_right(mistake, settings)
    assert caught.value.kind == kind
    assert probe.is_right("None", settings)


@pytest.mark.parametrize("mistake", ["NoStoreWait", "NoLoadWait"])
def test_a_copy_finishes_at_once_or_only_at_its_wait(mistake):
    assert probe.is_right(mistake, EAGER)
    assert not probe.is_right(mistake, LATE)


def test_an_mma_finishes_at_once_or_only_at_its_wait():
    assert probe.is_right("NoMmaWait", EAGER)
    with pytest.raises(ModelFault, match="deallocated while an MMA is in flight"):
        probe.is_right("NoMmaWait", LATE)


@pytest.mark.parametrize(
    ("mistake", "words"), [("UncalibratedN", "N = 24"), ("UncalibratedSwizzle", "swizzle code 4")]
)
def test_a_descriptor_value_beyond_calibration_is_refused(mistake, words):
    with pytest.raises(UnmodelledError, match=words):
        probe.is_right(mistake, EAGER)
