import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_assets.inputs.downloads.url_list import is_url_list, read_url_list
from shardyard_assets.inputs.downloads.urls import list_urls
from shardyard_store import ShardyardError

LENGTHS = {"md5": 32, "sha1": 40, "sha256": 64, "sha512": 128}
checksums = st.sampled_from(list(LENGTHS)).flatmap(
    lambda name: st.binary(min_size=LENGTHS[name] // 2, max_size=LENGTHS[name] // 2).map(
        lambda digest: f"{name}:{digest.hex()}"
    )
)
urls = st.text("abz09/%=&?.", max_size=8).map("http://127.0.0.1/{}.tar".format)
FORMS = ["{url} {hex}", "{hex}  {url}", "{url},{sum}", '"{url}";"{HEX}"', "{url}\t{hex} # note"]


@given(
    st.dictionaries(urls, st.one_of(st.just(""), checksums), min_size=1, max_size=5),
    st.sampled_from(FORMS),
    st.sampled_from(["", "url,sha256\n", "# a title\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_lists_read_back(tmp_path, wanted, form, head, encoding):
    lines = [
        form.format(url=url, sum=sum_, hex=(digits := sum_.partition(":")[2]), HEX=digits.upper())
        if sum_
        else url
        for url, sum_ in wanted.items()
    ]
    (tmp_path / "urls.txt").write_bytes((head + "\r\n".join(lines)).encode(encoding))
    assert is_url_list(tmp_path / "urls.txt")
    assert read_url_list(tmp_path / "urls.txt") == wanted


@pytest.mark.parametrize(
    "line",
    [
        "b.tar",
        "http://h/b.tar,<b>",
        "http://h/b.tar abc",
        "http://h/b.tar," + "a" * 63,
        "http://h/a " + "a" * 32,
    ],
)
def test_a_wrong_line_is_named(tmp_path, line):
    (tmp_path / "urls.txt").write_text(f"http://h/a\n\n{line}\n")
    with pytest.raises(ShardyardError, match=r"urls\.txt, line 3"):
        read_url_list(tmp_path / "urls.txt")


def test_names_are_distinct_and_stay_inside_their_folder():
    paths = ["a/0.tar", "b/0.tar", "b/1.tar", "get?id=1", "get?id=2", "%2E%2E/%2E%2E/0.tar"]
    files = list_urls({f"http://127.0.0.1/{path}": "" for path in paths}, {}).files
    names = [file.name for file in files]
    assert names[:3] + names[5:] == ["a/0.tar", "b/0.tar", "1.tar", "0.tar"]
    assert names[3] != names[4]


def test_a_token_is_not_sent_to_several_hosts():
    with pytest.raises(ShardyardError, match="several hosts"):
        list_urls({"http://127.0.0.1:1/a": "", "http://127.0.0.1:2/b": ""}, {"token": "x"})
