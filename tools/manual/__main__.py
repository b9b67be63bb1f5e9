"""Builds the site with Zensical, from pages that are written to be read in a checkout."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags

from manual import formulas, reference

_SITE = flags.DEFINE_string("site", "build/site", "The folder to put it in.")
_CODE_OR_LINK = re.compile(r"(?s:```.*?```)|`[^`]*`|\[([^]]+)\]\((?!https?:|#)([^)#]+)(#[^)]*)?\)")


def _pages() -> dict[Path, Path]:
    """Maps each file of the manual to its place in the site."""
    shown = (path for path in Path("docs").rglob("*") if path.suffix in (".md", ".png", ".css"))
    at_the_root = {Path("README.md"): Path("index.md"), Path("CHANGELOG.md"): Path("CHANGELOG.md")}
    return at_the_root | {path: path.relative_to("docs") for path in shown}


def _relinked(page: Path, places: dict[Path, Path], folder: Path) -> str:
    """Returns a page's text for the site. Source files that it links to go to `folder` as text."""

    def link(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[0]
        target = (page.parent / match[2]).resolve().relative_to(Path.cwd())
        place = places.get(target)
        if place is None:
            place = Path("source", f"{target}.txt")
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(target, folder / place)
        up = "../" * (len(places[page].parts) - 1)
        return f"[{match[1]}]({up}{place.as_posix()}{match[3] or ''})"

    return _CODE_OR_LINK.sub(link, page.read_text("utf-8"))


def main(_: list[str]) -> None:
    places = _pages()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "docs")
        for path, place in places.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".md":
                (folder / place).write_text(_relinked(path, places, folder), "utf-8")
            else:
                shutil.copyfile(path, folder / place)
        (folder / "reference.md").write_text(reference.page(), "utf-8")
        shutil.copy(Path(__file__).with_name("zensical.toml"), scratch)
        build = [sys.executable, "-m", "zensical", "build", "--strict"]
        subprocess.run(build, cwd=scratch, check=True)
        built = Path(scratch, "site/reference.html")
        built.write_text(formulas.in_page(built.read_text("utf-8")), "utf-8")
        shutil.copytree(built.parent, _SITE.value, dirs_exist_ok=True)


if __name__ == "__main__":
    app.run(main)
