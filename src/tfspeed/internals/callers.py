"""Tell from the stack what a program may do with a dataset or an iterator. Imports no TensorFlow."""

import dis
import enum
import functools
import itertools
import sys
from types import CodeType, FrameType

from tfspeed.internals.frames import INSTALLED, module_of, outwards

# Their frames lie between the code that asks for a stage or an iterator and its making.
_GO_BETWEENS = (
    "tensorflow.python.data.",
    "tensorflow.python.util.",
    "tfspeed.internals.",
    *(f"tfspeed.session.{name}" for name in ("hooks", "dispatch", "input_optimizer", "inputs.")),
)
# These read a dataset, and let nobody else have what they make of it.
_READERS = ("keras.src.", "tf_keras.src.", "tensorflow.python.distribute.", "tfspeed.")
_LIBRARIES = (*_READERS, "tensorflow.")
# These make a dataset a value inside another one.
_EMBEDDERS = tuple(
    f"tensorflow.python.data.ops.{name}"
    for name in ("structured_function", "from_tensors_op", "from_tensor_slices_op")
)
_NAMING = ("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")
_ATTRIBUTES, _VARIABLES = (
    ("LOAD_ATTR", "LOAD_METHOD"),
    ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST"),
)
_LOOPING = ("GET_ITER", "GET_YIELD_FROM_ITER")
_CONSUMERS = ("list", "tuple", "sum", "min", "max", "sorted")
_WRAPPERS = ("enumerate", "zip", "itertools", "islice")
# The errors that a bad example raises, as against those of the machine or the network.
DATA_ERRORS = tuple(
    f"{name}Error"
    for name in ("InvalidArgument", "DataLoss", "NotFound", "FailedPrecondition", "Unimplemented", "Unknown")
)


class Holder(enum.Enum):
    """Says how a program holds an iterator, and so could save it, or read on after an error."""

    ITER = enum.auto()  # from `iter(dataset)`
    NUMPY = enum.auto()  # from `dataset.as_numpy_iterator()`


def _asking() -> tuple[FrameType | None, Holder]:
    """Return the frame that has asked for a stage or an iterator, and how it would hold an iterator."""
    holder = Holder.ITER
    for frame in outwards(sys._getframe()):
        if frame.f_code.co_qualname == "NumpyIterator.__init__":
            holder = Holder.NUMPY
        elif not module_of(frame).startswith(_GO_BETWEENS):
            return frame, holder
    return None, holder


def is_a_reader_asking() -> bool:
    """Return whether it is Keras, a strategy or tfspeed that is adding a stage, and not the program."""
    frame, _ = _asking()
    return frame is not None and module_of(frame).startswith(_READERS)


def holder_of_iterator() -> Holder | None:
    """Return how the program gets the iterator that is being made, or None if only a loop gets it."""
    frame, holder = _asking()
    if frame is None:
        return holder
    only_read = module_of(frame).startswith(_READERS) or _only_loops(frame.f_code, frame.f_lasti, holder)
    return None if only_read else holder


def takes_one_element() -> bool:
    """Return whether the iterator that is being made goes straight to `next`, and nowhere else."""
    frame, _ = _asking()
    return frame is not None and _goes_to_next(frame.f_code, frame.f_lasti)


def is_embedding(frame: FrameType | None) -> bool:
    """Return whether the code under `frame` is putting a dataset into another's elements or functions."""
    nearest = (name for name in map(module_of, outwards(frame)) if name.startswith(("tfspeed.", *_EMBEDDERS)))
    return next(nearest, "") in _EMBEDDERS


@functools.lru_cache(maxsize=256)
def named_calls(code: CodeType) -> list[tuple[list[str], tuple[int, int]]]:
    """Return each dotted name that the code calls, such as np.random.rand, with its line and column."""
    instructions, found = list(dis.get_instructions(code)), []
    starts = {_span(one)[0] for one in instructions if one.opname.startswith("CALL")}
    for place, one in enumerate(instructions):
        if one.opname.startswith(_VARIABLES) and isinstance(one.argval, str) and _span(one)[0] in starts:
            later = itertools.takewhile(lambda each: each.opname in _ATTRIBUTES, instructions[place + 1 :])
            found.append(([one.argval, *(each.argval for each in later)], _span(one)[0]))
    return found


