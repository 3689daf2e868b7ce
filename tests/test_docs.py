"""The docs' links and commands. Their Python needs a GPU."""

import re
import shlex
import shutil

import pytest
import typer.main
from checkout import ROOT

import cutegen
from cutegen.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_every_public_name_and_page_is_mentioned():
    text = "".join(page.read_text() for page in PAGES)
    names = [*cutegen.__all__, *cutegen.nn.__all__, *(page.name for page in PAGES[1:])]
    assert [name for name in names if name not in text] == ["__version__"]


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
