"""Every public name is documented, and its examples run.

Examples that need a GPU run here on CPU tensors, with every check but no launch.
gpu/test_snippets.py runs them as they are written.
"""

import inspect
import re

import doc_examples
import public_names
import pytest

import cutegen
from cutegen.jit import kernels
from cutegen.ops._attention_checks import ContiguousKeywords, Keywords

PUBLIC = public_names.everything()
EXPORTED = public_names.exported()
# These come from a function, and users do not call their constructors.
NOT_CONSTRUCTED = (
    "cutegen.BlockMask",
    "cutegen.PackedWeight",
    "cutegen.PackedExperts",
    "cutegen.generator.Plan",
    "cutegen.vllm.LayerReport",
)


def each(names):
    return pytest.mark.parametrize("name", list(names))


def section(name, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", inspect.getdoc(PUBLIC[name]) + "\n", re.M)
    return found[1] if found else ""


def parameters(name):
    is_special = name.endswith(("__contains__", "__bool__"))
    return [] if name in NOT_CONSTRUCTED or is_special else public_names.signature(PUBLIC[name])


@each(PUBLIC)
def test_the_first_line_is_a_sentence_that_stands_alone(name):
    assert PUBLIC[name].__doc__
    first = inspect.getdoc(PUBLIC[name]).partition("\n\n")[0]
    assert "\n" not in first and first.endswith(".")
    assert not re.match(r"(Of|It|Those|Likewise|The same)\b", first)


@each(PUBLIC)
def test_every_argument_is_described_in_order(name):
    described = re.findall(r"^    \**(\w+):", section(name, "Args"), re.M)
    assert described == [parameter.name for parameter in parameters(name)]


@each([name for name in EXPORTED if parameters(name)])
def test_the_errors_are_listed(name):
    errors = re.findall(r"^    (\w+):", section(name, "Raises"), re.M)
    assert errors and set(errors) <= set(cutegen.__all__)


@each([name for name in PUBLIC if not name.endswith(("__contains__", "__bool__"))])
def test_there_is_an_example(name):
    if isinstance(PUBLIC[name], property):
        owner, _, member = name.rpartition(".")
        assert f".{member}" in section(owner, "Examples") + section(name, "Examples")
    else:
        assert ">>>" in section(name, "Examples")


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("cutegen.attention", ContiguousKeywords), ("cutegen.paged_attention", Keywords)],
)
def test_the_typing_overloads_have_every_keyword(name, keywords):
    declared = {x.name: x.annotation for x in parameters(name) if x.kind == x.KEYWORD_ONLY}
    assert declared == keywords.__annotations__ | {"return_lse": bool}


@pytest.fixture(scope="module")
def models_folder(tmp_path_factory):
    doc_examples.write_models(folder := tmp_path_factory.mktemp("examples"))
    return folder


@pytest.fixture
def prepare(models_folder, dry, cli, monkeypatch):
    """Make what an example's text refers to, and undo its changes to the process."""
    monkeypatch.chdir(models_folder)
    monkeypatch.setattr(kernels, "_bundled", {})

    def prepare(text):
        if 'load("my-bundle")' in text:
            assert cli("build", "--out", "my-bundle", "moe_align_sm90")[0] == 0
        return doc_examples.on_the_cpu(text)

    yield prepare
    cutegen.configure(sm_count=None)


@pytest.mark.parametrize("name", doc_examples.DOCSTRINGS)
def test_a_docstrings_examples_run(name, prepare):
    doc_examples.check(name, prepare(doc_examples.DOCSTRINGS[name]))


@pytest.mark.parametrize("page", doc_examples.SCRIPTS)
def test_a_pages_python_runs(page, prepare):
    # A page leaves `from_pretrained` its default device.
    script = doc_examples.SCRIPTS[page].replace(
        'from_pretrained("my-model")', 'from_pretrained("my-model", device="cuda")'
    )
    names = {}
    exec(compile(prepare(script), page, "exec"), names)
    assert names["cutegen"] is cutegen
