"""Cuts a traced graph into kernels, and generates them."""
