"""What a spec promises of its inputs beyond their pattern: other layouts, and ragged rows."""

from layers_conform.errors import Clause
from layers_conform.reading.spec import Spec


def layout_argument(spec: Spec) -> str | None:
    """Returns the argument that says where a layer's channels are, if it has one."""
    if spec.kind != "layer" or not spec.computes_on_tensors or spec.is_stand_in:
        return None
    if "data_format" in spec.options:
        return "data_format"
    axis = spec.doc.args.get("axis")
    return "axis" if axis and "axis of the channels" in _words(axis.clause) else None


def layout_clause(spec: Spec) -> Clause | None:
    """Returns the entry that gives a layer a layout, or says that it ignores Keras's setting."""
    if argument := layout_argument(spec):
        return spec.doc.args[argument].clause
    return _first_input_saying(spec, "image_data_format") if spec.kind == "layer" else None


def ragged_clause(spec: Spec) -> Clause | None:
    """Returns the entry of the first input, if that may be ragged."""
    is_score = spec.kind in ("loss", "metric")
    return None if is_score else _first_input_saying(spec, "may be ragged")


def _first_input_saying(spec: Spec, words: str) -> Clause | None:
    if not (spec.computes_on_tensors and spec.tensors) or spec.is_stand_in:
        return None
    entries = spec.doc.args if spec.kind == "function" else spec.doc.call_arguments
    clause = entries[next(iter(spec.tensors))].clause
    return clause if words in _words(clause) else None


def _words(clause: Clause) -> str:
    return " ".join(clause.text.split())
