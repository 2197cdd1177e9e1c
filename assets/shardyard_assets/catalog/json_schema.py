"""The catalog's JSON Schema, from which editors complete keys and mark wrong ones.

It errs on the side of accepting: the catalog's own reader has the last word.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from shardyard_assets.catalog.schema import CatalogSettings, DatasetSettings, Timing
from shardyard_assets.recipes.registry import built_in_names, find_recipe
from shardyard_store.releases.store import NAME_PATTERN

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NOTHING: Schema = {"type": "null"}
_VARIABLE = _TEXT | {"pattern": r"\$\{\w+\}"}
_NAME = _TEXT | {"pattern": f"^{NAME_PATTERN.pattern}$"}
_MEANINGS = {
    "store": "The folder or URL that holds shards and releases.",
    "engine": "Where shards are built.",
    "webhook": "A URL to which each failed run is posted.",
    "datasets": "The entries, by name.",
    "recipe": "How the source becomes shards: a built-in recipe, or your own module:Class.",
    "source": "A path, glob, {000..009} range or URL. {split} stands for the split's name.",
    "splits": "A list of names, or a mapping that gives each split keys of its own.",
    "from": "In place of a source: another dataset, or NAME@VERSION.",
    "storage_options": "Credentials and settings for a source at a URL.",
    "params": "The recipe's parameters.",
    "checks": "What blocks a release.",
    "revision": "Change it to rebuild every shard.",
    "schedule": "When to build what is stale: a cron line, or cron and timezone.",
    "verify": "When to read the latest release against its checksums.",
}


class _AsTyped(GenerateJsonSchema):
    """Values as people write them, such as `500MB` for a number, or `1.50` for a text."""

    def function_before_schema(self, schema: Any) -> Schema:
        inner = self.generate_inner(schema["schema"])
        return inner if schema["schema"]["type"].startswith("model") else _either(inner, _TEXT)

    def str_schema(self, schema: Any) -> Schema:
        return {"type": ["string", "number", "boolean"]}

    def bool_schema(self, schema: Any) -> Schema:
        return _either(super().bool_schema(schema), _VARIABLE)

    def int_schema(self, schema: Any) -> Schema:
        return _either(super().int_schema(schema), _VARIABLE)

    def float_schema(self, schema: Any) -> Schema:
        return _either(super().float_schema(schema), _VARIABLE)

    def literal_schema(self, schema: Any) -> Schema:
        return _either(super().literal_schema(schema), _VARIABLE)

    def tuple_schema(self, schema: Any) -> Schema:
        found = super().tuple_schema(schema)
        if "prefixItems" in found:  # editors know draft 7, which has no such word
            found["items"] = found.pop("prefixItems")
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def catalog_schema() -> Schema:
    recipes = {name: find_recipe(name, Path()) for name in built_in_names()}
    models: list[type[BaseModel]] = [CatalogSettings, DatasetSettings, Timing]
    models += [model for recipe in recipes.values() for model in (recipe.Params, recipe.Split)]
    references, found = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)],
        ref_template="#/definitions/{model}",
        schema_generator=_AsTyped,
    )
    of = {model: reference for (model, _), reference in references.items()}
    definitions = found["$defs"]
    for each in definitions.values():
        each.pop("description", None)  # a docstring is written for maintainers
    catalog, entry = definitions.pop("CatalogSettings"), definitions["DatasetSettings"]
    timing = _either(_TEXT, of[Timing], _NOTHING)
    entry["properties"] |= {
        "recipe": _either({"enum": list(recipes)}, _TEXT | {"pattern": ":"}, _VARIABLE),
        "splits": {"type": ["array", "object", "string"], "propertyNames": _NAME},
        "schedule": timing,
        "verify": timing,
    }
    entry["allOf"] = [
        {
            "if": {"properties": {"recipe": {"const": name}}, "required": ["recipe"]},
            "then": {
                "properties": {
                    "params": _either(of[recipe.Params], _NOTHING),
                    "splits": {"additionalProperties": _either(of[recipe.Split], _NOTHING)},
                }
            },
        }
        for name, recipe in recipes.items()
    ]
    catalog["properties"] |= {
        "webhook": _either(_TEXT, _NOTHING),
        "datasets": {
            "type": ["object", "null"],
            "propertyNames": _NAME,
            "additionalProperties": of[DatasetSettings],
        },
    }
    for keys in (catalog["properties"], entry["properties"]):
        for key, value in keys.items():
            keys[key] = _either(value, _NOTHING) | {"description": _MEANINGS[key]}
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Shardyard catalog"}
    return {**catalog, **heading, "definitions": definitions}


def _either(*choices: Schema) -> Schema:
    return {"anyOf": list(choices)}
