"""Changeable sources for every recipe, and a reference store built from them with no faults."""

import gzip

from tests import grids
from tests.assets.counting import tar_bytes
from tests.crash.places import DiskStore
from tests.every_recipe import DATASETS as EVERY_RECIPE
from tests.every_recipe import with_every_recipe
from tests.helpers import Project, write_image
from tests.loaders.data import write_tars
from tests.posteriors import save_sample
from tests.scenes import write_house_tars

NAMES = (*EVERY_RECIPE, "fetched")
DERIVED = {"latents": "pets", "hashes": "pets", "kept": "pets"}
EDITIONS = 5


class Sources:
    """Each source has a few editions, so builds also return to shards that `gc` has deleted."""

    def __init__(self, root):
        self.unbroken = with_every_recipe(Project(root))
        self.data = self.unbroken.data
        fetched = {"recipe": "tars", "source": f"file://{self.data}/fetched"}
        self.datasets = EVERY_RECIPE | {"fetched": fetched | {"params": {"members": ["txt"]}}}
        self.unbroken.write_catalog(**self.datasets)
        self.unbroken_files = {}
        self._versions = {}

    def project(self, name, store):
        project = Project(self.unbroken.root, store=store)
        project.catalog = project.root / f"{name}.yaml"
        project.write_catalog(**self.datasets)
        return project

    def change(self, name, edition):
        """Switch a source to `edition`, and return the version that a build should give.

        For a derived dataset, `edition` is the parent's version.
        """
        if name not in DERIVED:
            getattr(self, f"_{name}")(self.data / name, edition)
        if (name, edition) not in self._versions:
            if name in DERIVED:
                assert self.unbroken.run("tag", f"{DERIVED[name]}@{edition}", "latest").status == 0
            self._versions[name, edition] = self.unbroken.build(name)["version"]
            self.unbroken_files = DiskStore(self.unbroken.store).files()
        return self._versions[name, edition]

    def _pets(self, folder, edition):
        for name in ("cat/001.jpg", "dog/003.jpg"):
            write_image(folder / name, seed=[edition, name[0] == "c"])

    def _web(self, folder, edition):
        """The tar is compressed, so the store keeps a copy and older releases stay readable."""
        plain = write_tars(self.data / "plain", [2], prefix=f"edition{edition}-") / "0.tar"
        (folder / "2.tar").write_bytes(gzip.compress(plain.read_bytes(), mtime=0))

    def _words(self, folder, edition):
        folder.mkdir(exist_ok=True)
        for number in range(2):
            (folder / f"{number:03d}.tar").write_bytes(tar_bytes(number, words=4 + edition))

    _fetched = _words

    def _houses(self, folder, edition):
        write_house_tars(folder, [1], first_seed=10 + edition)

    def _moves(self, folder, edition):
        for number in (0, 9):
            save_sample(folder / f"{number}.pt", steps=3 + edition, text=["one", "two"])

    def _ocean(self, folder, edition):
        grids.write_with_statistics(grids.ocean(9, seed=edition), folder.with_suffix(".zarr"))
