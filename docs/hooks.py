"""MkDocs hooks that make a site of pages which are written to be read in the repository.

They add the pages that lie outside docs/ and those of the reference, and adjust the links to match.
"""

import os
import re
import sys
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
sys.path.insert(0, str(ROOT))

from docs import reference  # noqa: E402

OUTSIDE = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
LINK = re.compile(r"(?<=\]\()(?!\w+://)[^)#\s]+")
# How the pages spell the modules.
PREFIXES = {
    "jaxfluid": "jaxfluid",
    "jf": "jaxfluid",
    "nn": "jaxfluid.nn",
    "F": "jaxfluid.functional",
    "opt": "jaxfluid.optimizer",
}


def on_config(config):
    (section,) = (entry for entry in config.nav if isinstance(entry, dict) and "Reference" in entry)
    section["Reference"] += reference.pages()


def on_files(files, config):
    def add(uri, **source):
        if files.get_file_from_path(uri):
            files.remove(files.get_file_from_path(uri))
        files.append(File.generated(config, uri, **source))

    def link_on_site(target):
        """A page's place on the site. Any other file, such as a notebook, is copied there."""
        if target.is_relative_to(DOCS):
            return target.relative_to(DOCS).as_posix()
        if target in OUTSIDE.values():
            return next(uri for uri, path in OUTSIDE.items() if path == target)
        uri = f"files/{Path(os.path.relpath(target, ROOT)).as_posix()}"
        if target.is_file():
            add(uri, abs_src_path=str(target))
        return uri

    for uri, path in ({page.name: page for page in DOCS.glob("*.md")} | OUTSIDE).items():
        text = path.read_text(encoding="utf-8")
        text = LINK.sub(lambda m, at=path.parent: link_on_site((at / m[0]).resolve()), text)
        add(uri, content=text)
    for uri, text in reference.pages().items():
        add(uri, content=text)


def on_page_content(html, page, config, files):
    """Links the public names in a page's text to the reference."""

    def link(match):
        if match["module"] not in PREFIXES:
            return match[0]
        name = PREFIXES[match["module"]] + match["rest"]
        if name not in reference.HOMES:
            return match[0]
        return f'<autoref identifier="{reference.HOMES[name]}">{match[0]}</autoref>'

    # In a table, GitHub needs a backslash before a bar even in code, where MkDocs would show it.
    html = re.sub(r"(?m)^<td>.*", lambda cell: cell[0].replace("\\|", "|"), html)
    linked = r"<(a|h\d|autoref)\b.*?</\1>"
    name = r"<code>(?P<module>\w+)(?P<rest>(\.\w+)+)(\([^<]*\))?</code>"
    return re.sub(f"{linked}|{name}", link, html, flags=re.DOTALL)
