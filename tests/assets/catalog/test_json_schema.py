"""The schema that `init` writes for editors, judged by the `jsonschema` library."""

import json
import re

import jsonschema
import pytest
import yaml

from tests.helpers import REPOSITORY, Project


@pytest.fixture(scope="module")
def validator(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("init"))
    assert project.run("init").status == 0
    name = re.match(r"# yaml-language-server: \$schema=(\S+)", project.catalog.read_text())[1]
    schema = json.loads((project.root / name).read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def as_an_editor_reads(text):
    """In YAML 1.2 a date and `off` are text."""
    quoted = re.sub(r"(?<=: )(\d{4}-\d\d-\d\d|off)\b", r'"\1"', text)
    return yaml.safe_load(quoted)


def test_every_catalog_in_the_repository_and_its_manual_is_valid(validator):
    texts = [path.read_text() for path in REPOSITORY.glob("examples/*/shardyard.yaml")]
    texts.append((REPOSITORY / "shardyard.yaml").read_text())
    for page in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")):
        blocks = re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        texts += [block for block in blocks if re.search(r"^datasets:", block, re.MULTILINE)]
    assert len(texts) > 8
    for text in texts:
        validator.validate(as_an_editor_reads(text))


@pytest.mark.parametrize(
    ("entry", "valid"),
    [
        ("recipe: images, params: {max_size: 500MB, size: [8, 4], classes: [1.50, a]}", True),
        ("recipe: tars, params: {decode: '${DECODE}'}, checks: {max_rejected: 1%}", True),
        ("recipe: 'mine:Logs', params: {anything: 1}, splits: train", True),
        ("recipe: grid, splits: {val: {start: 2013-10-05}, test: }", True),
        ("recipe: scenes, engine: {kind: slurm, gpus: 1, time: 2h, setup: module load x}", True),
        ("recipe: images, schedule: {cron: '0 3 * * *', timezone: Europe/Oslo}", True),
        ("recipe: image", False),
        ("source: data", False),
        ("recipe: images, sorce: data", False),
        ("recipe: images, params: {n_pts: 8}", False),
        ("recipe: images, params: {image_format: gif}", False),
        ("recipe: images, params: {size: [1, 2, 3]}", False),
        ("recipe: images, splits: {val: {start: 2013-10-05}}", False),
        ("recipe: tars, params: {decode: 3}", False),
        ("recipe: tars, checks: {leakage: fail}", False),
        ("recipe: tars, engine: {kind: kubernetes}", False),
        ("recipe: tars, schedule: {crn: '0 3 * * *'}", False),
    ],
)
def test_it_tells_right_entries_from_wrong_ones(validator, entry, valid):
    assert validator.is_valid(as_an_editor_reads(f"datasets: {{pets: {{{entry}}}}}")) == valid
