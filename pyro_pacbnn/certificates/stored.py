"""A certificate as the plain values of certificate.json, under a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from pyro_pacbnn.errors import CertificateError


def plain(values: dict[str, Any]) -> dict[str, Any]:
    """With records as dicts, and tuples as lists."""
    return json.loads(json.dumps(values, default=asdict))


def with_checksum(values: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(values, sort_keys=True)
    return values | {"checksum": hashlib.sha256(text.encode()).hexdigest()[:16]}


def require_unedited(values: dict[str, Any], checksum: object) -> None:
    if with_checksum(values)["checksum"] != checksum:
        raise ValueError("its checksum does not match, so it has been edited")


def require_readable(stored: dict[str, Any], latest: int) -> None:
    """Refuse a later format, and a number that is none."""
    with naming_the_damage():
        is_later = stored.get("format", 1) > latest
        for name, value in stored.items():
            if value != value:
                raise ValueError(f"{name} is {value!r}")
    if is_later:
        raise CertificateError(
            f"the certificate has format {stored['format']}: upgrade pyro-pacbnn"
        )


@contextmanager
def naming_the_damage() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CertificateError(
            f"the stored certificate is damaged: {place}: {first['msg']}"
        ) from error
    except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise CertificateError(
            f"the stored certificate is damaged: {type(error).__name__} {error}"
        ) from error
