import shutil

import dagster as dg
import pytest

from shardyard.definitions import load_definitions
from tests.helpers import write_classes


@pytest.fixture
def tick(project):
    project.set_pets()
    [sensor] = load_definitions(project.catalog).sensors
    with dg.DagsterInstance.ephemeral() as instance:

        def run():
            result = sensor.evaluate_tick(dg.build_sensor_context(instance=instance))
            for request in result.dynamic_partitions_requests:
                if isinstance(request, dg.AddDynamicPartitionsRequest):
                    instance.add_dynamic_partitions("pets_shards", request.partition_keys)
                else:
                    for key in request.partition_keys:
                        instance.delete_dynamic_partition("pets_shards", key)
            return set(instance.get_dynamic_partitions("pets_shards")), result.skip_message

        yield run


def test_partitions_follow_the_source_and_the_catalog(project, tick):
    keys, message = tick()
    assert keys == {"pending"}
    assert "does not exist" in message

    write_classes(project.data / "train")
    many = set(project.stale())
    assert tick() == (many, f"The source makes {len(many)} shards.")

    project.set_pets(params={"max_count": 100})
    [one] = project.stale()
    assert tick()[0] == {one}

    shutil.rmtree(project.data)
    assert tick()[0] == {one}
    assert not project.store.exists()
