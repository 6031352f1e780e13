"""The exceptions of the package. Each message names the cause and the way out."""

__all__ = [
    "CertificateError",
    "DataError",
    "RelatedRowsError",
    "StorageError",
    "TimeOrderError",
    "TrainingError",
    "TrainingWarning",
]


class CertificateError(ValueError):
    """No valid certificate can be given, or a stored one does not check out."""


class DataError(ValueError):
    """The data cannot be read, or does not fit the network or the likelihood."""


class UnusableDataError(CertificateError, DataError):
    """Data on which no certificate can be given. Callers may catch either parent."""


class RelatedRowsError(CertificateError):
    """The rows are visibly not independent: they share subjects, are copies, or form a series."""


class TimeOrderError(CertificateError):
    """Rows in time order drift, or are too few for their memory.

    Attributes:
        periods: A DataFrame with the `start`, `end`, `rows` and measured `risk` of later periods.
    """

    periods: object


class NoisyNetworkError(CertificateError):
    """Only a certificate that draws anew for each prediction fits this network."""


class UsageError(ValueError):
    """A setting is out of range, or does not go with the data or with another setting."""


class StorageError(ValueError):
    """A stored model or checkpoint is missing, damaged, or belongs to something else."""


class TrainingError(RuntimeError):
    """Training cannot go on. The network keeps its last good state."""


class TrainingWarning(UserWarning):
    """Training went on, but the model is likely to be poor."""
