"""MkDocs hooks that add the README and the other files outside docs/ that the pages link to.

The pages' links are written for the repository, so that they also work there. The site has docs/
as its root, and these files beside the pages.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
TOP_PAGES = {"index.md": "README.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}


def on_files(files, config):
    others = [ROOT / "LICENSE", *ROOT.glob("examples/*.py")]
    sources = TOP_PAGES | {f"{x.relative_to(ROOT)}.txt": x.relative_to(ROOT) for x in others}
    for name, source in sources.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))
    return files


def on_page_markdown(markdown, page, config, files):
    name = page.file.src_uri
    source_folder = posixpath.dirname(TOP_PAGES.get(name, f"docs/{name}"))

    def relink(link):
        text, path, anchor = link.groups()
        target = posixpath.normpath(posixpath.join(source_folder, path))
        if (ROOT / target).is_dir():  # The site has no listings of folders.
            return f"`{target}/`"
        if target.startswith("docs/"):
            in_site = target.removeprefix("docs/")
        else:
            in_site = next((k for k, x in TOP_PAGES.items() if x == target), f"{target}.txt")
        return f"[{text}]({posixpath.relpath(in_site, posixpath.dirname(name) or '.')}{anchor})"

    return re.sub(r"\[([^][]*)\]\(([^)#:]+)(#[^)]*|)\)", relink, markdown)
