"""A loader's saved state: its cursor, and everything that decides the order of samples."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from shardyard_loaders.datasets.reader import DatasetInfo
from shardyard_loaders.datasets.sampling_options import Source
from shardyard_loaders.datasets.wrappers.by_item import FOREIGN
from shardyard_loaders.sampling.order import Shuffle
from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.schedule import Cursor, Per, Schedule
from shardyard_store.errors import UsageError
from shardyard_store.io.nesting import require_shallow
from shardyard_store.releases.documents import Frozen

FORMAT = 2
"""The newest format. A state that uses none of the fields below is written in format 1."""
_FORMAT_2 = {"repeats", "per"}
_FORMAT_2_OF_SOURCES = {"span", "sample_weights", "weights_by", "groups", "grouped_by"}


class SavedSource(Frozen):
    """One dataset of a saved state. `start` and `position` are as in `Cursor`."""

    name: str
    version: str
    samples: PositiveInt
    weight: PositiveFloat | None
    start: NonNegativeInt
    position: NonNegativeInt
    kind: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The arguments with which the class `kind` reopens the dataset."""
    span: PositiveInt | None = None
    """The positions in one pass. In format 1 they are `samples`."""
    sample_weights: str | None = None
    """A hash of the loader's `weights`, which are too large for a state."""
    weights_by: str | None = None
    groups: str | None = None
    """A hash of the samples' buckets and groups."""
    grouped_by: str | None = None


