"""From stored JSON values back to a dataclass."""

from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from pyro_pacbnn.errors import StorageError

T = TypeVar("T")


def from_stored(kind: type[T], content: Any, what: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise StorageError(
            f"{what} is damaged ({'.'.join(map(str, first['loc']))}: {first['msg']}). Restore it "
            "from a copy, or run again."
        ) from error
