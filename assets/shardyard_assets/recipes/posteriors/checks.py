"""The sample table of posteriors, its checks, and the latent statistics computed from it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_assets.recipes.interface import SchemaError
from shardyard_assets.recipes.posteriors.params import PosteriorsParams
from shardyard_assets.recipes.split_tables import SplitTable, all_shards
from shardyard_store.formats.posteriors.record import Floats, Posterior

if TYPE_CHECKING:
    from pandera.pyarrow import DataFrameSchema

_PER_CHANNEL = pa.list_(pa.float32())
COLUMNS = {
    "channels": pa.int32(),
    "steps": pa.int32(),  # a sequence's stored steps, or an image's height times width
    "length": pa.int32(),  # the number of valid steps
    "frames": pa.int64(),
    "finite": pa.bool_(),
    "clamped": pa.bool_(),
    "logvar_min": pa.float32(),
    "logvar_max": pa.float32(),
    "captions": pa.list_(pa.string()),
    "label": pa.int64(),
    "latent_mean": _PER_CHANNEL,
    "latent_variance": _PER_CHANNEL,
    "mean_mean": _PER_CHANNEL,
    "mean_variance": _PER_CHANNEL,
}

_COLLAPSE_RATIO = 0.02
"""A channel has collapsed to noise if its means' deviation is under this share of its draws'."""
_CHANNELS_HINT = "an encoder's output must be (B, steps, channels), or (B, channels, h, w)"
_LOGVAR_HINT = "clamp it in the encoder, or widen `logvar_range` in `params`"


def describe(posterior: Posterior) -> dict[str, Any]:
    """A posterior's values for `COLUMNS`. If it has no moments, its draw is used as the mean."""
    latent, moments = _by_step(posterior.latent), posterior.moments
    length = len(latent) if posterior.length is None else posterior.length
    row = {
        "channels": latent.shape[1],
        "steps": len(latent),
        "length": length,
        "frames": posterior.frames,
        "clamped": posterior.clamped,
        "finite": all(np.isfinite(each).all() for each in (latent, *(moments or ()))),
        "logvar_min": float(moments.logvar.min()) if moments else None,
        "logvar_max": float(moments.logvar.max()) if moments else None,
        "captions": posterior.captions and [each.text for each in posterior.captions],
        "label": posterior.label if isinstance(posterior.label, int) else None,
    }
    with np.errstate(all="ignore"):  # the column `finite` reports NaN and infinity
        for name, values in (
            ("latent", latent),
            ("mean", _by_step(moments.mean) if moments else latent),
        ):
            row[f"{name}_mean"] = values[:length].mean(0, np.float64).astype(np.float32)
            row[f"{name}_variance"] = values[:length].var(0, np.float64).astype(np.float32)
    return row


def shard_schema(params: PosteriorsParams, *, captioned: bool) -> "DataFrameSchema":
    from pandera.pyarrow import Check, Column, DataFrameSchema

    def check(test: Any, name: str) -> Any:
        return Check(lambda data: test(data.table[data.key], data.table), error=name)

    low, high = params.logvar_range
    overflow = ", or store it with `dtype: float32`" if params.dtype == "float16" else ""
    in_range = check(
        lambda logvar, _: pc.invert(_outside(logvar, low, high)),
        f"log-variance in {low:g}..{high:g} ({_LOGVAR_HINT})",
    )
    checks = {
        "finite": check(
            lambda finite, _: finite, f"finite values (fix the encoder's NaN or inf{overflow})"
        ),
        "channels": check(
            lambda counts, _: pc.equal(counts, pc.min(counts)),
            f"one channel count ({_CHANNELS_HINT})",
        ),
        "length": check(
            lambda n, table: pc.and_(pc.greater(n, 0), pc.less_equal(n, table["steps"])),
            "length within the stored steps",
        ),
        "logvar_min": in_range,
        "logvar_max": in_range,
    }
    optional = {"logvar_min", "logvar_max", "label", "captions"}
    if captioned:
        optional.remove("captions")
        checks["captions"] = check(
            lambda captions, _: pc.greater(pc.list_value_length(captions), 0), "captions present"
        )
    # `finite` is checked first, because NaN or infinity also makes other checks fail.
    return DataFrameSchema(
        {
            name: Column(COLUMNS[name], checks.get(name), nullable=name in optional)
            for name in dict.fromkeys([*checks, *optional & {"label", "captions"}])
        }
    )


