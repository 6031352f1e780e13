"""The two files of a saved certificate.

`certificate.safetensors` holds the function's tensors and, in its header, the certificate and the
description of its function, so one rename replaces a certificate. `certificate.json` repeats the
certificate for people and other tools.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from pyro_pacbnn._files import write_json
from pyro_pacbnn.certificates.base import CertificateBase
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.errors import CertificateError, StorageError
from pyro_pacbnn.paper.logistic_certificate import LogisticCertificate
from pyro_pacbnn.runs.folder import CERTIFICATE, FUNCTION
from pyro_pacbnn.storage.specs import Spec
from pyro_pacbnn.storage.tensor_files import read_tensors, write_tensors

FORMAT = 1


@dataclass(frozen=True)
class CertificateFiles:
    """The content of a folder.

    Attributes:
        certificate: It has no function yet.
        function: The description of its function, if it has one.
        tensors: Those of its network.
    """

    certificate: CertificateBase
    function: Spec | None
    tensors: dict[str, Tensor]

    @property
    def header(self) -> Spec:
        stated = self.certificate.to_dict()
        return {"format": FORMAT, "certificate": stated, "function": self.function}

    def write(self, folder: Path) -> None:
        header = self.header
        # Without its copy the certificate still opens, so a crash here loses nothing.
        if (folder / FUNCTION).exists():
            (folder / CERTIFICATE).unlink(missing_ok=True)
        write_tensors(folder / FUNCTION, self.tensors, header)
        write_json(folder / CERTIFICATE, header["certificate"])

    @classmethod
    def read(cls, folder: Path) -> "CertificateFiles":
        path = folder / FUNCTION
        tensors, header = read_tensors(path)
        is_ours = isinstance(header, dict) and {"certificate", "function"} <= header.keys()
        if not is_ours or header.get("format") != FORMAT:
            raise StorageError(
                f"{path} is not a certificate of format {FORMAT}. If a later release wrote it, "
                "upgrade pyro-pacbnn"
            )
        readable = folder / CERTIFICATE
        if readable.exists() and read_json(readable) != header["certificate"]:
            raise StorageError(f"{readable} has been altered: it does not match {FUNCTION}")
        return cls(certificate_from(header["certificate"], path), header["function"], tensors)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise StorageError(f"{path} is cut short or damaged: {error}") from error


def certificate_from(stored: Any, path: Path) -> CertificateBase:
    """A certificate of either class, from what its `to_dict` gave."""
    if not isinstance(stored, dict) or "bound" not in stored:
        raise StorageError(f"{path} holds no certificate")
    kind = LogisticCertificate if "radius" in stored else Certificate
    try:
        return kind.from_dict(stored)
    except CertificateError as error:
        raise StorageError(f"{path}: {error}") from error


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    """For a description that matches its checksum, and lacks an entry all the same."""
    try:
        yield
    except KeyError as error:
        raise StorageError(
            f"{path} is damaged at {error}. If a later release wrote it, upgrade pyro-pacbnn"
        ) from error
