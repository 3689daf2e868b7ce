"""The folders that the quantization tools wrote, on the real kernels."""

import pytest
from test_tool_checkpoints import FOLDERS, error, rounding_limit

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_model_has_its_tools_logits(folder):
    assert error(folder, "cuda") < rounding_limit(folder)
