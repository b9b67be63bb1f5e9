"""What the command does once its flags are parsed."""

import contextlib
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from layers_conform.authoring.scaffold import scaffold
from layers_conform.authoring.sync import sync
from layers_conform.checks import CHECKS
from layers_conform.errors import UsageError, suggest
from layers_conform.reading.catalogue import load_specs
from layers_conform.reports import data, page, terminal
from layers_conform.reports.text import Report, inert
from layers_conform.results import Result, exit_code
from layers_conform.runner.request import Request
from layers_conform.runner.workers import Workers

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": data.render_json,
    "junit": data.render_junit,
    "html": page.render,
}
_INTERRUPTED = 130


def dispatch(words: list[str], flags: Any) -> int:
    """Runs the subcommand in `words`, and returns the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.append(os.getcwd())  # So that --target=module:name finds a module here.
    try:
        if flags.check and words != ["sync"]:
            raise UsageError("--check goes with sync. To select checks, use --checks.")
        match words:
            case []:
                return _judge(flags)
            case ["sync"]:
                return _sync(flags)
            case ["new", name]:
                print(scaffold(name, flags.spec_path))
                return 0
            case ["new", *_]:
                raise UsageError("`new` takes one name, as in: layers-conform new MyLayer")
        raise UsageError(
            f"Unexpected {' '.join(words)!r}. Select specs with --spec=NAME, or give a command. "
            + suggest(words[0], ["sync", "new"])
        )
    except UsageError as error:
        print(f"layers-conform: {inert(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nlayers-conform: interrupted.", file=sys.stderr)
        return _INTERRUPTED


def _judge(flags: Any) -> int:
    for name in ("spec", "checks", "target", "reference", "spec_path", "device", *_RENDERERS):
        if flags[name].present and not flags[name].value:
            raise UsageError(f"--{name} is empty. Give it a value, or leave it out.")
    paths = {name: _writable(name, flags[name].value) for name in _RENDERERS if flags[name].value}
    request = Request(
        spec=tuple(flags.spec),
        checks=tuple(flags.checks),
        target=flags.target,
        spec_path=flags.spec_path,
        inputs=flags.inputs,
        arguments=flags.arguments,
        profile=flags.profile or "",
        seed=flags.seed,
        device=flags.device,
        timeout=flags.timeout,
        framework=flags.framework,
        reference=flags.reference,
        forward_only=flags.forward_only,
    )
    start, workers = time.monotonic(), Workers(request, flags.jobs)
    results: list[Result] = []
    for result in workers.results():
        results.append(result)
        terminal.show_progress(result, len(results), len(workers.plan))
    results.sort(key=lambda result: workers.plan.index((result.spec, result.check)))
    checks = [check for check in CHECKS if any(result.check == check for result in results)]
    report = Report(
        results,
        checks,
        flags.seed,
        request.profile,
        time.monotonic() - start,
        flags.device,
        workers.left_out,
    )
    print(f"\n{terminal.render(report)}", flush=True)
    for name, path in paths.items():
        path.write_text(_RENDERERS[name](report), encoding="utf-8")
    if (code := exit_code(results)) == 2:
        raise UsageError("Every check was skipped, so nothing was shown to conform.")
    return code


def _writable(flag: str, value: str) -> Path:
    """Finds out before the run, not after it, that a report cannot be written."""
    path = Path(value).expanduser()
    try:
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise PermissionError("permission denied")
    except OSError as error:
        raise UsageError(f"Cannot write --{flag}={value}: {error}. Name another file.") from None
    return path


def _sync(flags: Any) -> int:
    if flags.target:
        raise UsageError("sync writes only to a spec's own `target`. Leave out --target.")
    with _without_start_up_noise():
        chosen = load_specs(flags.spec_path, flags.spec).values()
        stale = sync(chosen, write=not flags.check)
    for line in stale:
        print(inert(f"{line} {'differs from its spec' if flags.check else 'updated'}"))
    if stale and flags.check:
        print("Run `layers-conform sync` to copy the docstrings of the specs.")
        return 1
    print(f"Docstrings in sync: {len(chosen)}.")
    return 0


@contextlib.contextmanager
def _without_start_up_noise() -> Iterator[None]:
    """TensorFlow's C++ writes straight to the file descriptor."""
    kept = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)
