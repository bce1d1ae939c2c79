"""Take an epoch's steps on JAX in groups, each of which is one loop on the device.

Keras's own scan has a fixed length. This loop is told how many of its batches are real, so one compiled
program serves every group, also the one that ends an epoch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tfspeed.refusal import Refusal
from tfspeed.training.step.on_jax.steps import JitStep, flattened
from tfspeed.training.step.single_step import Progress

_MOST_BYTES = 8 << 20  # of a group's batches


class JitLoop:
    """Runs a step on up to `size` batches of one form. The step's own trace is used, as Keras has made it."""

    def __init__(self, step: JitStep, batch: Any, size: int) -> None:
        parts, self.form = flattened(batch)
        if not all(isinstance(part, np.ndarray | jax.Array) for part in parts):
            raise Refusal("not-dense", "only batches of arrays are taken in groups")
        self.size = min(size, _MOST_BYTES // max(sum(part.nbytes for part in parts), 1))
        if self.size < 2:
            raise Refusal("long-step", "a batch is so large that copying it into a group would cost more")
        structure = self.form[0]

        def steps_in_a_group(state: Any, stacks: list[Any], count: Any) -> tuple[Any, Any]:
            def take(index: Any, state: Any) -> tuple[Any, Any]:
                parts = [jax.lax.dynamic_index_in_dim(stack, index, keepdims=False) for stack in stacks]
                # XLA must not fuse the step with its surroundings, which could change the last bits.
                return step.pure(*jax.lax.optimization_barrier((state, structure.unflatten(parts))))

            logs = jax.tree.map(jnp.zeros_like, jax.eval_shape(take, 0, state)[0])
            return jax.lax.fori_loop(0, count, lambda index, last: take(index, last[1]), (logs, state))

        self._function = jax.jit(steps_in_a_group, donate_argnums=0)

    def pure(self, state: Any, batches: list[list[Any]]) -> tuple[Any, Any]:
        """Return the last logs and the state after these flattened batches."""
        stacks = [self._stacked(parts) for parts in zip(*batches, strict=True)]
        return self._function(state, stacks, np.int32(len(batches)))

    def _stacked(self, parts: tuple[Any, ...]) -> Any:
        if isinstance(parts[0], jax.Array):
            return jnp.stack([*parts, *parts[:1] * (self.size - len(parts))])
        stack = np.zeros((self.size, *parts[0].shape), parts[0].dtype)
        for index, part in enumerate(parts):
            stack[index] = part
        return stack


def _kept(part: Any) -> Any:
    """On a CPU, JAX's array may share the memory of a generator's, which the next batch overwrites."""
    is_on_host = not isinstance(part, np.ndarray) and jax.default_backend() == "cpu"
    return np.array(part) if is_on_host else part


@dataclass(eq=False)
class JitRunner:
    """Takes batches of the usual form in groups, and others singly."""

    step: JitStep
    # Gives the loop for a batch that `step` has taken, or None where there can be none.
    loop_for: Callable[[Any], JitLoop | None] | None = None
    _loop: JitLoop | None = None
    has_ended: bool = False

    def begin_epoch(self) -> None:
        self.has_ended = False

    def run(self, batch: Any) -> Any:
        """Take one step on this batch, outside the loop."""
        logs = self.step.run(batch)
        self.loop_on(batch)
        return logs

    def loop_on(self, batch: Any, head_start: int = 0) -> None:
        """Take such batches in a loop from now on, unless there is one. `step` must have run on this one."""
        if self.loop_for is not None:
            self._loop, self.loop_for = self.loop_for(batch), None

    def advance(self, iterator: Iterator[Any], index: int, room: int) -> Progress:
        """Take a group of at most `room` steps."""
        if self.has_ended:
            raise StopIteration  # Some inputs would go on if they were asked again.
        if (loop := self._loop) is None or room == 1:
            return 1, self.run(next(iterator))
        batches: list[list[Any]] = []
        others, logs = list[Any](), None
        try:
            while len(batches) < min(room, loop.size) and not others:
                parts, form = flattened(batch := next(iterator))
                if form != loop.form:
                    others.append(batch)
                else:
                    batches.append([_kept(part) for part in parts])
                if self.step.model.stop_training:
                    break
        except StopIteration:
            self.has_ended = True
        finally:
            # If the input fails, the steps before its error are still taken.
            if batches:
                logs = self.step.call(loop.pure, batches)
        for batch in others:
            logs = self.step.run(batch)
        return len(batches) + len(others), logs
