"""The examples of the docs and docstrings, in a folder that has what they speak of."""

import doc_examples
import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]
GPU_DOCSTRINGS = [name for name, x in doc_examples.DOCSTRINGS.items() if doc_examples.needs_gpu(x)]


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("page", doc_examples.SCRIPTS)
def test_a_pages_python_runs(python, target, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doc_examples.write_models(tmp_path)
    if "cutegen.load(" in (script := doc_examples.SCRIPTS[page]):
        build = "build", "--model", "my-model", "--arch", target.name, "--out", "my-bundle"
        assert python("-m", "cutegen", *build).returncode == 0
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", GPU_DOCSTRINGS)
def test_a_docstrings_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "-model" in doc_examples.DOCSTRINGS[name]:
        doc_examples.write_models(tmp_path)
    doc_examples.check(name, doc_examples.DOCSTRINGS[name])
