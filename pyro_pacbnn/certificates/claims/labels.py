"""Labels and numbers as a user's own code gets them.

A text is simply unequal to a number or to a slip of the pen, and so is a plain tensor to a Series.
A failure that is written that way would never occur, and so look proven. These types make the
comparison that was meant, or refuse it.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.rates import Scope
from pyro_pacbnn.errors import CertificateError

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OPERATIONS = ("and", "or", "xor", "add", "sub", "mul", "truediv")


class Numbers(Tensor):
    """A tensor that combines with arrays and Series, and refuses to be compared with a text."""

    refusal: ClassVar[str] = "a claim compares numbers with the text {!r}"
    __pandas_priority__ = 5000  # Above a DataFrame's, so that pandas leaves each operation to it.

    def __array_wrap__(self, array: Any, *_: object) -> Tensor:
        """What a function of NumPy makes of it is of this type again."""
        return torch.from_numpy(np.array(array)).as_subclass(type(self))

    def _as_operand(self, other: Any) -> Any:
        if not isinstance(other, str | list | np.ndarray | pd.Series):
            return other
        values = np.array(other)
        if values.dtype.kind in "biuf":
            return torch.from_numpy(values)
        entries = values.ravel().tolist()
        for entry in entries:
            if isinstance(entry, str):
                raise CertificateError(self.refusal.format(entry))
        return torch.from_numpy(np.array(entries)).view(values.shape)


def _with_any_operand(name: str) -> Callable[[Numbers, Any], Tensor]:
    def operation(self: Numbers, other: Any) -> Tensor:
        return getattr(Tensor, name)(self, self._as_operand(other))

    return operation


for _name in (*_COMPARISONS, *(side + name for name in _OPERATIONS for side in ("", "r", "i"))):
    setattr(Numbers, f"__{_name}__", _with_any_operand(f"__{_name}__"))


class TextLabels(np.ndarray):
    """Texts that refuse to be compared with anything that is no label."""

    scope: Scope

    def __array_finalize__(self, source: Any) -> None:
        self.scope = getattr(source, "scope", None)  # type: ignore[assignment]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.isin and args[0] is self and len(args) > 1:
            for label in args[1]:
                self._require_label(label)
        return super().__array_function__(function, types, args, kwargs)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        values = np.asarray(other)
        # A column of texts may hold anything, but one of numbers holds no label.
        if values.ndim == 0 or values.dtype.kind in "biuf":
            self._require_label(values.ravel()[:1].tolist()[0])
        texts = values.astype(object)
        texts[pd.isna(values)] = None  # pandas' own mark of a gap is neither equal nor unequal.
        are_equal = np.asarray(self) == texts
        return torch.as_tensor(are_equal).as_subclass(Numbers)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return ~self.__eq__(other)

    def _require_label(self, value: object) -> None:
        of_the_rows = self.scope.split.labels
        if value in self.scope.classes or (of_the_rows is not None and value in of_the_rows):
            return
        raise CertificateError(
            f"a claim compares labels with {value!r}, but the classes are "
            f"{self.scope.listed_classes}"
        )
