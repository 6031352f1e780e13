"""`file.py:name` on the command line. A name read from a run folder must never get here."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from pyro_pacbnn.errors import UsageError


def is_user_code(spec: str) -> bool:
    return spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py")


def import_object(spec: str, option: str) -> Any:
    """Run the file, as `python file.py` would but not as `__main__`, and return one name."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UsageError(f"{option} needs a name after the file, as in {spec}:NAME.")
    path = Path(file).expanduser().resolve()
    module_spec = importlib.util.spec_from_file_location(f"pacbnn_user_{path.stem}", path)
    if not path.is_file() or module_spec is None or module_spec.loader is None:
        raise UsageError(f"{option}: there is no file {file}.")
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    sys.path.insert(0, str(path.parent))
    try:
        # Not through the loader, whose cache misses an edit of the same size within one second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise UsageError(f"{option}: {file} raised {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    if not hasattr(module, name):
        raise UsageError(f"{option}: {file} defines no {name!r}.")
    return getattr(module, name)


def without_folder(spec: str) -> str:
    """The spec as a run folder records it: a reminder of what to pass, with no local path."""
    if not is_user_code(spec):
        return spec
    file, _, name = spec.rpartition(":")
    return f"{Path(file).name}:{name}"


def code_checksum(spec: str) -> str:
    text = Path(spec.rpartition(":")[0]).expanduser().read_bytes()
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()
