"""The GEMM kernels. `GemmProblem.family` says which one serves a problem."""

from opengemm.ops.gemm.portable.kernel import PortableGemm
from opengemm.ops.gemm.sm90.kernel import HopperGemm
from opengemm.ops.gemm.sm100.kernel import BlackwellGemm
from opengemm.ops.gemm.sm120.kernel import Sm120Gemm

KERNELS = (HopperGemm(), BlackwellGemm(), Sm120Gemm(), PortableGemm())
