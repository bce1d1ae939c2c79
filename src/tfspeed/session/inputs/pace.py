"""Check that a fast form improves the job's own pace, by letting the two forms take turns on real epochs."""

from dataclasses import dataclass, field

from tfspeed.experiment.statistics import WORTHWHILE_GAIN, Comparison

# A job that waits for less than this share of its time cannot have been held up by its input.
_SHARE_WAITED = 0.25
_CLEAR_GAIN = 1.15
_MOST_TURNS = 3
# A turn of the pipeline as written may cost an epoch, which must be a small part of what is left.
_EPOCHS_FOR_A_TURN = 30


@dataclass
class PaceCheck:
    """Holds the job's seconds for each element, in each epoch that no search or warming up disturbed."""

    as_written: list[float] = field(default_factory=list)
    fast: list[float] = field(default_factory=list)
    _waited: float = 0  # for each element, in the last epoch of the fast form

    def note_epoch(self, is_fast: bool, seconds: float, waited: float) -> None:
        (self.fast if is_fast else self.as_written).append(seconds)
        self._waited = waited if is_fast else self._waited

    @property
    def times(self) -> Comparison:
        pairs = min(len(self.as_written), len(self.fast), _MOST_TURNS)
        return Comparison(tuple(self.as_written[:pairs]), tuple(self.fast[:pairs]))

    @property
    def has_lost(self) -> bool:
        """Whether the job is slower with the fast form, in at least two pairs of epochs."""
        times = self.times
        pairs = list(zip(times.baseline, times.candidate, strict=True))
        return len(pairs) > 1 and all(new > old * WORTHWHILE_GAIN for old, new in pairs)

    def needs_a_turn(self, alone: float | None, epochs_left: float) -> bool:
        """Return whether the next epoch should be read as written, which `alone` takes for each element."""
        if len(self.as_written) >= min(len(self.fast), _MOST_TURNS) or (self.times.gain or 0) > _CLEAR_GAIN:
            return False
        if self._waited < _SHARE_WAITED * self.fast[-1] or (alone and self.fast[-1] < alone / 2):
            return False
        looks_slower = (self.times.gain or 1) < 1 or (alone is not None and self._waited > alone)
        return looks_slower or epochs_left >= _EPOCHS_FOR_A_TURN
