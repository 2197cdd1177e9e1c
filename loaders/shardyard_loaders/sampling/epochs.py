"""Deciding where each pass of a loader starts."""

from shardyard_loaders.sampling.schedule import Cursor, Schedule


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

    def _next_start(self, schedule: Schedule) -> Cursor:
        if self._restored and self.next_epoch == self.cursor.epoch:
            return self.cursor
        return schedule.start_of(self.next_epoch, self.cursor)
