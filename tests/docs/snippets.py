import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
RUN_WHOLE = [
    f"docs/{name}.md" for name in ("tutorial", "tutorial_pytorch", "tutorial_tuning", "kernels")
]
BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks_of(page):
    """The language, the title and the text of each fenced block."""
    return BLOCK.findall(text_of(page))


def python_of(page, titles=("",)):
    found = blocks_of(page)
    return "\n".join(text for kind, title, text in found if kind == "python" and title in titles)
