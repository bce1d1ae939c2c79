"""Apply `parallel-map` to maps that read or decode files. No batching reaches those, so it is tried early."""

from tfspeed.compiler.analysis.facts import Facts
from tfspeed.compiler.ir import Map, Stage, families
from tfspeed.compiler.passes.concurrency.parallel_map import parallel_map
from tfspeed.compiler.rewriting.proposal import Proposals

_DECODERS = families.names(
    "ReadFile DecodeJpeg DecodePng DecodeImage DecodeGif DecodeBmp DecodeWebP DecodeWav"
)


def parallel_decode(stage: Stage, facts: Facts) -> Proposals:
    if isinstance(stage, Map) and any(op.type in _DECODERS for op in stage.all_ops()):
        yield from parallel_map(stage, facts)
