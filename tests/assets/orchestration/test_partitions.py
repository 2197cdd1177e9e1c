from hypothesis import given, settings
from hypothesis import strategies as st

from shardyard_assets.orchestration.partitions import group_shards, partition_of
from shardyard_assets.recipes.boundaries import shard_id


def ids_of(splits, count):
    """The splits' names end as the keys of groups do."""
    return [shard_id(f"part-{number % splits:02x}", str(number)) for number in range(count)]


def test_a_thousand_shards_keep_their_keys():
    ids = ids_of(2, 1024)
    assert group_shards(ids) == {each: [each] for each in ids}


@settings(max_examples=15)
@given(splits=st.sampled_from([1, 2, 4, 9, 100]), count=st.integers(4000, 8000))
def test_more_are_grouped_and_stay_in_their_groups_as_the_dataset_grows(splits, count):
    ids = ids_of(splits, count + 500)
    before, after = group_shards(ids[:count]), group_shards(ids)
    assert 100 <= len(after) <= 1024
    assert sorted(each for group in after.values() for each in group) == sorted(ids)
    assert all(set(group) <= set(after[key]) for key, group in before.items())
    assert all(partition_of(each, after) == key for key, group in after.items() for each in group)
