"""The folders that the quantization tools wrote, on the real kernels."""

import pytest
from test_tool_checkpoints import FOLDERS, error

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]
# These round their activations to 8 bits, which the tools' stored logits do not.
_ROUNDED = "w4a8", "w4afp8", "w8a8", "fp8", "fbgemm", "mixed"


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_model_has_its_tools_logits(folder):
    limit = 0.12 if any(word in folder.name for word in _ROUNDED) else 0.015
    assert error(folder, "cuda") < limit
