"""The intermediate representation: a tree of stages, whose functions are frozen graphs of ops.

Its node types, and the questions most often asked of them, can be imported from here.
"""
# ruff: noqa: F401

from tfspeed.compiler.ir.effects import Effect, can_fail, effect_of, function_effect
from tfspeed.compiler.ir.indexing import indices_of
from tfspeed.compiler.ir.kinds import Kind, Trait
from tfspeed.compiler.ir.ops import Function, Op, Value
from tfspeed.compiler.ir.places import place_of_op
from tfspeed.compiler.ir.stages import Batch, Filter, Map, Opaque, PaddedBatch, Shuffle, Source, Stage, walk
