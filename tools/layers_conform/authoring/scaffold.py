"""`layers-conform new`: first a spec to fill in, then its implementation's skeleton."""

import importlib.util
import keyword
import re
import shlex
from pathlib import Path

from layers_conform.authoring import templates
from layers_conform.authoring.skeleton import skeleton
from layers_conform.errors import SpecError, UsageError
from layers_conform.reading.catalogue import load_specs


def scaffold(name: str, spec_path: str | None) -> str:
    """Writes whichever of the two files comes next, and returns what to tell the user."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{name!r} is not a Python name. Try MyLayer or my_function.")
    module = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    location = spec_path or f"{module}_spec.py"
    flag = f"--spec_path={shlex.quote(location)}"
    if location.endswith(".py") and not Path(location).exists():
        template = templates.LAYER if name[0].isupper() else templates.FUNCTION
        taken = keyword.iskeyword(module) or importlib.util.find_spec(module) is not None
        module = f"{module}_layer" if taken and not Path(f"{module}.py").exists() else module
        _create(Path(location), template.substitute(name=name, module=module))
        again = f"layers-conform new {name}{f' {flag}' if spec_path else ''}"
        return f"Wrote {location}. Replace each {templates.PLACEHOLDER}, then run: {again}"

    spec = load_specs(location, [name])[name]
    if templates.PLACEHOLDER in spec.doc.whole.text:
        where = spec.doc.quoted(templates.PLACEHOLDER)
        raise SpecError(where, f"Finish the spec first: replace each {templates.PLACEHOLDER}.")
    target = (spec.declared.target or f"{module}:{name}").rpartition(":")[0]
    path = Path(target if target.endswith(".py") else f"{target.replace('.', '/')}.py")
    _create(path, skeleton(spec))
    flag += "" if spec.declared.target else f" --spec={name} --target={path}:{name}"
    return f"Wrote {path}. Write its maths, then run: layers-conform {flag}"


def _create(path: Path, source: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
    except FileExistsError:
        raise UsageError(f"{path} exists, and is left as it is. Move it to start again.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
