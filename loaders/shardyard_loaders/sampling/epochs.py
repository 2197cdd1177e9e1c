"""The rules by which one pass follows another."""

from shardyard_loaders.sampling.schedule import Cursor, Schedule


class Epochs:
    """A finished pass is followed by the next epoch, and an unfinished one starts again.

    Only the first pass after a restore goes on in the middle of an epoch.
    """

    def __init__(self, sources: int) -> None:
        self.place = Cursor.opening(0, [0] * sources)
        self._restored = False
        self._chosen: int | None = None
        self._moved_since_choice = False

    @property
    def next_epoch(self) -> int:
        return self.place.epoch + self.place.over if self._chosen is None else self._chosen

    def choose(self, epoch: int) -> None:
        self._chosen, self._moved_since_choice = epoch, False

    def restore(self, place: Cursor) -> None:
        self.place, self._restored, self._chosen = place, True, None

    def begin_pass(self, schedule: Schedule) -> None:
        place = self._next_start(schedule)
        # A restored epoch may have no batch left: it was over, or batches are larger now.
        self.place = place._replace(over=not schedule.steps_left(place))
        self._restored, self._chosen = False, None

    def advance(self, place: Cursor) -> None:
        self.place, self._moved_since_choice = place, True

    def to_save(self, schedule: Schedule) -> Cursor:
        if self._chosen is None or self._moved_since_choice:
            return self.place
        return self._next_start(schedule)

    def _next_start(self, schedule: Schedule) -> Cursor:
        if self._restored and self.next_epoch == self.place.epoch:
            return self.place
        return schedule.start_of(self.next_epoch, self.place)
