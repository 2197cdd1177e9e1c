"""`transformers:` models, against calling them directly."""

import shutil

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.features import build, pretrained, write_captioned
from tests.helpers import write_classes
from tests.posteriors import records

CAPTIONS = {"a": "a cat", "b": "a dog " * 40, "c": "Ein Haus über dem Meer", "d": "word " * 900}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_t5_gives_each_text_the_states_that_it_has_alone(project):
    from transformers import AutoTokenizer, T5EncoderModel

    folder = pretrained("google-t5/t5-small")
    write_captioned(project.data, CAPTIONS)
    result = build(project, model="transformers:google-t5/t5-small", inputs=["text"])
    assert result.status == 0, result.err
    model, tokenize = T5EncoderModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    found = records(project, "features")
    for key, caption in CAPTIONS.items():
        with torch.no_grad():
            [alone] = model(**tokenize(caption, truncation=True, return_tensors="pt"))[0]
        assert_close(found[key]["hidden"], alone)
        assert_close(found[key]["embedding"], alone.mean(0))
    assert (len(found["a"]["hidden"]), len(found["d"]["hidden"])) == (4, 512)


def test_dinov2_gives_what_it_gives_when_called_directly(project):
    from transformers import AutoImageProcessor, AutoModel

    folder = pretrained("facebook/dinov2-small")
    project.data.mkdir()
    china, flower = map(Image.fromarray, load_sample_images().images)
    images = {"china": china, "flower": flower.crop((0, 0, 200, 400))}
    for key, image in images.items():
        image.save(project.data / f"{key}.png")
    result = build(project, model="transformers:facebook/dinov2-small", hidden=True)
    assert result.status == 0, result.err
    model, process = AutoModel.from_pretrained(folder), AutoImageProcessor.from_pretrained(folder)
    for key, record in records(project, "features").items():
        with torch.no_grad():
            direct = model(**process(images[key], return_tensors="pt"))
        assert_close(record["embedding"], direct.pooler_output[0])
        assert_close(record["hidden"], direct.last_hidden_state[0])

    result = build(project, model=f"transformers:{folder}", size=28, hidden=True)
    assert result.status == 0, result.err
    assert records(project, "features")["china"]["hidden"].shape == (1 + 2 * 2, 384)


def test_clip_gives_its_projections_and_a_moved_folder_rebuilds_nothing(project):
    import transformers

    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small["num_attention_heads"] = 2
    config = transformers.CLIPConfig(
        text_config=small | {"vocab_size": 32100, "eos_token_id": 1, "bos_token_id": 0},
        vision_config=small | {"image_size": 8, "patch_size": 4},
        projection_dim=5,
    )
    model, folder = transformers.CLIPModel(config).eval(), project.root / "clip"
    tokenize = transformers.AutoTokenizer.from_pretrained(pretrained("google-t5/t5-small"))
    process = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    for part in (model, tokenize, process):
        part.save_pretrained(folder)
    write_captioned(project.data, {"a": "a cat", "b": "a dog that runs away"})
    with torch.no_grad():
        image = process(Image.open(project.data / "a.png"), return_tensors="pt")
        direct = model(**tokenize("a cat", return_tensors="pt"), **image)
    for name, expected in {"text": direct.text_embeds, "image": direct.image_embeds}.items():
        result = build(project, model="transformers:clip", inputs=[name])
        assert result.status == 0, result.err
        embedding = records(project, "features")["a"]["embedding"]
        assert_close(embedding / embedding.norm(), expected[0])
    shutil.move(folder, project.root / "moved")
    assert build(project, model="transformers:moved").json["features"]["built"] == 0


def test_a_classifier_has_no_pooler_and_none_is_made_up(project):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=8, patch_size=4)
    model = transformers.ViTForImageClassification(config).eval()
    process = transformers.ViTImageProcessor(size=8)
    for part in (model, process):
        part.save_pretrained(project.root / "vit")
    write_classes(project.data, each=1, suffix="png")
    result = build(project, model="transformers:vit")
    assert result.status == 0, result.err
    with torch.no_grad():
        direct = model.vit(**process(Image.open(project.data / "cat/000.png"), return_tensors="pt"))
    assert_close(records(project, "features")["cat/000"]["embedding"], direct[0][0].mean(0))

    kept = {name: value for name, value in model.state_dict().items() if "layernorm" not in name}
    model.save_pretrained(project.root / "vit", state_dict=kept)
    assert "Save the whole model" in " ".join(project.try_build().err.split())


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("google-t5/t5-small", "image", "encodes no images. Set `inputs: [text]`"),
        ("google-t5/t5-small", "width", "`width` is no text"),
        ("facebook/dinov2-small", "text", "encodes no text. Set `inputs: [image]`"),
    ],
)
def test_the_wrong_kind_of_input(project, name, inputs, message):
    pretrained(name)
    write_captioned(project.data, {"a": "a cat"})
    result = build(project, model=f"transformers:{name}", inputs=inputs)
    assert message in " ".join(result.err.split())
