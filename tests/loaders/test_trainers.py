import re

import pytest
import torch

from shardyard_loaders import Images, Loader
from tests.helpers import REPOSITORY
from tests.loaders.data import keys, write_tars
from tests.loaders.launching import forked

TRAINERS = ["ddp", "lightning", "accelerate"]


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
    imports = ["torch._dynamo", "lightning", "accelerate", "shardyard_loaders"]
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
