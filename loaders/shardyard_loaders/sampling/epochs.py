"""Deciding where each pass of a loader starts."""

import logging

from shardyard_loaders.sampling.schedule import Cursor, Schedule

log = logging.getLogger("shardyard")


class Epochs:
    """Tracks a loader's cursor from pass to pass.

    A finished pass is followed by the next epoch, and an unfinished one starts again. Only the
    first pass after a restore or a skip continues in the middle of an epoch.
    """

    def __init__(self, sources: int) -> None:
        self.cursor = Cursor.epoch_start(0, [0] * sources)
        self._restored = False
        self._requested: int | None = None
        self._advanced_since_request = False
        self._restarted_epoch: int | None = None
        self._has_warned = False

    @property
    def next_epoch(self) -> int:
        return self.cursor.epoch + self.cursor.over if self._requested is None else self._requested

    def set_epoch(self, epoch: int) -> None:
        self._requested, self._advanced_since_request = epoch, False

    def restore(self, cursor: Cursor) -> None:
        self.cursor, self._restored, self._requested = cursor, True, None

    def skip(self, schedule: Schedule, steps: int) -> None:
        """Move on as if the state that is saved `steps` steps from now had been restored."""
        self.cursor, self._restored = schedule.advance(self.cursor_to_save(schedule), steps), True
        if not self._advanced_since_request:
            self._requested = None

    def start_at_step(self, schedule: Schedule, step: int) -> None:
        """Make the next pass begin `step` steps into its epoch."""
        cursor = self._next_start(schedule)
        if cursor.step > step:
            cursor = schedule.start_of(cursor.epoch, cursor)
        self.restore(schedule.advance(cursor, step - cursor.step))

    def begin_pass(self, schedule: Schedule) -> None:
        if not self._has_warned and (message := self._unintended_repeat(schedule)):
            self._has_warned = True
            log.warning(message)
        cursor = self._next_start(schedule)
        # A restored epoch may have no batch left, if it was finished or batches are larger now.
        self.cursor = cursor._replace(over=not schedule.steps_left(cursor))
        self._restored, self._requested = False, None

    def advance(self, cursor: Cursor) -> None:
        self.cursor, self._restored, self._advanced_since_request = cursor, False, True

    def cursor_to_save(self, schedule: Schedule) -> Cursor:
        """Return the cursor for a saved state. It reflects a `set_epoch` after the last batch."""
        if self._requested is None or self._advanced_since_request:
            return self.cursor
        return self._next_start(schedule)

    def _unintended_repeat(self, schedule: Schedule) -> str | None:
        """Describe how the next pass repeats batches, if the script is unlikely to want that."""
        epoch, step = self.cursor.epoch, self.cursor.step
        if self._restored and self.next_epoch < epoch:
            return (
                f"The loader was to resume in epoch {epoch}, but set_epoch({self.next_epoch}) "
                "takes it back. To resume, loop over range(loader.epoch, ...)."
            )
        if self._restored or self._requested is not None or self.cursor.over or not step:
            return None
        is_one_look = step == 1 and self._restarted_epoch != epoch
        self._restarted_epoch = epoch
        if is_one_look or not schedule.shuffle:
            return None
        return (
            f"Epoch {epoch} was left after step {step} of {schedule.length}, so it starts again "
            "with the same batches. For new ones, call set_epoch, pass `steps_per_epoch`, or keep "
            "one iterator."
        )

    def _next_start(self, schedule: Schedule) -> Cursor:
        if self._restored and self.next_epoch == self.cursor.epoch:
            return self.cursor
        return schedule.start_of(self.next_epoch, self.cursor)
