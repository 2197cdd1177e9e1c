import json
import sys
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from shardyard_loaders.compat.raev2 import (
    DataloaderResult,
    MixedDataloader,
    prepare_unified_dataloader,
)
from shardyard_store import ShardyardError
from tests.helpers import Project
from tests.loaders import data
from tests.loaders.data import encoded, pixels, write_arrow, write_tar, write_tars

PNGS = [encoded(pixels(n)) for n in range(10)]
EVALUATIONS = ["mscoco", "mjhq", "geneval", "dpgbench", "genaibench", "simpleeval"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The project's `data` folder, with every target where it is looked for by default."""
    root = tmp_path_factory.mktemp("raev2")
    folder, labels = root / "data", [n % 2 for n in range(10)]
    imagenet = folder / "imagenet-256/imagenet-latents-images"
    write_arrow(imagenet, {"image": PNGS, "label": labels}, ["tench", "goldfish"])
    write_arrow(imagenet / "val", {"image": PNGS[:3], "label": [1, 1, 0]}, ["tench", "goldfish"])
    write_arrow(folder / "unnamed/imagenet-latents-images", {"image": PNGS, "label": labels})
    write_arrow(folder / "sft_hack_datasets/val", {"image": PNGS[:2], "text": ["a", "b"]})
    for target in EVALUATIONS:
        write_arrow(folder / target / "val", {"text": [f"{target} {n}" for n in range(1001)]})
    write_tars(folder / "blip3o/short-caption", [100] * 10, data.captioned)
    write_tars(folder / "blip3o/long-caption", [3, 1, 2, 1, 4, 1], data.captioned)
    for target in ("flux-synthetic-256", "rendertext-256"):
        write_tars(folder / target, [3], data.captioned)
        write_tars(folder / target / "extra", [2])
    data.write_trajectories(folder / "recon", data.frames([9, 6]))
    return root


@pytest.fixture(autouse=True)
def in_root(root, monkeypatch):
    monkeypatch.chdir(root)


def prepare(config, batch_size=2, rank=0, world_size=1, workers=0, **options):
    absent = dict.fromkeys(["mix", "seed", "split", "splits", "data_dir", "params", "subsets"])
    config = absent | {"unknown": 1} | config
    return prepare_unified_dataloader(config, 8, batch_size, workers, rank, world_size, **options)


def texts(*loaders):
    return [text for loader in loaders for _, batch in loader for text in batch]


def test_imagenet_gives_centre_crops_with_labels_or_prompts():
    result = prepare({"target": None}, 10, condition_type="label", shuffle=False)
    [(images, labels)] = result
    crops = np.stack([pixels(n)[:, 2:10] for n in range(10)])
    assert torch.equal(images, torch.from_numpy(crops).permute(0, 3, 1, 2) / 255)
    assert (images.dtype, images.is_contiguous()) == (torch.float32, True)
    assert (labels.dtype, labels.tolist()) == (torch.int64, [0, 1] * 5)
    assert isinstance(result, DataloaderResult)
    assert (len(result), result.dataset_size, result.is_iterable) == (1, 10, False)
    image, label = result.loader.dataset[3]
    assert (torch.equal(image, images[3]), label, len(result.loader.dataset)) == (True, 1, 10)
    expected = ["a photo of a goldfish"] * 2 + ["a photo of a tench"]
    assert texts(prepare({"split": "val"}, shuffle=False)) == expected


def test_class_names_come_from_a_file_else_the_config(root, monkeypatch):
    config = {"data_dir": "data/unnamed", "class_names": ["x", "y"]}
    assert prepare(config).loader.dataset[1][1] == "a photo of a y"
    with pytest.raises(ShardyardError, match="label 1, but there are 1"):
        prepare(config | {"class_names": ["x"]}).loader.dataset[1]
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    with pytest.raises(ShardyardError, match="have no names"):
        prepare({"data_dir": "data/unnamed"})
    (root / "data/unnamed/classnames.txt").write_text("ant\nbee\n")
    assert prepare(config).loader.dataset[1][1] == "a photo of a bee"


CLASSES = ["newt", "toad"]


def test_the_users_class_list_is_taken_in_any_form_and_its_lack_warns(tmp_path, monkeypatch):
    (tmp_path / "names.txt").write_text("newt\ntoad\n")
    for names in (CLASSES, tmp_path / "names.txt", f"{__name__}:CLASSES"):
        for config in ({"class_names": names}, {"params": {"class_names": names}}):
            assert prepare(config).loader.dataset[0][1] == "a photo of a newt"
    for names in ("missing.txt", f"{__name__}:NONE", f"{__name__}:PNGS", 3):
        with pytest.raises(ValueError, match="class_names"):
            prepare({"class_names": names})
    write_arrow(tmp_path / "imagenet-latents-images", {"image": PNGS[:2], "label": [0, 0]})
    weights = SimpleNamespace(IMAGENET1K_V1=SimpleNamespace(meta={"categories": ["eft"]}))
    monkeypatch.setitem(
        sys.modules, "torchvision.models", SimpleNamespace(ResNet18_Weights=weights)
    )
    with pytest.warns(UserWarning, match="'eft' for 'newt'.*IMAGENET_CLASSES"):
        assert prepare({"data_dir": tmp_path}).loader.dataset[0][1] == "a photo of a eft"


def test_a_lambda_gets_the_whole_rgb_image():
    result = prepare(
        {}, workers=1, transform=lambda im: torch.tensor([*im.size, im.mode == "RGB"]) / 1
    )
    assert next(iter(result))[0].tolist() == [[12, 8, 1]] * 2


@pytest.mark.parametrize("target", EVALUATIONS)
def test_prompts_are_evaluated_once_each_with_no_padding(target):
    ranks = [prepare({"target": target}, 5, rank, 8, shuffle=False) for rank in range(8)]
    assert {len(rank) for rank in ranks} == {len(list(rank)) for rank in ranks} == {26}
    assert sorted(texts(*ranks)) == sorted(f"{target} {n}" for n in range(1001))
    assert next(iter(ranks[0]))[0].shape == (5, 0)
    assert ranks[0].loader.dataset[7][1] == f"{target} 7"


def test_arrow_folders_with_images():
    [(images, captions)] = prepare({"target": "sft_hack_datasets"}, shuffle=False)
    assert (images.shape, captions) == ((2, 3, 8, 8), ["a", "b"])
    for folder, expected in (
        ("sft_hack_datasets/val", ["a", "b"]),
        ("imagenet-256/imagenet-latents-images/val", [""] * 3),
    ):
        config = {"target": "arrow-eval", "data_dir": f"data/{folder}"}
        assert texts(prepare(config, shuffle=False)) == expected


def test_tars_are_counted_and_shared_by_sample():
    ranks = [prepare({"target": "blip3o"}, 5, rank, 4) for rank in range(4)]
    assert (ranks[0].dataset_size, len(ranks[0])) == (1000, 50)
    assert (ranks[0].sampler, ranks[0].is_iterable) == (None, True)
    assert sorted(texts(*ranks)) == sorted(f"caption {n}" for n in range(1000))
    config = {"target": "blip3o", "split": "long-caption"}
    ranks = [prepare(config, 1, rank, 4, workers=2) for rank in range(4)]
    assert len(set(texts(*ranks))) == 12
    both = config | {"splits": ["long-caption", "short-caption"]}
    assert prepare(both).dataset_size == 1012


def test_the_order_of_tars_follows_seed_epoch_and_shuffle():
    def order(epoch=0, shuffle=True, **config):
        result = prepare({"target": "blip3o", "split": "long-caption"} | config, shuffle=shuffle)
        result.set_epoch(epoch)
        return texts(result)

    assert order() == order(seed=42) != order(seed=0)
    assert order() != order(epoch=1)
    assert order(shuffle=False) == [f"caption {n}" for n in range(12)]


def test_tars_pass_over_corrupt_images_and_are_not_turned(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    jpeg = encoded(pixels(0, 8, 8), "JPEG", exif=exif)
    write_tar(
        tmp_path / "s/0.tar", {"a.jpeg": jpeg, "a.webp": PNGS[1], "b.jpg": b"no", "b.txt": b"b"}
    )
    [(images, captions)] = prepare({"target": "blip3o", "data_dir": tmp_path, "split": "s"})
    expected = torch.from_numpy(data.by_pillow(jpeg)).permute(2, 0, 1) / 255
    assert torch.equal(images, torch.stack([expected] * 2))
    assert captions == ["", ""]


@pytest.mark.parametrize("target", ["flux-synthetic-256", "rendertext-256"])
def test_subsets_have_empty_captions(target):
    assert texts(prepare({"target": target, "subset": "root"}, 1)) == [""] * 3
    assert prepare({"target": target, "subsets": ["root", "extra"]}).dataset_size == 5


def test_nwm_reads_its_settings_from_params_first():
    config = {"target": "nwm", "context_size": 5, "len_traj_pred": 1}
    result = prepare(config | {"params": {"context_size": 2, "len_traj_pred": None}}, 11)
    [(images, condition)] = result
    shapes = {name: tuple(each.shape) for name, each in condition.items()}
    assert shapes == {"context_frames": (11, 2, 3, 8, 8), "action": (11, 3), "rel_time": (11, 1)}
    assert condition["rel_time"].unique().tolist() == [1 / 128]
    assert all(
        each.is_contiguous() and each.max() <= 1 for each in (images, condition["context_frames"])
    )
    first, again = (result.loader.dataset[4] for _ in range(2))
    assert torch.equal(first[1]["action"], again[1]["action"])
    assert len(condition["action"].unique(dim=0)) == 11


def test_the_first_indices_of_nwm_are_spread_over_the_trajectories(tmp_path):
    data.write_trajectories(tmp_path, data.frames([21] * 20))
    config = {"target": "nwm", "data_dir": tmp_path, "context_size": 1, "len_traj_pred": 1}
    result = prepare(config, 400, shuffle=False)
    [(_, condition)] = result  # 20 samples of each trajectory in turn
    numbers = {tuple(action): n for n, action in enumerate(condition["action"].tolist())}

    def drawn(dataset):
        batches = torch.utils.data.DataLoader(dataset, 100)
        return [numbers[tuple(each)] for _, batch in batches for each in batch["action"].tolist()]

    dataset = result.loader.dataset
    order = drawn(dataset)
    assert sorted(order) == list(range(400))
    # 40 random draws cover 17.7 of 20 trajectories, with a deviation of 1.2.
    assert len({number // 20 for number in order[:40]}) >= 14
    assert drawn(prepare(config | {"seed": 1}, 2, 1, 2).loader.dataset) == order
    assert numbers[tuple(dataset[-1][1]["action"].tolist())] == order[-1]
    with pytest.raises(IndexError):
        dataset[400]


def test_a_release_is_a_target(tmp_path, monkeypatch):
    project = Project(tmp_path).with_pets(each=2, splits=("train", "val"))
    project.build()
    monkeypatch.setenv("SHARDYARD_STORE", str(project.store))
    config = {"target": "shardyard", "ref": "pets", "split": "val"}
    assert texts(prepare(config, shuffle=False)) == [
        f"a photo of a {n}" for n in ("cat", "cat", "dog", "dog")
    ]
    assert texts(prepare(config, shuffle=False, condition_type="label")) == [0, 0, 1, 1]


def test_virtual_epoch_steps_bound_any_target_also_later():
    result = prepare({}, virtual_epoch_steps=7)
    assert len(result) == len(list(result)) == 7
    result = prepare({})
    sampler = result.sampler
    result.virtual_epoch_steps = 3
    sampler.set_epoch(2)
    assert (len(result), result.state_dict()["epoch"], len(list(result))) == (3, 2, 3)
    result.virtual_epoch_steps = None
    assert len(result) == 5


MIX = {
    "target": "nonsense",
    "mix": [
        {"target": "blip3o", "split": "long-caption", "weight": 3, "name": None},
        {"mix": [{"target": "imagenet", "name": "x"}, {"target": "geneval", "name": "x"}]},
    ],
}


def test_a_mix_draws_by_weight_and_never_repeats_an_order():
    mix = prepare(MIX, virtual_epoch_steps=400)
    assert (mix.child_names, mix.weights, mix.dataset_size) == (["blip3o", "mix"], [3, 1], 1023)
    assert (mix.loader is mix, mix.sampler, mix.is_iterable) == (True, None, True)
    assert mix.children[1].child_names == ["x", "x"]
    drawn, captions = Counter(), []
    for _, batch in mix:
        drawn[mix.last_child_idx, batch[0].split()[0]] += 1
        captions += batch if mix.last_child_idx == 0 else []
    assert drawn.keys() == {(0, "caption"), (1, "a"), (1, "geneval")}
    assert 265 < drawn[0, "caption"] < 335  # 300, deviation 9
    passes = [tuple(captions[n * 12 : n * 12 + 12]) for n in range(40)]
    assert ({len(set(each)) for each in passes}, len(set(passes))) == ({12}, 40)
    assert len(prepare(MIX)) == int((3 * 12 + (10 + 1001) / 2) / 4 / 2)
    assert prepare({"mix": []}).dataset_size == 10


def test_a_mix_resumes_on_other_ranks():
    unbroken, first = prepare(MIX, 4), prepare(MIX, 4)
    expected = [batch for _, batch in unbroken][5:]
    list(islice(first, 5))
    ranks = [prepare(MIX, 2, rank, 2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(json.loads(json.dumps(first.state_dict())))
        rank.set_epoch(0)
    assert [a + b for (_, a), (_, b) in zip(*ranks, strict=True)] == expected


def test_a_mix_has_the_attributes_of_the_original():
    mix = MixedDataloader([prepare({}, 1, 0, 2)], [1], 1, 2, seed=5)
    assert (mix.epoch, mix.seed, mix.batch_size, mix.world_size) == (0, 5, 1, 2)
    mix.set_epoch(3)
    assert (mix.epoch, len(third := texts(mix)), mix.epoch) == (3, 5, 3)
    mix.epoch = 3
    assert texts(mix) == third
    assert (prepare({}, 5).loader.batch_size, prepare(MIX).seed) == (5, 42)


def test_a_mix_can_be_made_of_loaders():
    children = [prepare({}), prepare({"target": "mjhq"})]
    assert len(MixedDataloader(children, [1, 1], 2, 1)) == 252
    for weights in ([1, 0], [1, -1], [1], [1, float("nan")]):
        with pytest.raises(ValueError, match="weight"):
            MixedDataloader(children, weights, 2, 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target": "blip30"}, "no target 'blip30'. Did you mean 'blip3o'"),
        ({"target": "arrow-eval"}, "needs `data_dir`"),
        ({"target": "rendertext-256"}, "needs `subset`"),
        ({"target": "shardyard"}, "needs `ref`"),
        ({"mix": [{"weight": 0}]}, "weight of 'imagenet'"),
        ({"split": "test"}, "split must be"),
    ],
)
def test_a_wrong_config_is_a_value_error(config, message):
    with pytest.raises(ValueError, match=message):
        prepare(config)


def test_several_labels_make_no_prompt(tmp_path):
    columns = {"image": PNGS[:2], "label": [[0], [0, 1]]}
    write_arrow(tmp_path / "imagenet-latents-images", columns, ["ant", "bee"])
    with pytest.raises(ShardyardError, match="not one class number"):
        texts(prepare({"data_dir": tmp_path}))
