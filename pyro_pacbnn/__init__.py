"""Bayesian neural networks on Pyro, with proven PAC-Bayes risk certificates.

The names in `__init__.pyi` are imported on first use, because importing torch takes seconds.
"""

import ast
from pathlib import Path
from typing import Any

__version__ = "0.8.1"

_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{name}" if _HOMES[name] == __name__ else _HOMES[name]
    found = __import__(module, fromlist=[name])
    return found if _HOMES[name] == __name__ else getattr(found, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
