"""Module paths of earlier releases, which programs and pickles may still name."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "_scattering": "nets.scattering",
    "bounds.certificate": "bounds.certificates.certificate",
    "bounds.certification": "bounds.certificates.certification",
    "bounds.estimate": "bounds.estimates.estimate",
    "bounds.gradient": "bounds.estimates.gradient",
    "bounds.logistic": "bounds.estimates.logistic",
    "bounds.logistic_certificate": "bounds.certificates.logistic",
    "bounds.verification": "bounds.certificates.verification",
}


class _Importer:
    """Gives the module at its new path, and only when the old one is asked for."""

    def find_spec(self, name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and path in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = import_module(f"{__package__}.{path}")


sys.meta_path.append(_Importer())
