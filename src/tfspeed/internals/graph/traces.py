"""Read the host's events from a profiler's trace."""

from collections.abc import Iterator
from pathlib import Path

from tensorflow.tsl.profiler.protobuf import xplane_pb2


def events(trace: Path) -> Iterator[tuple[str, float]]:
    """Yield each event's name and seconds. An op's event is named `name:Type`."""
    for plane in xplane_pb2.XSpace.FromString(trace.read_bytes()).planes:
        names = {number: metadata.name for number, metadata in plane.event_metadata.items()}
        for line in plane.lines:
            for event in line.events:
                yield names[event.metadata_id], event.duration_ps / 1e12
