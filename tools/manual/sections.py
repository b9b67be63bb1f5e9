"""A griffe extension that lays out the sections of a spec that mkdocstrings would garble."""

import re
import textwrap
from typing import Any

import griffe

_SECTION = re.compile(r"^(Call arguments|Methods|Returns|References):\n((?:    .*\n?)+)", re.M)


class SpecSections(griffe.Extension):
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _SECTION.sub(_as_markdown, obj.docstring.value)


def _as_markdown(section: re.Match[str]) -> str:
    title, body = section[1], textwrap.dedent(section[2])
    if title in ("Call arguments", "Methods"):
        body = re.sub(r"^(\w+): ", r"- **`\1`** &ndash; ", body, flags=re.M)
    return f"**{title}:**\n\n{body}"
