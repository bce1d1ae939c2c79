"""Compile the work on all pairs of a long table and a short list, such as anchors and an example's boxes.

A value with one axis of unknown length is a list of *columns*, in each of which that axis has length 1. It is
*long* if a column has many numbers. Ops that treat each column alone are batched over the columns, which puts
the long axis last. XLA runs them on a few columns at a time, so it compiles once for lists of every length,
and no long value is ever held in full.
"""
