"""Batch random ops so that each example gets the numbers that it would have drawn alone."""
