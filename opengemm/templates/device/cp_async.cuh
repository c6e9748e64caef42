// ---- cp.async ----
//
// A thread starts to copy a piece of 16 bytes from global to shared memory, and later waits for a group of them.

// Writes zeros if the piece is not `real`.
__device__ __forceinline__ void copy_piece(void* to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0)
               : "memory");
}

// A test in C++ would make the compiler work out each address anew, behind its test.
__device__ __forceinline__ void copy_piece_if(bool wanted, uint32_t to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
               ::"r"(to), "l"(from), "r"(static_cast<uint32_t>(wanted))
               : "memory");
}

// Reads only `size` bytes, and writes the rest as zeros.
__device__ __forceinline__ void copy_piece_if(bool wanted, uint32_t to, const void* from, int size) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %3; }"
               ::"r"(to), "l"(from), "r"(static_cast<uint32_t>(wanted)), "r"(size)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// This thread arrives on the mbarrier at this address when its copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns when all but this thread's latest kPending groups have landed.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
