"""Errors that a user is meant to read. Each message names the cause and, where known, the fix."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fetchml_ray.model.states import is_sweep

KeyPath = tuple[str | int, ...]


class FetchError(Exception):
    """Base of every error that is shown without a traceback."""


class Refused(FetchError):
    """The request cannot be met as asked, and nothing was changed."""


class NotFound(Refused):
    """No job, file or node goes by that name."""


class Unauthorized(Refused):
    """The token or ticket is unknown, or no longer works."""


class Forbidden(Refused):
    """This user may not do that."""


class Invalid(Refused):
    """Keys or values that do not fit a model. Readers of files add line numbers."""

    def __init__(self, problems: list[tuple[KeyPath, str]]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(describe(path, problem) for path, problem in self.problems)


class JobFailed(FetchError):
    """A function's job did not return. The message has the remote traceback, if there is one."""


class Unreachable(FetchError):
    """The driver did not answer."""


class TryAgain(Unreachable):
    """The driver is recovering from a failed write to its ledger, and has stored nothing."""


class StorageError(FetchError, OSError):
    """Object storage failed or refused. That is no fault of a job or a node, so work waits for it."""


class BuildFailed(FetchError):
    """Something that the job needs could not be made. The message ends with the tool's own words."""


class BuildKilled(BuildFailed):
    """The tool was killed. That says nothing about the job, so the build is worth another try."""


def describe(path: KeyPath, problem: str) -> str:
    return f"{'.'.join(map(str, path))}: {problem}" if path else problem


def missing_extra(package: str, extra: str) -> Refused:
    return Refused(f"this needs {package}; install it with: pip install 'fetchml-ray[{extra}]'")


def import_extra(package: str, extra: str) -> Any:
    """Imports an optional package, or raises Refused with how to install it."""
    try:
        return import_module(package)
    except ImportError:
        raise missing_extra(package, extra) from None


def require_whole_package() -> None:
    """Raises Refused if only the client is installed, without Ray."""
    if not find_spec("ray"):
        raise Refused(
            "only the client is installed here, and this needs a cluster's own parts; use another "
            "machine's cluster with `fetchml login`, or install fetchml-ray in a new virtual environment"
        )


def unknown(id: str, sweep: bool = False) -> NotFound:
    if sweep or is_sweep(id):
        return NotFound(f"there is no sweep {id!r:.80}; `fetchml ls --sweeps` lists them")
    return NotFound(f"there is no job {id!r:.80}; `fetchml ls` lists them")
