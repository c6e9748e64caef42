"""The Hopper GEMM kernel: its knobs, its search and its template's values."""
