"""What a user asks the judge to do."""

import dataclasses
import shlex
from typing import Any

from layers_conform.results import DEFAULT_DEVICE, DEFAULT_TIMEOUT

PROFILES = ("quick", "full")


@dataclasses.dataclass(frozen=True)
class Request:
    """What to judge and how. The fields are the command's flags."""

    spec: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    target: Any = None
    spec_path: str | None = None
    inputs: str | None = None
    arguments: str | None = None
    profile: str = ""
    seed: int = 0
    device: str = DEFAULT_DEVICE
    timeout: float = DEFAULT_TIMEOUT
    framework: str | None = None
    reference: Any = None
    forward_only: bool = False

    def __post_init__(self) -> None:
        if not self.profile:  # Someone who judges their own code wants the whole answer.
            is_library = self.target is None and self.spec_path is None
            object.__setattr__(self, "profile", "quick" if is_library else "full")

    @property
    def has_no_spec(self) -> bool:
        return self.target is not None and not self.spec and not self.spec_path

    @property
    def can_be_typed(self) -> bool:
        return all(isinstance(each, str | None) for each in (self.target, self.reference))

    def command(self, spec: str, check: str) -> str:
        """The command that repeats one check."""
        flags = {
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)},
            "spec": None if self.has_no_spec else spec,
            "checks": check,
            "forward_only": "true" if self.forward_only else None,
            "device": None if self.device == DEFAULT_DEVICE else self.device,
            "timeout": None if self.timeout == DEFAULT_TIMEOUT else f"{self.timeout:g}",
        }
        given = [f"--{name}={shlex.quote(str(v))}" for name, v in flags.items() if v is not None]
        return " ".join(["layers-conform", *given])
