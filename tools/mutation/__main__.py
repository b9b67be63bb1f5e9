"""Mutates the five core families and the code that their kernels share, and judges each.

Only conformance judges. A survivor that cannot change behaviour goes into equivalent.toml, with the
reason. The run fails if it catches less than 95% of the rest.
"""

import collections
import dataclasses
import hashlib
import itertools
import os
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from absl import app, flags

from layers_conform.reading.catalogue import load_specs
from mutation import baselines
from mutation.judging import LIBRARY, first_failure, in_children, preload
from mutation.mutants import Mutant, mutants_of

_REQUIRED_SHARE = 0.95


@dataclasses.dataclass(frozen=True)
class Family:
    """Some source files, as globs under the library, and the specs that they implement."""

    files: tuple[str, ...]
    specs: tuple[str, ...]


_TENSORFLOW = "_backends/tensorflow"  # The mutants are judged on it.
FAMILIES = {
    "normalization": Family(
        (
            *(f"normalization/{n}.py" for n in ("layer_normalization", "_axes", "_standardize")),
            f"{_TENSORFLOW}/layer_norm.py",
        ),
        ("layer_norm", "LayerNorm", "rms_norm"),
    ),
    "tuned_kernels": Family(
        (f"{_TENSORFLOW}/blockwise.py", f"{_TENSORFLOW}/derived.py"),
        ("layer_norm", "discretized_mix_logistic_loss", "chunked_cross_entropy"),
    ),
    "convolution": Family(
        (
            *(f"convolution/{name}.py" for name in ("block", "conv")),
            *(f"_core/{name}.py" for name in ("decoding", "options", "templates", "windows")),
            "normalization/templates.py",
            f"{_TENSORFLOW}/convolution.py",
        ),
        ("Conv", "ConvBlock"),
    ),
    "shake_shake": Family(
        ("regularization/shake_shake.py", "_core/seeds.py"), ("ShakeShake", "sample_discretized*")
    ),
    "logistic": Family(
        ("losses/*logistic_*.py", "losses/_weighting.py", f"{_TENSORFLOW}/logistic.py"),
        ("*ogistic*", "BitsPerDim"),
    ),
    "recomputation": Family(
        (
            *(f"memory/{name}.py" for name in ("function", "wrapper")),
            *(
                f"{_TENSORFLOW}/recomputation/{name}.py"
                for name in ("activity", "gradients", "recording", "state")
            ),
        ),
        ("recompute_grad", "Recompute"),
    ),
}

_FAMILIES = flags.DEFINE_list("families", list(FAMILIES), "The families to mutate.")
_SAMPLE = flags.DEFINE_float("sample", 1.0, "The share of the mutants to judge.", 0, 1)
_SEED = flags.DEFINE_integer("seed", 0, "Chooses the sample.")
_ONLY = flags.DEFINE_list("only", [], "Judge just the mutants with these identities.")
_CHECKS = flags.DEFINE_list("checks", [], "Use only these checks, for a quick first look.")
_UNREACHED = flags.DEFINE_bool("unreached", False, "List the statements that no check runs.")
_JOBS = flags.DEFINE_integer("jobs", os.cpu_count() or 1, "Mutants to judge at once.", 1)


def _is_sampled(mutant: Mutant) -> bool:
    """Decides by hash, so that a sample keeps its members when other code changes."""
    if _ONLY.value:
        return mutant.identity in _ONLY.value
    digest = hashlib.sha256(f"{_SEED.value} {mutant.identity}".encode()).digest()
    return bool(int.from_bytes(digest[:4]) < _SAMPLE.value * 2**32)


def _baselines(families: Iterable[str]) -> dict[str, list[baselines.Baseline]]:
    """Returns those of each family. A spec that serves two is run once."""
    specs = {name: list(load_specs(None, FAMILIES[name].specs)) for name in families}
    distinct = list(dict.fromkeys(itertools.chain(*specs.values())))
    calls = [(baselines.of_spec, spec, tuple(_CHECKS.value)) for spec in distinct]
    found = {distinct[index]: value for index, value in in_children(calls, _JOBS.value)}
    if crashed := [spec for spec, value in found.items() if value is None]:
        raise RuntimeError(f"The checks of {crashed} crash without any mutation.")
    return {name: [each for spec in specs[name] for each in found[spec]] for name in specs}


def _judged(
    mutants: Sequence[Mutant], known: list[baselines.Baseline]
) -> Iterator[tuple[Mutant, str | None]]:
    """Yields each mutant with what caught it. A crash or a hang counts, as it would in a run."""
    limit = 60 + 5 * sum(each.seconds for each in known)
    calls = [(first_failure, mutant, baselines.reaching(mutant, known)) for mutant in mutants]
    for index, catcher in in_children(calls, _JOBS.value, limit, lost="a crash or a hang"):
        yield mutants[index], catcher


def _mutants(family: str) -> list[Mutant]:
    paths = [path for glob in FAMILIES[family].files for path in sorted(LIBRARY.glob(glob))]
    return [mutant for path in paths for mutant in mutants_of(path)]


def _print_unreached() -> None:
    for name, known in _baselines(_FAMILIES.value).items():
        missed = [mutant for mutant in _mutants(name) if not baselines.reaching(mutant, known)]
        places = collections.Counter(f"{each.path}:{each.statement.start}" for each in missed)
        for place, count in places.items():
            print(f"{place}: {count} mutants")


def main(_: list[str]) -> int:
    equivalent = tomllib.loads(Path(__file__).with_name("equivalent.toml").read_text("utf-8"))
    preload()
    if _UNREACHED.value:
        _print_unreached()
        return 0
    counts: dict[str, collections.Counter[str]] = {}
    judged: dict[str, list[Mutant]] = {}
    for name in _FAMILIES.value:
        sample = [*filter(_is_sampled, mutants := _mutants(name))]
        judged[name] = [mutant for mutant in sample if mutant.identity not in equivalent]
        counts[name] = collections.Counter(
            mutants=len(mutants), sampled=len(sample), equivalent=len(sample) - len(judged[name])
        )
    for name, known in _baselines(filter(judged.get, judged)).items():
        for mutant, catcher in _judged(judged[name], known):
            counts[name]["caught" if catcher else "survived"] += 1
            where = f"{mutant.identity} {mutant.path}:{mutant.line}"
            if catcher:
                print(f"caught   {where} by {catcher}", flush=True)
            else:
                print(f"SURVIVED {where}\n  - {mutant.before}\n  + {mutant.after}", flush=True)

    total = sum(counts.values(), collections.Counter[str]())
    columns = ("mutants", "sampled", "equivalent", "caught", "survived")
    print(f"\n| family | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, count in {**counts, "all": total}.items():
        print(f"| {name} | {' | '.join(str(count[column]) for column in columns)} |")
    share = total["caught"] / max(total["caught"] + total["survived"], 1)
    print(f"\nConformance caught {share:.1%} of the mutants that change behaviour.")
    return int(share < _REQUIRED_SHARE)


if __name__ == "__main__":
    app.run(main)
