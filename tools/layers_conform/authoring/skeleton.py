"""Source for an implementation that has everything from its spec but the maths."""

import ast
import inspect
import textwrap
from collections.abc import Iterator

from layers_conform.authoring.sync import docstring_literal
from layers_conform.reading.spec import Spec
from layers_specs._declare.kinds import parameter_names

_BASES = {"layer": "keras.Layer", "loss": "keras.losses.Loss", "metric": "keras.metrics.Metric"}
_KEYWORDS = ("name", "shape", "initializer", "trainable", "regularizer", "constraint")
_UNWRITTEN = 'raise NotImplementedError("Write the maths here.")'


def skeleton(spec: Spec) -> str:
    """Returns a module that defines `spec.name`."""
    signature = inspect.signature(spec.definition)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    parameters = str(inspect.Signature(bare))[1:-1]
    docstring = docstring_literal(spec.doc.whole.text, "    ")
    checks = [f"# TODO: raise {entry.clause.text}" for entry in spec.doc.raises]
    if spec.kind == "function":
        body = textwrap.indent("\n".join([*checks, _UNWRITTEN]), "    ")
        return f"def {spec.name}({parameters}):\n{docstring}\n{body}\n"

    setup = ["super().__init__(**kwargs)", *checks, *(f"self.{n} = {n}" for n in spec.options)]
    if spec.mask and spec.kind == "layer":
        setup.append("self.supports_masking = True")
    if spec.has_noise:
        seed = "seed" if "seed" in spec.options else ""
        setup.append(f"self.seed_generator = keras.random.SeedGenerator({seed})")
    methods = {f"__init__({', '.join(filter(None, ['self', parameters, '**kwargs']))})": setup}
    if spec.kind == "layer":
        methods |= _layer_methods(spec)
    elif spec.kind == "loss":
        methods["call(self, y_true, y_pred)"] = [_UNWRITTEN]
    else:
        methods["update_state(self, y_true, y_pred, sample_weight=None)"] = [_UNWRITTEN]
        methods["result(self)"] = [_UNWRITTEN]
    config = [f'    "{name}": self.{name},' for name in spec.options]
    methods["get_config(self)"] = ["return {", "    **super().get_config(),", *config, "}"]
    members = "\n\n".join(
        textwrap.indent(f"def {head}:\n" + textwrap.indent("\n".join(lines), "    "), "    ")
        for head, lines in methods.items()
    )
    return (
        "import keras\n\n\n@keras.saving.register_keras_serializable()\n"
        f"class {spec.name}({_BASES[spec.kind]}):\n{docstring}\n\n{members}\n"
    )


def _layer_methods(spec: Spec) -> dict[str, list[str]]:
    methods = {}
    if "weights" in vars(spec.definition):
        source = ast.parse(textwrap.dedent(inspect.getsource(spec.definition.weights))).body[0]
        assert isinstance(source, ast.FunctionDef)
        build = [ast.unparse(ast.fix_missing_locations(s)) for s in _as_build(source.body)]
        head = f"build(self, {source.args.args[1].arg})"
        methods[head] = "\n".join(build or ["pass"]).splitlines()
        used = {n.id for n in ast.walk(ast.parse("\n".join(build))) if isinstance(n, ast.Name)}
        if borrowed := sorted(used & set(spec.definition.weights.__globals__)):
            methods[head].insert(0, f"# TODO: write your own {', '.join(borrowed)}.")
    arguments = [_call_argument(spec, name) for name in spec.doc.call_arguments]
    reference_takes = parameter_names(spec.definition.call) if spec.has_reference else ()
    if "training" not in spec.doc.call_arguments and (
        spec.has_noise or "training" in reference_takes
    ):
        arguments.append("training=None")
    arguments.sort(key=lambda argument: "=" in argument)
    methods[f"call(self, {', '.join(arguments)})"] = [_UNWRITTEN]
    return methods


def _call_argument(spec: Spec, name: str) -> str:
    if (option := spec.call_options.get(name)) is not None:
        return name if option.default is option.empty else f"{name}={option.default!r}"
    return name if name in spec.tensors and not spec.is_optional(name) else f"{name}=None"


def _as_build(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Rewrites the spec's `weights`, so that each `Weight(...)` becomes `self.add_weight(...)`."""
    for statement in statements:
        if isinstance(statement, ast.If | ast.For):
            statement.body = [*_as_build(statement.body)] or [ast.Pass()]
            statement.orelse = [*_as_build(statement.orelse)]
            yield statement
        elif created := [*_creations(statement)]:
            yield from created
        elif isinstance(statement, ast.Return):
            if statement.col_offset > 4:  # An early return.
                yield ast.Return(None)
        elif ast.unparse(statement).partition(" = ")[2] != "[]":
            yield statement


def _creations(node: ast.AST) -> Iterator[ast.stmt]:
    """Yields a statement for each `Weight(...)` in `node`, under the same conditions and loops."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Weight":
        yield _add_weight(node)
    elif isinstance(node, ast.IfExp):
        body, otherwise = [*_creations(node.body)], [*_creations(node.orelse)]
        if body or otherwise:
            yield ast.If(node.test, body or [ast.Pass()], otherwise)
    elif isinstance(node, ast.ListComp | ast.GeneratorExp):
        if body := [*_creations(node.elt)]:
            for loop in reversed(node.generators):
                for condition in reversed(loop.ifs):
                    body = [ast.If(condition, body, [])]
                body = [ast.For(loop.target, loop.iter, body, [])]
            yield from body
    else:
        for child in ast.iter_child_nodes(node):
            yield from _creations(child)


def _add_weight(call: ast.Call) -> ast.stmt:
    given = dict(zip(("name", "shape", "initializer"), call.args, strict=False))
    given |= {str(each.arg): each.value for each in call.keywords if each.arg in _KEYWORDS}
    text = {name: ast.unparse(value) for name, value in given.items()}
    if not isinstance(getattr(given["initializer"], "value", None), str) and not text[
        "initializer"
    ].endswith("initializer"):
        text["initializer"] = f"keras.initializers.Constant({text['initializer']})"
    name = getattr(given["name"], "value", None)
    attribute = f"self.{name} = " if isinstance(name, str) and name.isidentifier() else ""
    arguments = ", ".join(f"{key}={value}" for key, value in text.items())
    return ast.parse(f"{attribute}self.add_weight({arguments})").body[0]
