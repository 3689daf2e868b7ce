"""Running the examples of the docstrings and of the docs' pages."""

import doctest
import inspect
import re
import warnings

import models
import public_names
import torch
from checkout import ROOT

import cutegen

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")))
}
SCRIPTS = {
    name: "".join(re.findall(r"```python\n(.*?)```", text, re.S))
    for name, text in PAGES.items()
    if "```python" in text
}
DOCSTRINGS = {
    name: inspect.getdoc(value)
    for name, value in public_names.everything().items()
    if ">>>" in (value.__doc__ or "")
}


def needs_gpu(text):
    return '"cuda"' in text


def on_the_cpu(text):
    return text.replace('"cuda"', '"cpu"').replace(".cuda()", ".cpu()")


def write_models(folder):
    """Write the two checkpoints that the examples name."""
    models.save_quantized(models.make("qwen3_moe"), folder / "my-model", "int4")
    models.make("llama").save_pretrained(folder / "my-bf16-model")


def check(name, docstring):
    """Run a docstring's examples with `torch` and `cutegen` imported, and compare the output."""
    names = {"torch": torch, "cutegen": cutegen}
    test = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    report = []
    with warnings.catch_warnings():  # An example may change the filters.
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        result = runner.run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)