def catches_errors() -> bool:
    """Return whether a caller names one of TensorFlow's errors, or may be about to catch any error and go on.

    Further out than the nearest caller, that takes a loop: many programs catch everything only to report it.
    """
    frames = [frame for frame in outwards(sys._getframe()) if not module_of(frame).startswith(_LIBRARIES)]
    # Code that is being traced has returned by the time that its graph fails.
    frames = [frame for frame in frames if "__autograph_generated_file" not in frame.f_code.co_filename]
    if any(not {"OpError", *DATA_ERRORS}.isdisjoint(frame.f_code.co_names) for frame in frames):
        return True
    looping = (
        f
        for f in frames[1:]
        if not f.f_code.co_filename.startswith(INSTALLED) and _is_in_a_loop(f.f_code, f.f_lasti)
    )
    return any(_catches_everything(frame.f_code, frame.f_lasti) for frame in (*frames[:1], *looping))


@functools.lru_cache(maxsize=256)
def _is_in_a_loop(code: CodeType, offset: int) -> bool:
    jumps = (one for one in dis.get_instructions(code) if "JUMP_BACKWARD" in one.opname)
    return any(jump.argval <= offset < jump.offset for jump in jumps)


@functools.lru_cache(maxsize=256)
def _catches_everything(code: CodeType, offset: int) -> bool:
    """Return whether an error at this instruction would meet a handler for every exception."""
    # The handlers of `with` and `finally` are passed on the way out, like those for other errors.
    bytecode = dis.Bytecode(code)
    entries, seen = bytecode.exception_entries, set[int]()  # type: ignore[attr-defined]
    while handlers := [e.target for e in entries if e.start <= offset < e.end and e.target not in seen]:
        seen.add(offset := handlers[0])
        start, *clauses = (one for one in bytecode if one.offset >= offset)
        if start.opname == "PUSH_EXC_INFO" and _has_a_clause_for_everything(clauses):
            return True
    return False


def _has_a_clause_for_everything(instructions: list[dis.Instruction]) -> bool:
    while instructions[0].opname != "POP_TOP":  # a bare `except`
        types = list(itertools.takewhile(lambda one: one.opname.startswith(_NAMING), instructions))
        rest = instructions[len(types) :]
        if rest[0].opname != "CHECK_EXC_MATCH":
            return False
        if any(one.argval in ("Exception", "BaseException") for one in types):
            return True
        following = next(one.argval for one in rest if "JUMP" in one.opname)
        instructions = [one for one in rest if one.offset >= following]
    return True


@functools.lru_cache(maxsize=256)
def _only_loops(code: CodeType, offset: int, holder: Holder) -> bool:
    """Return whether the instruction is a loop's header, `list(dataset)` or `next(iter(dataset))`."""
    instructions, now = _instructions_at(code, offset)
    if instructions[now].opname in _LOOPING:
        return True
    call, *others = _names_in(instructions, now) or [""]
    if holder is Holder.ITER and call in _CONSUMERS:
        return "iter" not in others
    if holder is Holder.ITER and call not in ("iter", *_WRAPPERS):
        return False
    if instructions[taker := _taker(instructions, now)].opname == "CALL":
        return _names_in(instructions, taker)[:1] in [[name] for name in ("next", *_CONSUMERS)]
    return instructions[taker].opname in _LOOPING


@functools.lru_cache(maxsize=256)
def _goes_to_next(code: CodeType, offset: int) -> bool:
    instructions, now = _instructions_at(code, offset)
    if (
        instructions[now].opname != "CALL"
        or instructions[taker := _taker(instructions, now)].opname != "CALL"
    ):
        return False
    return _names_in(instructions, taker)[:1] == ["next"]


def _instructions_at(code: CodeType, offset: int) -> tuple[list[dis.Instruction], int]:
    """Return the code's instructions, and the place of the one that is running."""
    instructions = list(dis.get_instructions(code))
    now = max(place for place, instruction in enumerate(instructions) if instruction.offset <= offset)
    return instructions, now + (
        instructions[now].opname == "PRECALL"
    )  # Python 3.11 makes some calls from there.


def _taker(instructions: list[dis.Instruction], place: int) -> int:
    """Return the place of the instruction that gets the result of the one at `place`, if it comes next."""
    return next(at for at in range(place + 1, len(instructions)) if instructions[at].opname != "PRECALL")


def _names_in(instructions: list[dis.Instruction], place: int) -> list[str]:
    """Return the names in the source of a call, from its function's on."""
    start, end = _span(instructions[place])
    inside = (one for one in instructions[:place] if start <= _span(one)[0] and _span(one)[1] <= end)
    return [one.argval for one in inside if one.opname.startswith("LOAD_") and isinstance(one.argval, str)]


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, last_line, column, last_column = (number or 0 for number in instruction.positions or (0,) * 4)
    return (line, column), (last_line, last_column)
