"""The JSON documents of a store, and the format version that each one carries."""

import io
import json
from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.io.folder import Folder
from shardyard_store.io.nesting import parse_json

FORMAT = 2
"""The newest format. A document states the oldest format that can express it."""

STORED = "stored"
"""pydantic's validation context for a value that is read from a store."""


class Frozen(BaseModel):
    """An immutable pydantic model."""

    model_config = ConfigDict(frozen=True)


class Document(Frozen):
    """One JSON file of a store."""

    sealed: ClassVar[bool] = False
    """Whether the file carries a checksum. Set it where nothing else would reveal corruption.

    From format 2 on, every document has one.
    """
    omitted_if_empty: ClassVar[tuple[str, ...]] = ()
    """The fields that most documents of this kind do not need."""

    format: int = 1

    def to_bytes(self) -> bytes:
        absent = {name for name in self.omitted_if_empty if not getattr(self, name)}
        value = self.model_dump(mode="json", exclude=absent)
        if self.sealed or self.format > 1:
            value["checksum"] = hash_json(value)[:16]
        data = io.BytesIO()  # `json.dumps` would first list a string for each token
        data.writelines(map(str.encode, json.JSONEncoder(indent=1).iterencode(value)))
        data.write(b"\n")
        return data.getvalue()

    @classmethod
    def read(cls, folder: Folder, name: str, /, **expected: Any) -> Self | None:
        """Read and validate a document, or return None if there is no such file.

        `expected` gives the field values that the file's name implies. A remote file that arrives
        damaged is fetched again.
        """
        for _ in range(1, folder.read_attempts):
            with suppress(DamagedError):
                return cls._read_once(folder, name, expected)
        return cls._read_once(folder, name, expected)

    @classmethod
    def _read_once(cls, folder: Folder, name: str, expected: dict[str, Any]) -> Self | None:
        if (data := folder.read(name)) is None:
            return None
        document = cls.from_bytes(data, folder.where(name))
        wrong = (field for field, value in expected.items() if getattr(document, field) != value)
        mismatches = (f"its {field} does not match its file name" for field in wrong)
        if cause := document.inconsistency() or next(mismatches, ""):
            raise DamagedError(folder.where(name), cause)
        return document

    def inconsistency(self) -> str:
        """Say how the content contradicts a hash that it holds, or return an empty string."""
        return ""

    @classmethod
    def from_bytes(cls, data: bytes, where: object) -> Self:
        try:
            value = parse_json(data)
        except ValueError as error:
            raise DamagedError(where, f"it is not JSON ({error})") from error
        # Check the format first, because a newer document may have other fields.
        found = value.get("format") if isinstance(value, dict) else None
        if not isinstance(found, int):
            raise DamagedError(where, "it states no format")
        if found > FORMAT:
            raise StoreError(
                f"{where} has store format {found}, and this Shardyard knows formats up to "
                f"{FORMAT}. Upgrade Shardyard to use this store."
            )
        if (cls.sealed or found > 1) and value.pop("checksum", None) != hash_json(value)[:16]:
            raise DamagedError(where, "its checksum does not match")
        try:
            return cls.model_validate(value, context=STORED)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise DamagedError(where, f"{field}: {first['msg']}") from error


class DamagedError(StoreError):
    """A document exists, but is not what Shardyard wrote."""

    def __init__(
        self, where: object, cause: str, advice: str = "Restore it from a backup."
    ) -> None:
        super().__init__(where, cause, advice)

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.args[1]}. {self.args[2]}"
