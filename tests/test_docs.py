"""The docs' links, names and commands. test_docstrings.py runs their Python."""

import re
import shlex
import shutil

import public_names
import pytest
import typer.main
from checkout import ROOT

from cutegen.cli import app

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor.startswith("cutegen."):
            assert f"::: {anchor}\n" in target.read_text()
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_reference_has_every_public_name_once():
    listed = re.findall(r"^::: (.*)", "".join(page.read_text() for page in PAGES), re.M)
    assert sorted(listed) == sorted(public_names.exported())


def test_every_page_is_linked_from_another():
    links = [(x, file) for x in PAGES for file in re.findall(r"\]\(([^)#]+)", x.read_text())]
    assert set(PAGES[1:]) <= {(page.parent / file).resolve() for page, file in links}


def test_commands_take_their_options_and_find_their_kernels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-model").mkdir()
    shutil.copy(ROOT / "examples/configs/qwen3-30b-a3b-int4.json", "my-model/config.json")
    blocks = [x for page in PAGES for x in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
    lines = [
        shlex.split(x, comments=True) for x in re.findall(r"^cutegen (.*)", "".join(blocks), re.M)
    ]
    assert len(lines) > 3
    commands = typer.main.get_command(app).commands
    for name, *words in lines:
        given = commands[name].make_context(name, words).params
        if name in ("build", "tune"):  # `list` takes the same kernels, and compiles none
            listing = commands["list"].make_context("list", [])
            listing.params |= {k: x for k, x in given.items() if k in listing.params and x}
            commands["list"].invoke(listing)
            assert "_sm" in capsys.readouterr().out


def test_each_kernel_template_is_on_a_familys_page():
    pages = "".join(page.read_text() for page in (ROOT / "docs/kernels").glob("*.md"))
    templates = ROOT / "cutegen/templates"
    names = [x.relative_to(templates).as_posix() for x in templates.glob("*/*.cu.j2")]
    assert [x for x in names if f"`{x}`" not in pages and not x.startswith("common/")] == []


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    folders = "cutegen", "tests", "benchmarks", "examples"
    files = [x.as_posix() for folder in folders for x in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/.]+\.(?:py|cuh|j2))`", page.read_text())
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in files)] == []
