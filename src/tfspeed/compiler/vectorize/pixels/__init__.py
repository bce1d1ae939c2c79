"""Faster forms of the image ops whose kernels work through one pixel at a time. All give the same bits."""
