import re
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp

from shardyard_loaders import Images, Loader, Mix
from shardyard_store import ShardyardError
from tests.helpers import REPOSITORY
from tests.loaders.data import flat_keys, keys, write_tars
from tests.loaders.launching import forked

TRAINERS = ["ddp", "lightning", "accelerate", "transformers", "fsdp"]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The data, and for each example a run that stops early and one that goes on from there."""
    root = tmp_path_factory.mktemp("trainers")
    folder = write_tars(root / "data", [21])
    (folder / "classnames.txt").write_text("".join(f"class {n}\n" for n in range(21)))
    options = ["--epochs=3", "--global-batch=4"]
    scripts = [
        [REPOSITORY / f"examples/train_{trainer}.py", folder, root / trainer, *options, *stop]
        for trainer in TRAINERS
        for stop in (["--stop-after=7"], [])
    ]
    imports = [
        "torch._dynamo",
        "lightning",
        "accelerate",
        "transformers.trainer",
        "shardyard_loaders",
    ]
    results = forked(2, scripts, imports=imports)
    return folder, {trainer: results[2 * n : 2 * n + 2] for n, trainer in enumerate(TRAINERS)}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_example_stops_in_mid_epoch_and_resumes_on_two_ranks(trainer, launched):
    folder, results = launched
    runs = []
    for result in results[trainer]:
        assert result.returncode == 0, result.stderr
        runs.append(re.findall(r"rank (\d) epoch (\d) loss \S+ from (\d+)", result.stdout))
    assert len(runs[0]) == 2 * 7

    alone = Loader(Images(folder), 4, workers=0)
    batches = [(str(epoch), batch) for epoch in range(3) for batch in keys(alone)]
    for rank in range(2):
        seen = [(epoch, key) for who, epoch, key in runs[0] + runs[1] if who == str(rank)]
        assert seen == [(epoch, batch[2 * rank]) for epoch, batch in batches]


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_from_a_checkpoint_of_every_step_and_epoch(images, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.seen, self.validated = [], []

        def training_step(self, batch):
            self.seen.append(batch["key"])
            return self.weight * 2

        def validation_step(self, batch):
            self.validated += batch["key"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def fit(callbacks=(), checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        loaders = (Loader(images, 6, shuffle=each, workers=0) for each in (True, False))
        trainer.fit(model := Recorder(), *loaders, ckpt_path=checkpoint)
        return model

    steps = ModelCheckpoint(tmp_path, "step-{step}", every_n_train_steps=1, save_top_k=-1)
    epochs = ModelCheckpoint(tmp_path, "epoch-{step}", save_top_k=-1)
    unbroken, alone = fit([steps, epochs]), Loader(images, 6, workers=0)
    assert unbroken.seen == [batch for _ in range(3) for batch in keys(alone)]
    assert len(unbroken.validated) == 2 * 6 + 3 * 21  # the sanity check, then each epoch
    checkpoints = sorted(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) == 9 + 3
    for checkpoint in checkpoints:
        done = int(checkpoint.stem.rpartition("=")[2])
        assert fit(checkpoint=checkpoint).seen == unbroken.seen[done:], checkpoint.name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_hugging_faces_trainer_resumes_from_every_step(images, others, tmp_path, accumulation):
    from transformers import Trainer, TrainingArguments

    def new_loader():
        # `map` shows what is read, and its noise shows that the seeds are the same.
        def noisy(item):
            read.append(item["key"])
            return {"noise": torch.rand(())}

        mix = Mix({"a": (images.map(noisy), 1), "b": (others.map(noisy), 1)})
        return Loader(mix, 4, steps_per_epoch=5, workers=0)

    class Recorder(torch.nn.Linear):
        def forward(self, key, noise, source):
            seen.append((key, noise.tolist()))
            return {"loss": super().forward(noise[:, None]).square().mean()}

    class OurTrainer(Trainer):
        def get_train_dataloader(self):
            return new_loader()

    def fit(folder, checkpoint=None):
        seen.clear(), read.clear()
        arguments = TrainingArguments(
            tmp_path / folder,
            num_train_epochs=2,
            gradient_accumulation_steps=accumulation,
            save_steps=1,
            use_cpu=True,
            disable_tqdm=True,
        )
        OurTrainer(model := Recorder(1, 1), arguments).train(checkpoint)
        assert read == [key for batch, _ in seen for key in batch]
        return list(seen), model.weight.item()

    seen, read = [], []
    unbroken, weight = fit("unbroken")
    alone = new_loader()
    assert unbroken == [(b["key"], b["noise"].tolist()) for _ in range(2) for b in alone]
    dones = range(1, 10) if accumulation == 1 else (2, 4, 5, 7, 9)
    for step, done in enumerate(dones, 1):
        checkpoint = str(tmp_path / f"unbroken/checkpoint-{step}")
        assert fit("resumed", checkpoint) == (unbroken[done:], weight)


def test_accelerate_skips_from_the_start_of_the_epoch_even_after_a_restore(images):
    from accelerate import skip_first_batches

    expected = Loader(images, 4, workers=0)
    expected.set_epoch(1)
    next(batches := iter(expected))
    next(batches)
    state, rest = expected.state_dict(), keys(batches)
    for restore in (lambda each: each.set_epoch(1), lambda each: each.load_state_dict(state)):
        with Loader(images, 4, workers=1) as loader:
            restore(loader)
            skipping = skip_first_batches(loader, 2)
            assert (len(skipping), keys(skipping), loader.epoch) == (3, rest, 2)
    assert loader.collate_fn([1, 2]).tolist() == [1, 2]
    assert Loader(images, 4, collate_fn=sum).collate_fn([1, 2]) == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("options", [{}, {"repeats": 2, "group_by": [0, 1, 1] * 7}])
def test_distributed_checkpoints_resume_with_an_exclusion(images, tmp_path, options):
    saved = Loader(images, 4, workers=0, **options)
    batches = iter(saved)
    list(islice(batches, 2))
    dcp.save({"loader": saved}, checkpoint_id=tmp_path)
    rest = flat_keys(batches)
    resumed = Loader(images, 4, workers=0, exclude=rest[:1], **options)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    kept = [ours == theirs for ours, theirs in zip(flat_keys(resumed), rest, strict=True)]
    assert kept == [key != rest[0] for key in rest]
    if options:  # it loads only the keys that the new loader's state has
        with pytest.raises(ShardyardError, match="that it was saved with"):
            dcp.load({"loader": Loader(images, 4)}, checkpoint_id=tmp_path)
