"""A loader's saved state: its cursor, and everything that decides the order of samples."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from shardyard_loaders.datasets.reader import DatasetInfo
from shardyard_loaders.sampling.order import Shuffle
from shardyard_loaders.sampling.schedule import Cursor, Schedule
from shardyard_store.errors import UsageError
from shardyard_store.releases.documents import Frozen

FORMAT = 1


class SavedSource(Frozen):
    """One dataset of a saved state. `start` and `position` are as in `Cursor`."""

    name: str
    version: str
    samples: PositiveInt
    weight: PositiveFloat | None
    start: NonNegativeInt
    position: NonNegativeInt
    kind: str
    arguments: dict[str, Any]
    """The arguments with which the class `kind` reopens the dataset."""


class SavedState(Frozen):
    """The JSON of `Loader.state_dict`. `Cursor` and `Schedule` explain its fields."""

    format: int
    epoch: NonNegativeInt
    step: NonNegativeInt
    over: bool
    earlier_steps: NonNegativeInt
    seed: int
    shuffle: Shuffle
    drop_last: bool
    global_batch: PositiveInt
    steps_per_epoch: PositiveInt | None
    sources: Annotated[list[SavedSource], Field(min_length=1)]

    @classmethod
    def of(cls, schedule: Schedule, datasets: Sequence[DatasetInfo], cursor: Cursor) -> Self:
        sources = [
            SavedSource(
                name=schedule.names[number],
                version=dataset.version,
                samples=schedule.sizes[number],
                weight=schedule.weights[number] if schedule.weights else None,
                start=cursor.starts[number],
                position=cursor.positions[number],
                kind=dataset.identity.kind,
                arguments=dataset.identity.arguments,
            )
            for number, dataset in enumerate(datasets)
        ]
        return cls(
            format=FORMAT,
            epoch=cursor.epoch,
            step=cursor.step,
            over=cursor.over,
            earlier_steps=cursor.earlier_steps,
            seed=schedule.seed,
            shuffle=schedule.shuffle,
            drop_last=schedule.drop_last,
            global_batch=schedule.global_batch,
            steps_per_epoch=schedule.steps_per_epoch,
            sources=sources,
        )

    @classmethod
    def parse(cls, state: object) -> Self:
        fix = "Pass what `Loader.state_dict()` returned, unchanged."
        if not isinstance(state, Mapping) or "format" not in state:
            raise UsageError(f"This is no loader state. {fix}")
        if state["format"] != FORMAT:
            raise UsageError(
                f"The loader state has format {state['format']!r}, and this Shardyard reads format "
                f"{FORMAT}. Use the Shardyard that saved it, or start the epoch with set_epoch."
            )
        try:
            saved = cls.model_validate(dict(state))
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise UsageError(
                f"The loader state is damaged at {field}: {first['msg']}. {fix}"
            ) from None
        for each in saved.sources:
            begin, end = saved.epoch * each.samples, (saved.epoch + 1) * each.samples
            in_epoch = saved.endless or begin == each.start <= each.position <= end
            if each.position < each.start or not in_epoch:
                raise UsageError(f"The loader state's position lies outside its epoch. {fix}")
        return saved

    @property
    def endless(self) -> bool:
        return self.steps_per_epoch is not None or self.sources[0].weight is not None

    @property
    def cursor(self) -> Cursor:
        starts = tuple(source.start for source in self.sources)
        positions = tuple(source.position for source in self.sources)
        return Cursor(self.epoch, self.step, self.over, self.earlier_steps, starts, positions)

    @property
    def schedule(self) -> Schedule:
        return Schedule(
            names=tuple(source.name for source in self.sources),
            sizes=tuple(source.samples for source in self.sources),
            weights=tuple(source.weight for source in self.sources if source.weight) or None,
            global_batch=self.global_batch,
            seed=self.seed,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            steps_per_epoch=self.steps_per_epoch,
        )

    def check_compatible(self, schedule: Schedule, datasets: Sequence[DatasetInfo]) -> None:
        """Raise unless `schedule` can resume from this state without a repeat or a gap."""
        names = tuple(source.name for source in self.sources)
        if names != schedule.names:
            raise UsageError(
                f"The state was saved for {_describe_sources(names)}, but this loader has "
                f"{_describe_sources(schedule.names)}. Give it the same sources, in the same order."
            )
        for source, dataset in zip(self.sources, datasets, strict=True):
            check_same_data(source, dataset)
        for name in ("seed", "shuffle"):
            if (saved := getattr(self, name)) != (own := getattr(schedule, name)):
                raise UsageError(
                    f"The state was saved with {name}={saved!r}, but this loader has "
                    f"{name}={own!r}, which gives another order. Pass {name}={saved!r}."
                )
        if self.endless != schedule.endless:
            weights = "with" if self.sources[0].weight else "without"
            mix = f", and a Mix {weights} weights" if names[0] else ""
            raise UsageError(
                "The state was saved by a loader whose epochs are of another kind. "
                f"Pass steps_per_epoch={self.steps_per_epoch}{mix}."
            )

    def check_global_batch(self, schedule: Schedule) -> None:
        if self.shuffle == "blocks" and self.global_batch != schedule.global_batch:
            raise UsageError(
                f"The state was saved with a global batch of {self.global_batch}, but this loader "
                f"has one of {schedule.global_batch}, and the order of shuffle='blocks' depends on "
                f"it. Make batch_size times world_size {self.global_batch}, or leave the state "
                "out and start an epoch with set_epoch."
            )


def describe(schedule: Schedule, datasets: Sequence[DatasetInfo], batch_size: int) -> str:
    """Describe everything that decides the order, for ranks to compare."""
    sources = []
    for number, dataset in enumerate(datasets):
        name = f"'{schedule.names[number]}' at " if schedule.names[number] else ""
        weight = f", weight {schedule.weights[number]}" if schedule.weights else ""
        sources.append(f"{name}version {dataset.version} ({dataset.length} samples{weight})")
    options = ("seed", "shuffle", "drop_last", "steps_per_epoch")
    settings = (f"{name}={getattr(schedule, name)!r}" for name in options)
    return ", ".join([*sources, f"batch_size={batch_size}", *settings])


def describe_cursor(cursor: Cursor) -> str:
    positions = " and ".join(map(str, cursor.positions))
    return f"epoch {cursor.epoch}, step {cursor.step} (position {positions})"


def check_same_data(saved: SavedSource, dataset: DatasetInfo) -> None:
    """Raise unless `dataset` holds the samples that the state was saved on."""
    what = f"The state of '{saved.name}'" if saved.name else "The state"
    arguments, data = dict(saved.arguments), saved.arguments.get("data")
    if saved.version != dataset.version:
        if str(data).endswith(f"@{saved.version}"):
            fix = f"Pin the dataset to '{data}'"
        else:
            fix = f"Read the files that {data or 'its folder'} held then"
        raise UsageError(
            f"{what} was saved on version {saved.version}, but {dataset.identity} has version "
            f"{dataset.version}. {fix}, or start the epoch anew with set_epoch."
        )
    # A release's version covers all its splits, so the split is compared too. Data in place may
    # have been moved, which can change its split's name.
    same_split = not str(data).endswith(f"@{saved.version}") or (
        arguments.get("split") == dataset.identity.arguments.get("split")
    )
    if saved.samples != dataset.length or not same_split:
        options = ", ".join(f"{name}={v!r}" for name, v in arguments.items() if name != "data")
        raise UsageError(
            f"{what} was saved on {saved.samples} samples, but {dataset.identity} holds other "
            f"ones, {dataset.length} in all. Open it as it was opened then: {saved.kind} with "
            f"{options}."
        )


def _describe_sources(names: Sequence[str]) -> str:
    return f"a Mix of {', '.join(names)}" if names[0] else "a single dataset"
