"""Runs the judge and its peers on one kernel."""

import dataclasses
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layers_conform.runner.request import Request
from layers_conform.runner.session import Session
from layers_conform.trial import Trial

KERNELS = Path(__file__).with_name("kernels")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A wrong kernel, its right twin and their plain version, by their names."""

    framework: str
    wrong: str
    right: str
    plain: str
    inputs: str
    fault: str
    arguments: str | None = None

    def session(self, name: str, **more: Any) -> Session:
        file = KERNELS / f"{self.framework}_kernels.py"
        described = {"inputs": self.inputs, "arguments": self.arguments, **more}
        request = Request(
            target=f"{file}:{name}",
            reference=f"{file}:{self.plain}",
            framework=self.framework,
            **described,
        )
        return Session(request, shrink=False)


def kernels() -> list[Kernel]:
    table = tomllib.loads((KERNELS / "kernels.toml").read_text("utf-8"))
    return [Kernel(**entry) for entry in table["kernel"]]


def _failures(session: Session) -> dict[str, str]:
    results = (session.run(*task) for task in session.plan())
    return {r.check: f"{r.message} {r.case}" for r in results if r.status == "failed"}


def _objects(peer: Callable[[Trial], bool], session: Session) -> bool:
    """Whether a peer's check fails. A crash is a failure too."""
    name, check = session.plan()[0]
    with session.trial(name, check) as trial:
        try:
            return not peer(trial)
        except Exception:
            return True


def judge_the_wrong_one(kernel: Kernel) -> dict[str, Any]:
    from evidence import peers  # Only the children need PyTorch.

    wrong, right = kernel.session(kernel.wrong), kernel.session(kernel.right)
    found: dict[str, Any] = {"judge": [*_failures(wrong)]}
    for peer in (peers.allclose, peers.gradcheck):
        is_alarm = _objects(peer, right)
        found[peer.__name__] = _objects(peer, wrong) and not is_alarm
        found[f"{peer.__name__}'s false alarm"] = is_alarm
    return found


def judge_the_right_one(kernel: Kernel, seed: int) -> dict[str, str]:
    return _failures(kernel.session(kernel.right, seed=seed))
