"""Resolving a REF (`NAME`, `NAME@VERSION` or `NAME@TAG`) to the release that it names."""

import os
import re
from dataclasses import dataclass

from shardyard_store.errors import StoreError, UsageError, nearest_hint
from shardyard_store.io.locate import find_store
from shardyard_store.releases.manifest import VERSION_LENGTH, Manifest, Split
from shardyard_store.releases.store import Store, StoredDataset


@dataclass(frozen=True)
class Release:
    dataset: StoredDataset
    manifest: Manifest

    @property
    def ref(self) -> str:
        """The REF that pins this release."""
        return f"{self.dataset.name}@{self.manifest.version}"

    def split(self, name: str) -> Split:
        if name not in self.manifest.splits:
            hint = nearest_hint(name, self.manifest.splits)
            raise UsageError(f"{self.ref} has no split '{name}'. {hint}")
        return self.manifest.splits[name]


def wrong_class_error(ref: str, recipe: str, wanted: str) -> UsageError:
    """The error for a release that a dataset class cannot read, since it holds no `wanted`."""
    return UsageError(
        f"{ref} was made by the recipe '{recipe}', and holds no {wanted}. "
        "Read it with the dataset class of that recipe."
    )


def open_release(ref: str, store: str | os.PathLike[str] | None = None) -> Release:
    """Resolve `ref` in `store`, else in `SHARDYARD_STORE`, else in the catalog's store."""
    name, at, pin = ref.partition("@")
    dataset = open_dataset(name, store)
    return read_release(dataset, resolve(dataset, pin if at else "latest"))


def open_dataset(name: str, store: str | os.PathLike[str] | None = None) -> StoredDataset:
    slash = f" To read the folder in place, write it with a slash: './{name}'."
    in_place = slash if os.path.exists(name) else ""
    try:
        opened = Store(find_store(store))
    except UsageError as error:
        raise UsageError(f"{error}{in_place}") from None
    dataset = opened.dataset(name)
    if not opened.exists:
        raise StoreError(
            f"There is no store at {opened}. Run `shardyard build {name}` first.{in_place}"
        )
    if opened.folder.size(dataset.pointers.entry(1)) is not None:
        return dataset  # this avoids a listing, which a reader may not be permitted
    names = opened.dataset_names() if opened.folder.listable else []
    if name not in names:
        hint = f"{nearest_hint(name, names)} " if opened.folder.listable else ""
        raise UsageError(
            f"The store {opened} has no dataset '{name}'. {hint}"
            f"If it is new, run `shardyard build {name}`.{in_place}"
        )
    return dataset


def read_release(dataset: StoredDataset, version: str) -> Release:
    if (manifest := dataset.manifest(version)) is None:
        raise gone_error(dataset, version)
    return Release(dataset, manifest)


def gone_error(dataset: StoredDataset, version: str) -> StoreError:
    return StoreError(
        f"The manifest of {dataset.name}@{version} is gone from {dataset.folder}: the release was "
        f"collected by `shardyard gc`, or deleted. Use a version that `shardyard status` lists, "
        f"or run `shardyard build {dataset.name}` on the source as it was. A tag keeps a release."
    )


def resolve(dataset: StoredDataset, pin: str) -> str:
    """Return the version that `pin`, the part of a REF after `@`, names. It may be collected."""
    name = dataset.name
    pointers = dataset.pointers.read()
    if pin == "latest":
        if pointers.latest is None:
            raise StoreError(f"'{name}' has no release yet. Run `shardyard build {name}`.")
        return pointers.latest
    if pin in pointers.tags:
        return pointers.tags[pin]
    is_prefix = bool(re.fullmatch(r"[0-9a-f]+", pin))
    is_full_version = is_prefix and len(pin) == VERSION_LENGTH
    if is_full_version and dataset.folder.size(dataset.manifest_file(pin)) is not None:
        return pin
    versions = dataset.versions()
    matches = [version for version in versions if is_prefix and version.startswith(pin)]
    if is_prefix and not matches:
        matches = sorted(each for each in dataset.pointers.versions() if each.startswith(pin))
    if len(matches) > 1:
        raise UsageError(f"{name}@{pin} is ambiguous: write one of {', '.join(matches)}.")
    if not matches:
        hint = nearest_hint(pin, ["latest", *pointers.tags, *versions])
        raise UsageError(f"'{name}' has no version or tag '{pin}'. {hint}")
    return matches[0]
