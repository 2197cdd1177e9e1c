"""Every page: its code compiles, its catalogs load, its commands parse and its links resolve."""

import ast
import importlib
import inspect
import re
import shlex
from functools import cache

import pytest
import yaml

from shardyard.cli import COMMANDS, load_command
from shardyard_assets.catalog import load_catalog
from tests.docs.pages import PAGES, blocks_of, name_of, tokens_of
from tests.helpers import REPOSITORY

pytestmark = pytest.mark.parametrize("page", PAGES, ids=name_of)

TOP_KEYS = {"store", "engine", "webhook", "datasets"}


def spans_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def test_every_block_names_a_language_that_is_checked_or_is_output(page):
    for block in blocks_of(page):
        assert block.language in ("python", "yaml", "sh", "json", "text", ""), block.where


def test_python_compiles_and_calls_what_there_is(page):
    ours = {}
    for block in blocks_of(page, "python"):
        compile(block.text, block.where, "exec")
        nodes = list(ast.walk(ast.parse(block.text)))
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in (each for each in node.names if each.name.startswith("shardyard")):
                    importlib.import_module(alias.name)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("shardyard"):
                exec(ast.unparse(node), ours)
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            if callable(called := ours.get(ast.unparse(call.func))):
                keywords = {each.arg: None for each in call.keywords if each.arg}
                inspect.signature(called).bind_partial(*call.args, **keywords)


def test_catalogs_load(page, tmp_path, monkeypatch):
    for block in blocks_of(page, "yaml"):
        for name in re.findall(r"\$\{(\w+)\}", block.text):
            monkeypatch.setenv(name, "https://example.org/value")
        keys, text = yaml.safe_load(block.text).keys(), block.text
        if not keys & TOP_KEYS:  # some keys of an entry
            entry = {"recipe": "images", "source": "data"} | yaml.safe_load(text)
            text = yaml.safe_dump({"datasets": {"pets": entry}})
        elif "datasets" not in keys:
            text += "datasets: {pets: {recipe: images, source: data}}\n"
        (path := tmp_path / "shardyard.yaml").write_text(text)
        assert not load_catalog(path).broken, block.where


def test_commands_parse(page):
    for block in blocks_of(page, "sh"):
        for words in block.commands:
            if "--wrap" in words:
                words = shlex.split(words[words.index("--wrap") + 1])
            if words[0] == "shardyard":
                assert words[1] in COMMANDS, block.where
                load_command(words[1]).make_context(words[1], words[2:])


def test_commands_in_the_text_have_the_options_that_it_names(page):
    for span in spans_of(page):
        if span.type == "code_inline" and (match := re.match(r"shardyard ([a-z]+)", span.content)):
            assert match[1] in COMMANDS, span.content
            known = {name for each in load_command(match[1]).params for name in each.opts}
            assert set(re.findall(r"--[a-z-]+", span.content)) <= {*known, "--help"}, span.content


@cache
def anchors_of(page):
    """The anchors of a page's headings, as GitHub generates them."""
    tokens = tokens_of(page)
    titles = (tokens[at + 1] for at, each in enumerate(tokens) if each.type == "heading_open")
    texts = ("".join(span.content for span in title.children) for title in titles)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


def test_links_resolve(page):
    links = [span.attrGet("href") or span.attrGet("src") for span in spans_of(page)]
    for link in filter(None, [*links, *re.findall(r'<img src="(.*?)"', page.read_text())]):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), link
            assert target.is_relative_to(REPOSITORY), link
            assert not anchor or anchor in anchors_of(target), link
