"""Generate the catalog's JSON Schema, which editors use to complete and check keys.

The schema is lenient: `load_catalog` decides what is valid.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from shardyard_assets.catalog.schema import CatalogSettings, DatasetSettings
from shardyard_assets.catalog.traits import Freshness, Timing
from shardyard_assets.recipes.registry import built_in_names, find_recipe
from shardyard_store.releases.store import NAME_PATTERN

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NULL: Schema = {"type": "null"}
_VARIABLE = _TEXT | {"pattern": r"\$\{\w+\}"}
_NAME = _TEXT | {"pattern": f"^{NAME_PATTERN.pattern}$"}
_DESCRIPTIONS = {
    "store": "The folder or URL that holds shards and releases.",
    "engine": "Where shards are built.",
    "webhook": "A URL to which each failed run is posted.",
    "datasets": "The datasets, by name.",
    "recipe": "How the source becomes shards: a built-in recipe, or your own module:Class.",
    "source": "A path, glob, {000..009} range or URL. {split} stands for the split's name.",
    "splits": "A list of names, or a mapping from each split's name to its settings.",
    "from": "Build from another dataset (NAME or NAME@VERSION) instead of a source.",
    "storage_options": "Credentials and settings for a source at a URL.",
    "params": "The recipe's parameters.",
    "checks": "The checks that a release must pass.",
    "revision": "Change it to rebuild every shard.",
    "schedule": "When to rebuild stale shards: a cron line, or cron and timezone.",
    "verify": "When to verify the checksums of the latest release.",
    "auto": "Whether Dagster builds the dataset whenever its source or a parent changes.",
    "description": "What the dataset is, in Markdown, for Dagster's UI.",
    "owners": "Email addresses, or teams such as team:vision.",
    "tags": "Tags for the dataset's assets in Dagster: names and values, or a list of names.",
    "freshness": "The age at which Dagster calls the release overdue, or warn and fail.",
    "pool": "The Dagster pool that limits how many builds run at once.",
}


class _LenientSchema(GenerateJsonSchema):
    """Accepts values as people write them, such as `500MB` for a number or `1.50` for a string."""

    def function_before_schema(self, schema: Any) -> Schema:
        inner = self.generate_inner(schema["schema"])
        return inner if schema["schema"]["type"].startswith("model") else _any_of(inner, _TEXT)

    def str_schema(self, schema: Any) -> Schema:
        return {"type": ["string", "number", "boolean"]}

    def bool_schema(self, schema: Any) -> Schema:
        return _any_of(super().bool_schema(schema), _VARIABLE)

    def int_schema(self, schema: Any) -> Schema:
        return _any_of(super().int_schema(schema), _VARIABLE)

    def float_schema(self, schema: Any) -> Schema:
        return _any_of(super().float_schema(schema), _VARIABLE)

    def literal_schema(self, schema: Any) -> Schema:
        return _any_of(super().literal_schema(schema), _VARIABLE)

    def tuple_schema(self, schema: Any) -> Schema:
        found = super().tuple_schema(schema)
        if "prefixItems" in found:  # editors support draft 7, which lacks this keyword
            found["items"] = found.pop("prefixItems")
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def catalog_schema() -> Schema:
    recipes = {name: find_recipe(name, Path()) for name in built_in_names()}
    models: list[type[BaseModel]] = [CatalogSettings, DatasetSettings, Freshness, Timing]
    models += [model for recipe in recipes.values() for model in (recipe.Params, recipe.Split)]
    references, found = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template="#/definitions/{model}",
        schema_generator=_LenientSchema,
    )
    reference_to = {model: reference for (model, _), reference in references.items()}
    definitions = found["$defs"]
    for each in definitions.values():
        each.pop("description", None)  # docstrings are for maintainers, not users
    catalog, entry = definitions.pop("CatalogSettings"), definitions["DatasetSettings"]
    timing = _any_of(_TEXT, reference_to[Timing], _NULL)
    entry["properties"] |= {
        "recipe": _any_of({"enum": list(recipes)}, _TEXT | {"pattern": ":"}, _VARIABLE),
        "splits": {"type": ["array", "object", "string"], "propertyNames": _NAME},
        "schedule": timing,
        "verify": timing,
        "freshness": _any_of(_TEXT, reference_to[Freshness]),
        "tags": {"type": ["array", "object", "string"]},
    }
    entry["allOf"] = [
        {
            "if": {"properties": {"recipe": {"const": name}}, "required": ["recipe"]},
            "then": {
                "properties": {
                    "params": _any_of(reference_to[recipe.Params], _NULL),
                    "splits": {"additionalProperties": _any_of(reference_to[recipe.Split], _NULL)},
                }
            },
        }
        for name, recipe in recipes.items()
    ]
    catalog["properties"] |= {
        "webhook": _any_of(_TEXT, _NULL),
        "datasets": {
            "type": ["object", "null"],
            "propertyNames": _NAME,
            "additionalProperties": reference_to[DatasetSettings],
        },
    }
    for keys in (catalog["properties"], entry["properties"]):
        for key, value in keys.items():
            keys[key] = _any_of(value, _NULL) | {"description": _DESCRIPTIONS[key]}
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Shardyard catalog"}
    return {**catalog, **header, "definitions": definitions}


def _any_of(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}