class SavedState(Frozen):
    """The JSON of `Loader.state_dict`. `Cursor`, `Schedule` and `Source` explain its fields.

    Its keys depend only on the loader's options, and not on `exclude`. torch.distributed.checkpoint
    needs that, because it loads the keys that a loader's own state has.
    """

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
    repeats: PositiveInt = 1
    per: Per = "batch"
    decoder: str | None = None
    """What decoded the JPEGs under `decode="gpu"`. Without that, the key is left out."""

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        sources: Sequence[Source],
        cursor: Cursor,
        decoder: str | None = None,
    ) -> Self:
        saved = [
            SavedSource(
                name=source.name,
                version=source.reader.info.version,
                samples=source.population.size,
                weight=schedule.weights[number] if schedule.weights else None,
                start=cursor.starts[number],
                position=cursor.positions[number],
                kind=source.reader.info.identity.kind,
                arguments=source.reader.info.identity.arguments,
                span=schedule.spans[number],
                sample_weights=source.population.weights_digest,
                weights_by=source.weights_by,
                groups=source.population.groups_digest,
                grouped_by=source.grouped_by,
            )
            for number, source in enumerate(sources)
        ]
        plain = (schedule.repeats, schedule.per) == (1, "batch") and not any(
            each.sample_weights or each.groups for each in saved
        )
        return cls(
            format=1 if plain and not decoder else FORMAT,
            epoch=cursor.epoch,
            step=cursor.step,
            over=cursor.over,
            earlier_steps=cursor.earlier_steps,
            seed=schedule.seed,
            shuffle=schedule.shuffle,
            drop_last=schedule.drop_last,
            global_batch=schedule.global_batch,
            steps_per_epoch=schedule.steps_per_epoch,
            sources=saved,
            repeats=schedule.repeats,
            per=schedule.per,
            decoder=decoder,
        )

    def as_json(self) -> dict[str, Any]:
        newer: Any = dict.fromkeys(_FORMAT_2, True) | {"sources": {"__all__": _FORMAT_2_OF_SOURCES}}
        left_out = (newer if self.format == 1 else {}) | ({} if self.decoder else {"decoder": True})
        return self.model_dump(mode="json", exclude=left_out)

    @classmethod
    def parse(cls, state: object) -> Self:
        fix = "Pass what `Loader.state_dict()` returned, unchanged."
        try:
            require_shallow(dict(state) if isinstance(state, Mapping) else None)
        except ValueError as error:
            raise UsageError(f"The loader state is damaged: {error}. {fix}") from None
        if not isinstance(state, Mapping) or "format" not in state:
            raise UsageError(f"This is no loader state. {fix}")
        if state["format"] not in range(1, FORMAT + 1):
            raise UsageError(
                f"The loader state has format {state['format']!r}, and this Shardyard reads up "
                f"to format {FORMAT}. Use the Shardyard that saved it, or start the epoch with "
                "set_epoch."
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
            lacking = _FORMAT_2 - saved.model_fields_set
            lacking |= _FORMAT_2_OF_SOURCES - each.model_fields_set
            if saved.format == 2 and lacking:
                raise UsageError(
                    f"The loader state lacks '{min(lacking)}'. {fix} Under "
                    "torch.distributed.checkpoint, give the loader the weights, repeats, "
                    "group_by, buckets and Mix(per=...) that it was saved with."
                )
            span = each.span or each.samples
            begin, end = saved.epoch * span, (saved.epoch + 1) * span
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

    def schedule(self, populations: tuple[Population, ...]) -> Schedule:
        return Schedule(
            names=tuple(source.name for source in self.sources),
            populations=populations,
            weights=self._weights,
            global_batch=self.global_batch,
            seed=self.seed,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            steps_per_epoch=self.steps_per_epoch,
            repeats=self.repeats,
            per=self.per,
        )

    def check_compatible(self, schedule: Schedule, sources: Sequence[Source]) -> None:
        """Raise unless `schedule` can resume from this state without a repeat or a gap."""
        names = tuple(source.name for source in self.sources)
        if names != schedule.names:
            raise UsageError(
                f"The state was saved for {_describe_sources(names)}, but this loader has "
                f"{_describe_sources(schedule.names)}. Give it the same sources, in the same order."
            )
        for saved_source, source in zip(self.sources, sources, strict=True):
            check_same_data(saved_source, source.reader.info)
            check_same_sampling(saved_source, source)
        # With groups, drop_last decides which batches there are to interleave.
        for name in ("seed", "shuffle", "repeats", "per", *["drop_last"] * self._grouped):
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
        if (self.shuffle, self.per) == ("blocks", "sample") and self._weights != schedule.weights:
            raise UsageError(
                f"The state was saved with the Mix's weights {self._weights}, and the order of "
                "shuffle='blocks' with per='sample' depends on them. Give the same weights."
            )

    def check_global_batch(self, schedule: Schedule) -> None:
        if self.global_batch == schedule.global_batch:
            return
        if self.shuffle == "blocks" or self._grouped:
            order = "buckets and group_by" if self._grouped else "shuffle='blocks'"
            raise UsageError(
                f"The state was saved with a global batch of {self.global_batch}, but this loader "
                f"has one of {schedule.global_batch}, and the order of {order} depends on "
                f"it. Make batch_size times world_size {self.global_batch}, or leave the state "
                "out and start an epoch with set_epoch."
            )

    @property
    def _weights(self) -> tuple[float, ...] | None:
        return tuple(source.weight for source in self.sources if source.weight) or None

    @property
    def _grouped(self) -> bool:
        return any(source.groups for source in self.sources)


def describe(schedule: Schedule, sources: Sequence[Source], batch_size: int) -> str:
    """Describe everything that decides the order, for ranks to compare."""
    described = []
    for number, source in enumerate(sources):
        population, name = source.population, f"'{source.name}' at " if source.name else ""
        facts = {
            "weight": schedule.weights[number] if schedule.weights else None,
            "weights": population.weights_digest,
            "groups": population.groups_digest,
            "exclude": population.excluded_digest,
        }
        shown = "".join(f", {fact} {value}" for fact, value in facts.items() if value)
        version = source.reader.info.version or "none"
        described.append(f"{name}version {version} ({population.size} samples{shown})")
    options = ("seed", "shuffle", "drop_last", "steps_per_epoch", "repeats", "per")
    settings = (f"{name}={getattr(schedule, name)!r}" for name in options)
    return ", ".join([*described, f"batch_size={batch_size}", *settings])


def describe_cursor(cursor: Cursor) -> str:
    positions = " and ".join(map(str, cursor.positions))
    return f"epoch {cursor.epoch}, step {cursor.step} (position {positions})"


def check_same_data(saved: SavedSource, dataset: DatasetInfo) -> None:
    """Raise unless `dataset` holds the samples that the state was saved on."""
    what = f"The state of '{saved.name}'" if saved.name else "The state"
    arguments, data = dict(saved.arguments), saved.arguments.get("data")
    kinds = (saved.kind, dataset.identity.kind)
    # Our classes can read each other's samples, and their versions tell whether they do.
    if kinds[0] != kinds[1] and any(kind.startswith(FOREIGN) for kind in kinds):
        then, now = (kind.removeprefix(FOREIGN) for kind in kinds)
        raise UsageError(
            f"{what} was saved on a dataset of the type {then}, but this loader has a {now}. "
            "Give it the same dataset, or start the epoch anew with set_epoch."
        )
    if saved.version != dataset.version:
        if str(data).endswith(f"@{saved.version}"):
            fix = f"Pin the dataset to '{data}'"
        elif data is None:
            fix = "Open the same data, with the same rows, as then"
        else:
            fix = f"Read the files that {data} held then"
        raise UsageError(
            f"{what} was saved on version {saved.version or 'none'}, but {dataset.identity} has "
            f"version {dataset.version or 'none'}. {fix}, or start the epoch anew with set_epoch."
        )
    # A release's version covers all its splits, so the split is compared too. Data in place may
    # have been moved, which can change its split's name.
    same_split = not str(data).endswith(f"@{saved.version}") or (
        arguments.get("split") == dataset.identity.arguments.get("split")
    )
    if saved.samples != dataset.length or not same_split:
        options = ", ".join(f"{name}={v!r}" for name, v in arguments.items() if name != "data")
        opened = f": {saved.kind} with {options}" if data else ""
        raise UsageError(
            f"{what} was saved on {saved.samples} samples, but {dataset.identity} holds other "
            f"ones, {dataset.length} in all. Open it as it was opened then{opened}."
        )


def check_same_sampling(saved: SavedSource, source: Source) -> None:
    """Raise unless `source` has the weights and groups that the state was saved with."""
    what = f"The state of '{saved.name}'" if saved.name else "The state"
    population = source.population
    for argument, things, then, name, now in (
        ("weights", "weights", saved.sample_weights, saved.weights_by, population.weights_digest),
        ("group_by", "groups or buckets", saved.groups, saved.grouped_by, population.groups_digest),
    ):
        if then == now:
            continue
        if then is None:
            cause, fix = f"without {things}, but this loader has some", f"Leave {argument} out"
        else:
            cause = f"with {things}, but this loader has {'other ones' if now else 'none'}"
            fix = f"Pass {argument}={name!r}" if name else f"Pass the same {argument}"
        raise UsageError(
            f"{what} was saved {cause}, which gives another order. {fix} and open the dataset as "
            "it was opened then, or start the epoch anew with set_epoch."
        )


def _describe_sources(names: Sequence[str]) -> str:
    return f"a Mix of {', '.join(names)}" if names[0] else "a single dataset"
