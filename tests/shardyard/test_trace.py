import json

import pytest

from shardyard_loaders import Images, Loader, Mix, Trajectories
from tests.helpers import Project, run_cli, write_image
from tests.loaders.data import frames, keys, labelled, write_tars, write_trajectories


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
    for text, message in (("{", "is not JSON"), ("[]", "no loader state"), ("[" * 10**5, "nested")):
        state.write_text(text)
        result = project.run("trace", state)
        assert (result.status, message in result.err) == (2, True)
    assert project.run("trace", "absent.json").status == 2


def traced_keys(traced):
    return [each["key"] for each in traced["samples"]]


@pytest.mark.parametrize("kind", ["plain", "sampled", "buckets", "per sample", "torch"])
def test_steps_are_counted_forwards_and_backwards_across_epochs(project, kind):
    pets = Images("pets", store=project.store, size=8)
    web = write_tars(project.root / "web", [7], lambda n: labelled(n, 4 + n % 2 * 12))
    dataset, options = {
        "plain": (pets.select(range(7)).map(dict), {}),
        "sampled": (pets, {"weights": "balanced", "group_by": "label", "repeats": 2}),
        "buckets": (Images(web, buckets=[(4, 8), (8, 4)]), {"drop_last": False}),
        "per sample": (Mix({"a": (pets, 1), "b": (Images(web, size=8), 2)}, per="sample"), {}),
        "torch": ([{"key": str(n)} for n in range(7)], {"steps_per_epoch": 3}),
    }[kind]
    unbroken, loader = (Loader(dataset, 3, workers=0, **options) for _ in range(2))
    batches = [(e, n, batch) for e in range(4) for n, batch in enumerate(unbroken)]
    loader.skip(done := len(loader) + 1)
    state = project.root / "state.json"
    state.write_text(json.dumps(loader.state_dict()))
    for step in (-done, -2, -1, 0, 1, len(loader) + 1):
        traced = json.loads(project.run("trace", state, "--step", str(step), "--json").out)
        epoch, number, batch = batches[done + step]
        assert (traced["epoch"], traced["step"], traced_keys(traced)) == (
            epoch,
            number,
            batch["key"],
        )
        assert traced["source"] == batch.get("source")
        assert loader.trace(step) == traced
    assert len(project.run("trace", state).out.splitlines()) == 1 + len(batches[done][2]["key"])
    result = project.run("trace", state, "--step", str(-done - 1))
    assert (result.status, f"only {done} steps" in result.err) == (2, True)


def test_arrays_that_no_state_holds_are_traced_by_the_loader(project):
    pets = Images("pets", store=project.store, size=8)
    loader = Loader(pets, 2, weights=range(8), exclude=["dog/003"], workers=0)
    state = project.root / "state.json"
    state.write_text(json.dumps(loader.state_dict()))
    result = project.run("trace", state, "--step", "2")
    assert (result.status, "call loader.trace(2)" in result.err) == (2, True)
    assert [traced_keys(loader.trace(step)) for step in range(4)] == keys(loader)
