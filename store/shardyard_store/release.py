"""From a REF (`NAME`, `NAME@VERSION` or `NAME@TAG`) to the release that it names."""

import os
from dataclasses import dataclass

from shardyard_store.errors import StoreError, UsageError, nearest_hint
from shardyard_store.locate import find_store
from shardyard_store.manifest import Manifest, Split
from shardyard_store.store import Store, StoredDataset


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


def open_release(ref: str, store: str | os.PathLike[str] | None = None) -> Release:
    """Resolve `ref` in `store`, else in `SHARDYARD_STORE`, else in the catalog's store."""
    name, at, pin = ref.partition("@")
    opened = Store(find_store(store))
    dataset = opened.dataset(name)
    if not opened.exists:
        raise StoreError(f"There is no store at {opened}. Run `shardyard build {name}` first.")
    if name not in (names := opened.dataset_names()):
        raise UsageError(
            f"The store {opened} has no dataset '{name}'. {nearest_hint(name, names)} "
            f"If it is new, run `shardyard build {name}`. To read a folder in place, "
            f"write it with a slash: './{name}'."
        )
    version = _resolve(dataset, pin if at else "latest")
    manifest = dataset.manifest(version)
    if manifest is None:
        raise StoreError(
            f"The manifest of {name}@{version} is gone from {opened}. "
            f"Run `shardyard build {name}`, or pin another version."
        )
    return Release(dataset, manifest)


def _resolve(dataset: StoredDataset, pin: str) -> str:
    name = dataset.name
    pointers = dataset.pointers.read()
    if pin == "latest":
        if pointers.latest is None:
            raise StoreError(f"'{name}' has no release yet. Run `shardyard build {name}`.")
        return pointers.latest
    if pin in pointers.tags:
        return pointers.tags[pin]
    versions = dataset.versions()
    matches = [version for version in versions if pin and version.startswith(pin)]
    if len(matches) > 1:
        raise UsageError(f"{name}@{pin} is ambiguous: write one of {', '.join(matches)}.")
    if not matches:
        hint = nearest_hint(pin, ["latest", *pointers.tags, *versions])
        raise UsageError(f"'{name}' has no version or tag '{pin}'. {hint}")
    return matches[0]
