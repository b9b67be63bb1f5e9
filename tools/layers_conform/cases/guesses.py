"""Other values for a constructor's options, where no rule gives one."""

import contextlib
import inspect
import re
from typing import Any

_BY_LAST_WORD = {
    "initializer": ("ones", "zeros"),
    "regularizer": ("l2", "l1"),
    "constraint": ("non_neg", "unit_norm"),
    "activation": ("tanh", "sigmoid"),
    "format": ("channels_first",),
}
_MOST_WORDS = 40


def defaults_of(constructor: Any) -> dict[str, Any]:
    """Returns each option that has a default. A class that passes all on has its parent's."""
    for each in constructor.__mro__ if inspect.isclass(constructor) else [constructor]:
        function = each.__init__ if inspect.isclass(each) else each
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if any(p.name != "self" for p in named):
            return {p.name: p.default for p in named if p.default is not p.empty}
    return {}


def guesses(constructor: Any, name: str, default: Any) -> list[Any]:
    """Returns values other than `default`, the likeliest first. Many will be refused."""
    values: list[Any]
    if isinstance(default, bool):
        values = [not default]
    elif name.rpartition("_")[2] in _BY_LAST_WORD:
        values = list(_BY_LAST_WORD[name.rpartition("_")[2]])
    elif isinstance(default, int):
        values = [default + 1 if default >= 0 else default - 1, 1, 2, 0]
    elif isinstance(default, float):
        values = [0.25, 0.75, 2 * default, default / 2]
    elif isinstance(default, tuple | list):
        others = [next(iter(guesses(constructor, name, each)), each) for each in default]
        values = [type(default)(each) for each in (others, [1], [-1])]
    elif isinstance(default, str):
        values = _quoted_words(constructor, name)
    else:
        values = [2, 0.25, (1,)] if default is None else []
    return [value for value in values if value != default]


def _quoted_words(constructor: Any, name: str) -> list[str]:
    """The strings in the docs and the source, from the first mention of `name` on."""
    text = inspect.getdoc(constructor) or ""
    for each in getattr(constructor, "__mro__", [constructor])[:2]:
        with contextlib.suppress(OSError, TypeError):  # It has no source file.
            text += inspect.getsource(each)
    before, _, after = text.partition(f"{name}:" if f"{name}:" in text else name)
    words = re.findall(r"""["']([A-Za-z]\w*)["']""", after + before)
    return list(dict.fromkeys(words))[:_MOST_WORDS]
