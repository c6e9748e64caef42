"""A traced expression: its graph, its indices, its text and its CUDA."""
