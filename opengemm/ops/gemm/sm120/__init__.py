"""The GEMM kernel for the fp8 and fp4 tensor cores of sm_120 and sm_121."""
