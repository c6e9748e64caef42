// ---- Writing tensor memory ----
//
// The whole warp writes 16 lanes, from `address` on. The writes are asynchronous.

// 32 columns of sums.
__device__ __forceinline__ void store_strip(uint32_t address, const float (&d)[16]) {
  asm volatile("tcgen05.st.sync.aligned.16x256b.x4.b32"
               " [%0], {%1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16};"
               ::"r"(address), "f"(d[0]), "f"(d[1]), "f"(d[2]), "f"(d[3]), "f"(d[4]), "f"(d[5]), "f"(d[6]), "f"(d[7]),
                 "f"(d[8]), "f"(d[9]), "f"(d[10]), "f"(d[11]), "f"(d[12]), "f"(d[13]), "f"(d[14]), "f"(d[15])
               : "memory");
}

// Two squares of 16 x 16 values of 16 bits, each as mma.sync would take it. Two neighbours share a cell.
__device__ __forceinline__ void store_squares(uint32_t address, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x4.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};"
               ::"r"(address), "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]),
                 "r"(right[0]), "r"(right[1]), "r"(right[2]), "r"(right[3])
               : "memory");
}

__device__ __forceinline__ void wait_for_tmem_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Like `mma`, with 16-bit floats of x in eight columns of TMEM, a row in each lane.
template <uint32_t kInstruction>
__device__ __forceinline__ void mma_from_tmem(uint32_t d, uint32_t x, uint64_t y, bool accumulate, int cols = 0) {
  constexpr uint32_t kTypeD = 1;  // f32
  const uint32_t instruction = kInstruction | kTypeD << 4 | describe_cols(cols);
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }"
               ::"r"(d), "r"(x), "l"(y), "r"(instruction), "r"(static_cast<uint32_t>(accumulate))
               : "memory");
}
