"""Loading onto a GPU. One is enough."""

import json
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from shardyard_loaders import Images, Loader, Mix
from shardyard_loaders.compat import mdm, samudra
from tests.frozen.loaders import assert_alike, endless, open_loader, plain
from tests.gpu import needs_gpu
from tests.helpers import REPOSITORY
from tests.loaders import cuda_scenarios
from tests.loaders.compat.test_samudra import FINE, source, training
from tests.loaders.data import keys
from tests.loaders.launching import torchrun

pytestmark = [pytest.mark.gpu, needs_gpu]

FROZEN = REPOSITORY / "tests/frozen/format-1"
BACKENDS = [{"workers": 0}, *({"workers": 2, "backend": b} for b in ("threads", "processes"))]


@pytest.fixture(autouse=True, params=["pinned", "registered"])
def transfer(request, monkeypatch):
    monkeypatch.setenv("SHARDYARD_TRANSFER", request.param)


def devices(batch):
    return {each.device.type for each in tree_leaves(batch) if isinstance(each, torch.Tensor)}


@pytest.mark.parametrize("options", BACKENDS, ids=str)
@pytest.mark.parametrize("path", sorted(FROZEN.glob("states/*.json")), ids=lambda p: p.stem)
def test_each_kind_of_dataset_resumes_with_the_batches_of_the_cpu(path, options):
    case = json.loads(path.read_text())
    with open_loader(case, FROZEN, device="cuda", **options) as loader:
        loader.load_state_dict(case["state"])
        batches = list(islice(endless(loader), len(case["batches"])))
    assert devices(batches) <= {"cuda"}
    assert_alike(plain(batches), case["batches"], "batches")


@pytest.mark.parametrize("options", BACKENDS, ids=str)
@pytest.mark.parametrize("lags", ["training", "the copy"])
def test_no_batch_is_read_too_early_or_overwritten(tars, options, lags):
    dataset, settings = Images(tars, size=512, flip=True), {"steps_per_epoch": 30}
    expected = [b["image"].sum(dim=(1, 2, 3)) for b in Loader(dataset, 8, workers=0, **settings)]
    sums = []
    with (
        Loader(dataset, 8, device="cuda", **settings, **options) as loader,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for batch in loader:
            with torch.cuda.stream(None if lags == "training" else loader._pipeline._mover._stream):
                torch.cuda._sleep(10**8)
            sums.append(batch["image"].sum(dim=(1, 2, 3)))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(sums).cpu(), torch.stack(expected))


@pytest.mark.parametrize("options", BACKENDS, ids=str)
def test_an_empty_batch_and_the_layout_of_images_arrive_as_they_are(images, options):
    share = {"shuffle": False, "rank": 1, "world_size": 2}
    expected = [batch["image"] for batch in Loader(images, 5, workers=0, **share)]
    with Loader(images, 5, device=0, **share, **options) as loader:
        found = [batch["image"] for batch in loader]
    assert [len(each) for each in found] == [5, 5, 0]
    assert devices(found) == {"cuda"}
    assert found[0].stride() == expected[0].stride()
    torch.testing.assert_close(found, expected, check_device=False)


def test_workers_start_anew_beside_live_batches_and_gpu_memory_stays_level(images, others):
    mix = Mix({"a": (images, 1), "b": (others, 1)})
    expected = keys(Loader(mix, 4, workers=0, steps_per_epoch=200))
    loader = Loader(mix, 4, workers=2, steps_per_epoch=200, device="cuda")
    found, allocated = [], []
    for step, batch in enumerate(loader):
        found.append(batch["key"])
        allocated.append(torch.cuda.memory_allocated())
        if step % 50 == 49:
            loader.close()
    assert found == expected
    assert max(allocated) - min(allocated) < 16 * batch["image"].nbytes


def test_a_rank_trains_under_nccl_and_two_compare_their_loaders_without_a_collective(tars):
    for ranks, scenario in ((1, "train"), (2, "disagree")):
        done = torchrun(ranks, cuda_scenarios.__file__, scenario, tars)
        assert (done.returncode, done.stdout.count("as expected")) == (0, ranks), done.stderr


def test_mdm_pins_its_batches():
    folder = FROZEN / "data/moves"
    motion, _ = next(iter(mdm.get_preprocessed_posterior_loader(folder, 2, num_workers=1)))
    assert motion.is_pinned()


@pytest.mark.parametrize("inner", ["torch", "ours"])
def test_samudras_batches_equal_those_on_the_cpu(inner):
    def batches(device):
        dataset, collate = training(source(FINE)), samudra.collate_raw_train_data
        loader = Loader(dataset.windows, 2, device=device)
        if inner == "torch":
            loader = DataLoader(dataset, 2, collate_fn=collate, pin_memory=device == "cuda")
        made = samudra.TrainDataLoader(loader, [dataset], device)
        return [[each.example_by_step, each.ctx.label_mask] for each in made]

    found = batches("cuda")
    assert devices(found) == {"cuda"}
    torch.testing.assert_close(found, batches("cpu"), check_device=False, rtol=0, atol=0)
