"""A scheduled dataset, and datasets that are made from it."""

from tests.assets.building.test_derived import RECIPE

PETS = {"recipe": "images", "source": "data/{split}", "params": {"max_count": 4}}


def set_family(project, parents=None, **keys):
    """`parents` gives the parent of each derived dataset. One fails while `break-NAME` exists."""
    breakable = RECIPE + (
        "\n    def check(self, tables):"
        "\n        assert not (self.base / f'break-{type(self).__name__}').exists(), 'broken'"
        "\n        return ()\n"
    )
    parents = parents or {}
    classes = "".join(f"\nclass {name}(Keys): pass" for name in parents)
    (project.root / "copier.py").write_text(breakable + classes)
    entries = {name: {"recipe": f"copier:{name}", "from": of} for name, of in parents.items()}
    entries["pets"] = PETS | {"schedule": "* * * * *"} | keys
    inline = {"engine": {"kind": "inline"}}
    project.write_catalog(**{name: entry | inline for name, entry in entries.items()})
    return project


def fingerprints(project, name):
    return {shard.id: shard.fingerprint for shard in project.release(name).split("train").shards}
