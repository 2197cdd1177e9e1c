"""Each check of a shard or release is shown to fail, by a recipe that is wrong on purpose."""

import pytest

RECIPE = """
import pyarrow as pa
from shardyard_assets.recipes.images.recipe import ImagesRecipe

class Wrong(ImagesRecipe):
    def build(self, job):
        table = super().build(job)
        def column(name, values):
            at = table.column_names.index(name)
            return table.set_column(at, name, pa.array(values, table[name].type))
        {fault}
        return table
    {more}
"""


@pytest.mark.parametrize(
    ("fault", "more", "words"),
    [
        ("table = column('label', [7] * len(table))", "", ["schema", "label", "7", "sample 'cat/"]),
        ("table = column('key', ['a'] * len(table))", "", ["schema", "field_uniqueness"]),
        ("table = table.drop_columns('content_hash')", "", ["schema", "content_hash"]),
        ("table = table.slice(1)", "", ["reads back", "only one of them has 'cat/"]),
        ("open(job.folder / 'data.tar', 'r+b').write(b'x')", "", ["does not read back"]),
        (
            "table = column('key', [str(n) for n in range(len(table))])",
            "def read_back(self, job): return [str(n) for n, _ in enumerate(job.inputs())]",
            ["Keys must be unique", "'0' is in cat/000.jpg and"],
        ),
        ("1 / 0", "", ["ZeroDivisionError", "wrong.py"]),
    ],
)
def test_a_faulty_shard_is_never_released(project, fault, more, words):
    (project.root / "wrong.py").write_text(RECIPE.format(fault=fault, more=more))
    result = project.with_pets(recipe="wrong:Wrong").try_build()
    assert result.status == 1
    assert all(word in result.err for word in words), result.err
    assert not (project.store / "datasets/pets/releases").exists()
