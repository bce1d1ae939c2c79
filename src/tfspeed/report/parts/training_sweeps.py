"""Report what a sweep of learning rates or of batch sizes found."""

from collections.abc import Iterable
from dataclasses import dataclass

from tfspeed.report.blocks import Block, Plot, Series, Table
from tfspeed.report.entries import Part


@dataclass(frozen=True)
class RateSweep(Part):
    KEY = "learning_rate"

    rates: tuple[float, ...]
    losses: tuple[float, ...]  # of each step's own batch
    smoothed: tuple[float, ...]
    slopes: tuple[float, ...]  # of the smoothed loss, for a tenfold rate
    suggestion: float | None = None  # where the loss falls fastest
    lowest_at: float | None = None  # the rate at which it is lowest

    def verdict(self) -> str:
        if self.suggestion is None:
            return f"The loss fell at no learning rate from {self.rates[0]:.2g} to {self.rates[-1]:.2g}."
        return (
            f"The loss falls fastest at a learning rate of {self.suggestion:.2g}, "
            f"and is lowest at {self.lowest_at:.2g}."
        )

    def blocks(self) -> Iterable[Block]:
        each = Series("each batch", tuple(zip(self.rates, self.losses, strict=True)), joined=False)
        yield self._plot("Loss", "loss", self.smoothed, each)
        yield self._plot("Rate of change of the loss", "change for a tenfold rate", self.slopes)

    def _plot(self, title: str, y_label: str, values: tuple[float, ...], *others: Series) -> Plot:
        points = tuple(zip(self.rates, values, strict=True))
        series = [*others, Series("smoothed", points)]
        if chosen := tuple(point for point in points if point[0] == self.suggestion):
            series.append(Series("suggestion", chosen, joined=False, labels=(f"{self.suggestion:.2g}",)))
        # Divergence at the end would flatten all the rest.
        low, high = min(values), max(values[: max(len(values) * 4 // 5, 1)])
        margin = (high - low) / 4 or 1.0
        return Plot(title, "learning rate", y_label, tuple(series), True, (low - margin, high + margin))


@dataclass(frozen=True)
class BatchSize:
    size: int
    examples_per_second: float | None = None
    problem: str = ""  # why it could not be timed


@dataclass(frozen=True)
class BatchSweep(Part):
    KEY = "batch_size"

    sizes: tuple[BatchSize, ...]
    suggestion: int

    def verdict(self) -> str:
        return f"The fastest batch size that fits is {self.suggestion}."

    def blocks(self) -> Iterable[Block]:
        rows = tuple(
            (str(row.size), f"{row.examples_per_second:,.0f}" if row.examples_per_second else "", row.problem)
            for row in self.sizes
        )
        columns = ("batch", "examples a second", "note")
        marked = tuple(number for number, row in enumerate(self.sizes) if row.size == self.suggestion)
        note = "A larger batch is preferred only where its gain clears the noise."
        yield Table("Batch sizes", columns, rows, columns[:2], marked, note)
