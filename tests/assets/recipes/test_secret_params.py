from shardyard_assets.recipes.secret_params import with_secrets_hashed
from shardyard_store.hashing import hash_json


def test_an_azure_url_in_params_keeps_the_form_that_format_1_stores():
    named, plain = "abfs://box@team.dfs.core.windows.net/a", "abfs://box/a@b"
    assert with_secrets_hashed([named, plain]) == [f"(hidden, {hash_json(named)[:16]})", plain]
