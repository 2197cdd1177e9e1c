"""A recipe of your own: each CSV file of readings becomes a shard of equal windows."""

import hashlib
import io
from collections.abc import Iterator

import numpy as np
from pydantic import PositiveInt

from shardyard_assets.recipes import Listing, Params, ShardJob, SourceAccess, SplitSource
from shardyard_assets.recipes.records import Record, RecordRecipe


class SensorParams(Params):
    length: PositiveInt = 32


class SensorLogs(RecordRecipe[SensorParams]):
    Params = SensorParams

    def list_inputs(self, source: SplitSource, access: SourceAccess) -> Listing:
        return access.files(source, [".csv"])

    def records(self, job: ShardJob) -> Iterator[Record]:
        length = self.params.length
        for log in job.inputs():
            rows = np.loadtxt(io.BytesIO(job.read(log)), np.float32, delimiter=",", ndmin=2)
            for start in range(0, len(rows), length):
                key, window = f"{log.key}/{start:06d}", rows[start : start + length]
                if len(window) < length or not np.isfinite(window).all():
                    job.reject(key, log.source, f"the window at row {start} is incomplete")
                    continue
                content_hash = hashlib.sha256(window.tobytes()).hexdigest()
                yield Record(key, log.source, content_hash, {"readings": window, "start": start})
