"""Turns a docstring with Google's sections into Markdown."""

import inspect
import re
import textwrap

_SECTION = re.compile(r"^([A-Z][a-z]+(?: [a-z]+)?):\n((?:    .*\n?|\n(?=    ))+)", re.MULTILINE)
_LISTS = ("Args", "Attributes", "Call arguments", "Methods", "Raises")


def as_markdown(docstring: str) -> str:
    return _SECTION.sub(_section, inspect.cleandoc(docstring) + "\n")


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2])
    if title in _LISTS:
        body = re.sub(r"^(\*{0,2}[\w.]+): ", r"- **`\1`** &ndash; ", body, flags=re.MULTILINE)
    elif title == "Examples":
        body = f"```pycon\n{body}```\n"
    return f"**{title}:**\n\n{body}"
