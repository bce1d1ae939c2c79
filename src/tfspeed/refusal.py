"""The one type for the reason why a change is not made."""

from dataclasses import dataclass

from tfspeed.place import Place


@dataclass(unsafe_hash=True)
class Refusal(Exception):
    """Says why a rewrite or a setting cannot be used. It may be returned, yielded or raised."""

    code: str  # stable, and listed in the manual
    reason: str
    place: Place | None = None

    def __post_init__(self) -> None:
        super().__init__(self.code, self.reason, self.place)

    def __str__(self) -> str:
        return self.reason

    def at(self, place: Place | None) -> "Refusal":
        """Return a copy that points to `place`."""
        return Refusal(self.code, self.reason, place)
