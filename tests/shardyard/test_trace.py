import json

import pytest

from shardyard_loaders import Images, Loader, Mix, Trajectories
from tests.helpers import Project, run_cli, write_image
from tests.loaders.data import frames, write_tars, write_trajectories


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path).with_pets(each=4)
    project.build()
    return project


def test_it_names_the_next_global_batch_at_every_step(project):
    sources = {
        "pets": Images("pets", store=project.store, size=8),
        "web": Images(write_tars(project.root / "web", [3, 4]), limit=6),
        "walks": Trajectories(
            write_trajectories(project.root / "walks", frames([7])), context_size=2
        ),
    }
    write_image(project.data / "train/cat/later.jpg")
    project.build()  # the state must lead to its own version
    ranks = [Loader(Mix(sources), 2, rank=r, world_size=2, workers=0) for r in range(2)]
    state, named = project.root / "state.json", set()
    for epoch in range(2):
        passes = list(map(iter, ranks))
        for step in range(len(ranks[0])):
            state.write_text(json.dumps(ranks[1].state_dict()))
            traced = json.loads(project.run("trace", state, "--json").out)
            first, second = map(next, passes)
            assert (traced["epoch"], traced["step"]) == (epoch, step)
            assert [each["key"] for each in traced["samples"]] == first["key"] + second["key"]
            named.add(traced["source"])
            for each in traced["samples"]:
                if first["source"] == "pets":
                    assert each["source"] == f"{each['key']}.jpg"
                elif first["source"] == "web":
                    assert each["source"].endswith(f"web/{int(each['key'] > '0002')}.tar")
    assert named == set(sources)


def test_plain_output_and_wrong_files(project):
    loader = Loader(Images("pets", store=project.store), 2, shuffle=False)
    state = project.root / "state.json"
    state.write_text(json.dumps(loader.state_dict()))
    lines = run_cli("trace", state, "--store", project.store).out.splitlines()
    assert lines[0].startswith("Epoch 0, step 0: 2 samples of Images('pets@")
    assert lines[1:] == ["  cat/000  cat/000.jpg", "  cat/001  cat/001.jpg"]
    for text, message in (("{", "is not JSON"), ("[]", "no loader state")):
        state.write_text(text)
        result = project.run("trace", state)
        assert (result.status, message in result.err) == (2, True)
    assert project.run("trace", "absent.json").status == 2