def check_release(splits: Mapping[str, SplitTable], params: PosteriorsParams) -> list[str]:
    """Run the checks that need all shards, and return the warnings.

    `logvar_range` is checked again, because it may have been narrowed since the shards were built.
    """
    if not (samples := sum(split.samples for split in splits.values())):
        return []
    low, high = params.logvar_range
    channels: Counter[int] = Counter()
    outside: dict[str, dict[str, Any]] = {"logvar_min": {}, "logvar_max": {}}
    clamped, without = 0, 0
    for table in all_shards(splits.values()):
        channels.update(table["channels"].to_numpy().tolist())
        for name, row in outside.items():
            outside[name] = row or _first_row(table, _outside(table[name], low, high))
        clamped += pc.sum(table["clamped"]).as_py() or 0
        without += table["logvar_min"].null_count
    usual = max(sorted(channels), key=channels.__getitem__)
    if len(channels) > 1:
        row = _first_match(splits, pc.field("channels") != usual)
        raise SchemaError(
            f"'{row['key']}' has {row['channels']} channels, and most samples have {usual}. "
            f"There must be one channel count: {_CHANNELS_HINT}."
        )
    for name, row in outside.items():
        if row:
            raise SchemaError(
                f"The log-variance of '{row['key']}' reaches {row[name]:g}, which is outside "
                f"{low:g}..{high:g}: {_LOGVAR_HINT}."
            )
    warnings = []
    if clamped:
        warnings.append(
            f"In {clamped:,} of {samples:,} files, m_len is above the stored steps. "
            "`lengths` is clamped to them, and `frames` keeps m_len."
        )
    if 0 < without < samples:
        row = _first_match(splits, pc.field("logvar_min").is_null())
        warnings.append(
            f"{without:,} of {samples:,} samples, such as {row['source']}, have no 'mean' "
            "and 'logvar', so the release cannot be resampled."
        )
    means, draws = (_pooled(_statistics_splits(splits), name) for name in ("mean", "latent"))
    if collapsed := np.flatnonzero(means.std <= _COLLAPSE_RATIO * draws.std).tolist():
        shown = ", ".join(map(str, collapsed[:10])) + (", ..." if collapsed[10:] else "")
        warnings.append(
            f"{len(collapsed)} of {usual} latent channels have collapsed ({shown}): their mean "
            "hardly depends on the sample. Check the encoder's weights and its training."
        )
    return warnings


def latent_statistics(splits: Mapping[str, SplitTable]) -> dict[str, Any]:
    draws = _pooled(_statistics_splits(splits), "latent")
    without = sum(table["logvar_min"].null_count for table in all_shards(splits.values()))
    return {
        "channels": len(draws.mean),
        "mean": draws.mean.tolist(),
        "std": draws.std.tolist(),
        "without_moments": without,
    }


@dataclass(frozen=True)
class _Pooled:
    mean: npt.NDArray[np.float64]
    std: npt.NDArray[np.float64]


def _pooled(splits: Sequence[SplitTable], name: str) -> _Pooled:
    """Each channel's mean and deviation over all valid steps, pooled from the samples' own."""

    def shards() -> Iterator[tuple[Floats, Floats, npt.NDArray[np.float64]]]:
        for table in all_shards(splits):
            means, variances = (
                pc.list_flatten(table[f"{name}_{each}"]).to_numpy().reshape(len(table), -1)
                for each in ("mean", "variance")
            )
            yield means, variances, table["length"].to_numpy().astype(np.float64)

    mean = _average((means, weights) for means, _, weights in shards())
    spread = ((variances + (means - mean) ** 2, weights) for means, variances, weights in shards())
    return _Pooled(mean, np.sqrt(_average(spread)))


def _average(parts: Iterable[tuple[Floats, npt.NDArray[np.float64]]]) -> npt.NDArray[np.float64]:
    """Give `np.average` of all the parts' rows to the last bit, since it enters the version.

    NumPy adds rows in turn, so a running sum can stand for those so far. It adds a single column
    pairwise, so with one channel every term is kept.
    """
    terms: list[npt.NDArray[np.float64]] = []
    total = 0.0
    for values, weights in parts:
        terms.append(values * weights[:, None])
        total += weights.sum()
        if values.shape[1] > 1:
            terms = [np.concatenate(terms).sum(0, keepdims=True)]
    average: npt.NDArray[np.float64] = np.concatenate(terms).sum(0) / total
    return average


def _statistics_splits(splits: Mapping[str, SplitTable]) -> list[SplitTable]:
    """The splits to take statistics from: `train`, or all if there is no such split.

    Training normalises with these statistics, so the other splits must not leak into them.
    """
    train = splits.get("train")
    return [train] if train and train.samples else list(splits.values())


def _by_step(values: Floats) -> Floats:
    """View a latent as (steps, channels). An image's steps are its pixels."""
    return values if values.ndim == 2 else values.reshape(len(values), -1).T


def _outside(values: pa.ChunkedArray, low: float, high: float) -> pa.ChunkedArray:
    return pc.fill_null(pc.or_(pc.less(values, low), pc.greater(values, high)), False)


def _first_row(table: pa.Table, where: pa.ChunkedArray) -> dict[str, Any]:
    index = pc.index(where, True).as_py()
    return {} if index < 0 else dict(table.slice(index, 1).to_pylist()[0])


def _first_match(splits: Mapping[str, SplitTable], where: pc.Expression) -> dict[str, Any]:
    found = (table.filter(where)[:1].to_pylist() for table in all_shards(splits.values()))
    return next(dict(rows[0]) for rows in found if rows)
