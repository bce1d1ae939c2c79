"""Tell whether a pipeline as written reads a file only when its reader asks for the element.

By default tf.data reads ahead by as much as its autotuner likes, so a program cannot count on the moment
at which a file is read. Options switch that off, and then it can.
"""

import tensorflow as tf

from tfspeed.compiler.ir import families
from tfspeed.compiler.ir.kinds import Kind
from tfspeed.compiler.ir.ops import CACHED
from tfspeed.compiler.ir.stages import Stage, ops_in, walk


def is_on_demand(root: Stage) -> bool:
    last = next((s.owner for s in walk(root) if s.kind is Kind.OPTIONS and s.owner is not None), None)
    if last is None or any(map(_is_users_buffer, walk(root))):
        return False
    options = last.options()
    rewrites = options.experimental_optimization
    by_default = rewrites.inject_prefetch is None and rewrites.apply_default_optimizations is not False
    return options.autotune.enabled is False or not (rewrites.inject_prefetch or by_default)


def _is_users_buffer(stage: Stage) -> bool:
    # The user's arguments are tensors, and ours are numbers.
    name = "buffer_size" if stage.kind is Kind.PREFETCH else "num_parallel_calls"
    return tf.is_tensor(stage.arguments.get(name)) and stage.number(name) != 0


def may_read_files(end: Stage) -> bool:
    return any(op.type in families.FILE_READS or CACHED in op.attrs for op in ops_in(end))
