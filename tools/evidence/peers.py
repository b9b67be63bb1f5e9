"""The checks that a kernel's author usually runs."""

from typing import Any

import numpy as np
import torch

from layers_conform.cases.case import Case
from layers_conform.cases.drawing import another_batch, cases
from layers_conform.cases.precision import FLOAT64
from layers_conform.cases.search import Search
from layers_conform.trial import Trial

_TRIALS = 5
_TOLERANCE = 1e-4
_ALLCLOSE_SIZE = 16
_GRADCHECK_SIZE = 4


def _case(trial: Trial, size: int) -> Case:
    """A case at inference, with `size` entries on every named axis."""
    dimensions = trial.spec.dimensions.items()
    rules = {name: (size,) if dimension.variadic else size for name, dimension in dimensions}
    strategy = cases(trial.spec, rules | {"training": False, "mask": None}, seed=0)
    return Search(strategy, seed=0, size=1).varied(1, lambda _: True)[0]


def allclose(trial: Trial) -> bool:
    """Whether its float32 outputs are close to its plain version's, on five random inputs."""
    case, framework = _case(trial, _ALLCLOSE_SIZE), trial.framework
    plain = framework.subject(framework, trial.spec.plain_version, case).build().load()
    target = trial.loaded(case)
    for step in range(_TRIALS):
        inputs = another_batch(case, step).inputs
        pairs = zip(target.run(inputs, None).outputs, plain.run(inputs, None).outputs, strict=True)
        if not all(np.allclose(*pair, rtol=_TOLERANCE, atol=_TOLERANCE) for pair in pairs):
            return False
    return True


def gradcheck(trial: Trial) -> bool:
    """`torch.autograd.gradcheck` with its defaults, in float64, for the inputs and the weights."""
    case = _case(trial, _GRADCHECK_SIZE)
    subject, keys = trial.loaded(case, FLOAT64), case.keys("float", "weight")
    if trial.framework.name != "torch":
        sources = [torch.tensor(case.values[key], requires_grad=True) for key in keys]
        function = _bridged(subject, keys)
        return bool(torch.autograd.gradcheck(function, sources, raise_exception=False))
    tensors = subject.tensors()
    sources = [source.requires_grad_() for source in subject.sources(tensors).values()]

    def outputs(*given: Any) -> tuple[Any, ...]:
        inputs = tensors | dict(zip(case.keys("float"), given, strict=False))
        return tuple(subject.apply(inputs, training=False)[0])

    return bool(torch.autograd.gradcheck(outputs, sources, raise_exception=False))


def _bridged(subject: Any, keys: list[str]) -> Any:
    """Another framework's target as a function that PyTorch can differentiate."""
    case = subject.case

    def run(sources: Any, cotangents: Any) -> Any:
        arrays = [source.detach().numpy() for source in sources]
        subject.case = case.with_values(dict(zip(keys, arrays, strict=True)))
        return subject.load().run(subject.case.inputs, cotangents)

    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *sources: Any) -> Any:
            ctx.save_for_backward(*sources)
            return tuple(map(torch.tensor, run(sources, None).outputs))

        @staticmethod
        def backward(ctx: Any, *incoming: Any) -> Any:
            seen = run(ctx.saved_tensors, [each.numpy() for each in incoming])
            return tuple(torch.tensor(seen.gradients[key]) for key in keys)

    return Bridge.apply
