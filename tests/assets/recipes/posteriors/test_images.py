"""The `posteriors` recipe on another dataset's images."""

import hashlib
import re

import numpy as np
import pytest
import torch
from PIL import Image

from shardyard.demo import vae
from shardyard.demo.digits import write_digits
from shardyard_loaders import Images, Loader, Posteriors
from tests.assets.inputs.downloads.server import Server
from tests.helpers import write_classes, write_image
from tests.loaders.conformance import check_conformance
from tests.posteriors import assert_moments, records

PETS = {"recipe": "images", "source": "data", "params": {"max_count": 4}}
PIXELS = "def load():\n    return lambda pixels: (pixels, pixels * 0)\n"


def build_both(project, parent=PETS, keys=None, **params):
    (project.root / "pixels.py").write_text(PIXELS)
    entry = {"recipe": "posteriors", "from": "pets", "params": {"encoder": "pixels:load"} | params}
    project.write_catalog(pets=parent, latents=entry | (keys or {}))
    return project.try_build()


def pixels_of(image):
    return torch.tensor(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255 * 2 - 1


def save_autoencoder(folder):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        norm_num_groups=4,
    )
    model.save_pretrained(folder)
    return model.eval()


def assert_own_output(model, found, folder):
    paths = {f"{path.parent.name}/{path.stem}": path for path in folder.glob("*/*.*")}
    assert found.keys() == paths.keys()
    for key, record in found.items():
        with torch.no_grad():
            own = model.encode(pixels_of(Image.open(paths[key]))[None]).latent_dist
        assert_moments(record, [own.mean[0], own.logvar[0]])


@pytest.mark.gpu
def test_autoencoder_kl(project):
    write_classes(project.data, each=5, suffix="png")
    model = save_autoencoder(project.root / "pipeline/vae")
    result = build_both(project, encoder="diffusers:pipeline")
    assert result.status == 0, result.err
    assert_own_output(model, records(project), project.data)
    dataset = Posteriors("latents", store=project.store, resample=True)
    [batch] = Loader(dataset, 10, shuffle=False, workers=0)
    assert (set(batch), batch["latent"].shape) == ({"key", "latent", "label"}, (10, 4, 8, 12))
    assert [dataset.classes[n] for n in batch["label"]] == ["cat"] * 5 + ["dog"] * 5
    check_conformance(dataset)

    folder = (project.root / "pipeline/vae").rename(project.root / "moved")
    assert build_both(project, encoder="diffusers:moved").json["latents"]["built"] == 0
    from safetensors.torch import save_file

    kept = {name: value for name, value in model.state_dict().items() if "quant" not in name}
    save_file(kept, folder / "diffusion_pytorch_model.safetensors")
    assert "lack quant_conv.bias" in project.try_build().err


def test_autoencoder_kl_on_cifar(project, real_data):
    model = save_autoencoder(project.root / "vae")
    parent = {"recipe": "images", "source": str(real_data / "cifar10/{split}")}
    splits = {"splits": ["train", "test"]}
    result = build_both(project, parent | splits, splits, encoder="diffusers:vae")
    assert result.status == 0, result.err
    for split in splits["splits"]:
        assert_own_output(model, records(project, split=split), real_data / "cifar10" / split)


