"""The JSON documents of a store, and the format version that each one carries."""

import json
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from shardyard_store.errors import StoreError

FORMAT = 1


class Frozen(BaseModel):
    """A validated value that does not change."""

    model_config = ConfigDict(frozen=True)


class Document(Frozen):
    """One JSON file of a store."""

    format: int = FORMAT

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, where: object) -> Self:
        try:
            value = json.loads(data)
        except ValueError as error:
            raise DamagedError(where, f"it is not JSON ({error})") from error
        # The format comes first: a newer document need not fit today's fields.
        found = value.get("format") if isinstance(value, dict) else None
        if not isinstance(found, int):
            raise DamagedError(where, "it states no format")
        if found > FORMAT:
            raise StoreError(
                f"{where} has store format {found}, and this Shardyard knows formats up to "
                f"{FORMAT}. Upgrade Shardyard to use this store."
            )
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise DamagedError(where, f"{field}: {first['msg']}") from error


class DamagedError(StoreError):
    """A document is there, but is not what Shardyard wrote."""

    def __init__(self, where: object, cause: str) -> None:
        super().__init__(where, cause)

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.args[1]}. Restore it from a backup."
