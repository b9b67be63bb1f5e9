"""MkDocs's hooks. The pages are written to be read in a checkout, and adapted here for the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

from manual import formulas, reference

_LINK_TO_SOURCE = re.compile(r"\]\(\.\./([^)]+\.py)\)")
_LINK_TO_ELSEWHERE = re.compile(r"\[([^]]+)\]\(\.\./[^)]+\)")


def on_files(files: Any, config: Any) -> Any:
    generated = {"reference.md": reference.page()}
    for name, path in {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        generated[name] = Path(path).read_text("utf-8").replace("](docs/", "](")
    for page in files.documentation_pages():
        for path in _LINK_TO_SOURCE.findall(page.content_string):
            generated[f"{path}.txt"] = Path(path).read_text("utf-8")
    for name, content in generated.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = _LINK_TO_SOURCE.sub(r"](\1.txt)", markdown).replace("](../README.md", "](index.md")
    return _LINK_TO_ELSEWHERE.sub(r"\1", markdown)


def on_page_content(html: str, *, page: Any, **_: Any) -> str:
    return formulas.in_page(html) if page.file.src_uri == "reference.md" else html