def test_a_model_by_name_is_fetched_by_a_build_and_never_by_a_plan(project, tmp_path, monkeypatch):
    """Through the real huggingface_hub, and a stand-in for the Hub on loopback."""
    write_classes(project.data, each=1, suffix="png")
    model = save_autoencoder(tmp_path / "published")
    files = {path.name: path.read_bytes() for path in (tmp_path / "published").iterdir()}
    commit, server = "a" * 40, Server()

    def answer(handler):
        if match := re.fullmatch(r"/team/vae/resolve/\w+/(.+)", path := handler.seen.path):
            tag = hashlib.sha256(files[match[1]]).hexdigest()
            return handler.reply(200, files[match[1]], ETag=f'"{tag}"', X_Repo_Commit=commit)
        if "/tree/" in path:
            oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
            return handler.json(
                [{"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files]
            )
        siblings = [{"rfilename": name} for name in files]
        return handler.json({"id": "team/vae", "sha": commit, "siblings": siblings})

    server.intercept = answer
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    try:
        build_both(project)
        project.catalog.write_text(
            project.catalog.read_text().replace("pixels:load", "diffusers:team/vae")
        )
        assert "has not been downloaded" in project.run("plan", "latents").out
        assert not server.requests
        project.build("latents")
    finally:
        server.close()
    assert_own_output(model, records(project), project.data)
    assert project.build("latents", "--offline")["built"] == 0


def test_a_new_upstream_release_rebuilds_only_what_changed(project):
    write_classes(project.data, each=8, suffix="png")
    first = build_both(project).json
    assert first["latents"]["built"] == first["pets"]["built"] > 3
    write_image(project.data / "dog/003.png", seed=1)
    assert project.try_build().json["latents"]["built"] == 1
    expected = pixels_of(Image.open(project.data / "dog/003.png"))
    torch.testing.assert_close(records(project)["dog/003"]["mean"], expected)
    write_image(project.data / "eel/000.png")
    second = project.try_build().json
    assert second["latents"]["built"] == second["pets"]["built"] < 3
    assert Posteriors("latents", store=project.store).classes == ["cat", "dog", "eel"]


@pytest.mark.parametrize("max_count", [1, 9])
def test_images_of_different_sizes_need_a_size(project, max_count):
    wide = write_image(project.data / "cat/0.png", size=(32, 16))
    write_image(project.data / "dog/0.png", size=(8, 8))
    parent = PETS | {"params": {"max_count": max_count}}
    assert "Set `size`" in build_both(project, parent).err
    assert build_both(project, parent, size=8).status == 0
    expected = Image.open(wide).resize((16, 8), Image.Resampling.BICUBIC).crop((4, 0, 12, 8))
    torch.testing.assert_close(records(project)["cat/0"]["mean"], pixels_of(expected))


def test_captions_from_tars_that_lie_elsewhere(project, tmp_path):
    import webdataset

    image = write_image(tmp_path / "one.png").read_bytes()
    project.data.mkdir()
    with webdataset.TarWriter(str(project.data / "0.tar")) as tar:
        for key in "ab":
            tar.write({"__key__": key, "png": image, "txt": f"about {key}\nand more\n"})
    parent = {"recipe": "tars", "source": "data"}
    assert build_both(project, parent).status == 0
    texts = [item["text"] for item in Posteriors("latents", store=project.store)]
    assert texts == ["about a\nand more", "about b\nand more"]

    tar = project.data / "0.tar"
    tar.write_bytes(tar.read_bytes().replace(b"about a", b"about z"))
    pinned = {"from": project.release("pets").ref, "revision": 2}
    assert "0.tar does not match its checksum" in build_both(project, parent, pinned).err


def test_export_keeps_labels(project, tmp_path):
    write_classes(project.data, each=1, suffix="png")
    build_both(project)
    assert project.run("export", "latents", tmp_path / "out").status == 0
    saved = torch.load(tmp_path / "out/dog%2F000.pt")
    assert saved["label"] == 1
    assert torch.equal(saved["mean"], records(project)["dog/000"]["mean"])


def test_the_demo_trains_a_vae_whose_latents_tell_digits_apart(project):
    write_digits(project.data)
    digits = {"recipe": "images", "source": "data/train"}
    project.write_catalog(pets=digits)
    project.build()
    first, last = vae.train("pets", str(project.store), project.root / "vae.pt")
    assert last < first / 3
    result = build_both(project, digits, encoder="shardyard.demo.vae:load", weights="vae.pt")
    assert result.status == 0, result.err
    dataset = Posteriors("latents", store=project.store)
    [batch] = Loader(dataset, len(dataset), workers=0)
    latents = batch["latent"].flatten(1)
    nearest = torch.cdist(latents, latents).fill_diagonal_(torch.inf).argmin(1)
    assert (batch["label"][nearest] == batch["label"]).float().mean() > 0.85


def test_buckets_give_what_images_gives(project):
    sizes = [(40, 20), (21, 40), (30, 29), (90, 20), (20, 33), (16, 16), (35, 16)]
    for number, size in enumerate(sizes):
        write_image(project.data / f"cat/{number}.png", size=size)
    buckets = [[8, 16], [12, 12], [16, 8]]
    result = build_both(project, buckets=buckets)
    assert result.status == 0, result.err
    images = Images("pets", store=project.store, buckets=buckets)
    dataset = Posteriors("latents", store=project.store)
    for key, record in records(project).items():
        image, item = (each[int(key[-1])] for each in (images, dataset))
        torch.testing.assert_close(record["mean"], image["image"] / 127.5 - 1, rtol=0, atol=0.02)
        assert item["original_size"].tolist() == list(sizes[int(key[-1])])[::-1]
        assert torch.equal(item["crop_top_left"], image["crop_top_left"])
    batches = list(Loader(dataset, 4, workers=0, drop_last=False))
    shapes = sorted(tuple(batch["latent"].shape) for batch in batches)
    assert shapes == [(2, 3, 12, 12), (2, 3, 16, 8), (3, 3, 8, 16)]
    assert all(b["crop_top_left"].shape == (len(b["key"]), 2) for b in batches)

    write_image(project.data / "cat/7.png")
    assert project.try_build().json["latents"]["computed"] == 1
    assert Posteriors("latents", store=project.store)[3]["original_size"].tolist() == [20, 90]
    assert "only one of them" in build_both(project, buckets=buckets, size=8).err
    assert "same aspect ratio" in build_both(project, buckets=[[8, 8], [4, 4]]).err


def test_a_split_without_labels_beside_one_with_them(project, tmp_path):
    write_classes(project.data / "train", each=1, suffix="png")
    write_image(project.data / "test/x.png")
    splits = {"splits": ["train", "test"]}
    result = build_both(project, PETS | {"source": "data/{split}"} | splits, splits)
    assert result.status == 0, result.err
    assert Posteriors("latents", "train", store=project.store)[1]["label"] == 1
    assert set(Posteriors("latents", "test", store=project.store)[0]) == {"key", "latent"}
    assert set(records(project, split="test")["x"]) == {"key", "latent", "mean", "logvar"}
    assert project.run("export", "latents", tmp_path / "out").status == 0
