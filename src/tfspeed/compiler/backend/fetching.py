"""Write the stages that take the rows of the user's generator as `fetch-rows` has specified."""

import functools
from dataclasses import replace

from tfspeed.compiler.analysis.generators import FETCH, LEAD, generator_of, next_row_call
from tfspeed.compiler.backend.write import write
from tfspeed.compiler.ir import Function, Kind, Stage, Value, edit
from tfspeed.compiler.ir.ops import memoized
from tfspeed.compiler.ir.stages import after, stacked_spec
from tfspeed.internals.data import datasets
from tfspeed.internals.data.generators import GeneratorState
from tfspeed.internals.graph import python_calls
from tfspeed.runtime.generator_rows import RowReader


@memoized
def spelled_out(stage: Stage) -> list[Stage]:
    """Return plain stages that do the same, in the order of the data."""
    generator, call, size = generator_of(stage), next_row_call(stage), stage.arguments[FETCH]
    assert generator is not None
    assert call is not None
    state = GeneratorState.of(token := call.attr("token"))
    assert state is not None
    reader = RowReader(state, rows := datasets.flat_specs(stage.spec))
    in_chunks = size > 1
    read = functools.partial(reader.chunk, size, stage.number(LEAD)) if in_chunks else reader.one
    specs = stacked_spec(stage.spec) if in_chunks else tuple(rows)

    results = tuple(Value(spec.dtype, spec.shape) for spec in specs)
    faster = replace(call, outputs=results).with_attrs(token=python_calls.register_unconverted(token, read))
    advance = Function(generator.functions["next_func"][0].arguments, (faster,), results)
    changed = replace(generator, functions={**generator.functions, "next_func": (advance,)})
    if stage.direct:
        changed = changed.with_bodies(lambda body: body.with_trace(write(body, direct=True)))
    changed = changed.with_attrs(output_shapes=[spec.shape for spec in specs])
    function = edit.with_each_op(
        stage.functions["f"], lambda op: changed if op.done is generator.done else op
    )
    fetching = replace(
        stage, functions={"f": function}, arguments={}, spec=specs if in_chunks else stage.spec
    )
    return [fetching, after(fetching, Kind.UNBATCH, stage.spec)] if in_chunks else [fetching]
