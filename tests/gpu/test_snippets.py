"""The docs' snippets, in a folder that has what they speak of."""

import re

import models
import pytest
from checkout import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("page", sorted(name for name in PAGES if "```python" in PAGES[name]))
def test_a_pages_python_runs(python, target, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.save_quantized(models.make("qwen3_moe"), tmp_path / "my-model", "int4")
    models.make("llama").save_pretrained(tmp_path / "my-bf16-model")
    if "cutegen.load(" in (
        script := "".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.S))
    ):
        build = "build", "--model", "my-model", "--arch", target.name, "--out", "my-bundle"
        assert python("-m", "cutegen", *build).returncode == 0
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
