"""Plain values that describe operators, problems, kernels and GPUs."""
