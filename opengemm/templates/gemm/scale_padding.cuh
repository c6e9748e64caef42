// ---- Scale padding ----
//
// K ends inside the last MMA, which therefore reads scales from the padding of the last atom. They multiply zeros,
// but a NaN there would still spoil the sum. So the kernel reads a copy of the scales whose padding is cleared.

constexpr int kCopyThreads = 256;

constexpr int64_t scale_bytes(int64_t rows) { return ceil_div(rows, kAtomRows) * kAtomsAlongK * sizeof(Atom); }

// A thread copies 16 bytes: the four scales of each of four rows. `to` gets A's scales and then B's.
__global__ void __launch_bounds__(kCopyThreads)
    copy_scales_kernel(uint4* to, const uint4* sfa, const uint4* sfb, int64_t sfa_chunks, int64_t chunks) {
  constexpr int kAtomChunks = sizeof(Atom) / 16;
  constexpr uint32_t kRealScales = (1u << 8 * (kK / kBlockK % kAtomBlocks)) - 1;
  const int64_t index = blockIdx.x * int64_t{kCopyThreads} + threadIdx.x;
  if (index >= chunks) return;
  const uint4 chunk = index < sfa_chunks ? sfa[index] : sfb[index - sfa_chunks];
  const uint32_t keep = index / kAtomChunks % kAtomsAlongK == kAtomsAlongK - 1 ? kRealScales : ~0u;
  to[index] = {chunk.x & keep, chunk.y & keep, chunk.z & keep, chunk.w & keep};
}

// Points `sfa` and `sfb` at the copies.
cudaError_t copy_scales(uint8_t* to, const void** sfa, const void** sfb, int64_t m, cudaStream_t stream) {
  const int64_t sfa_chunks = scale_bytes(m) / 16, chunks = sfa_chunks + scale_bytes(kN) / 16;
  const Launch launch = {ceil_div(chunks, kCopyThreads), kCopyThreads, stream};
  RETURN_IF_FAILED(launch.run(copy_scales_kernel, reinterpret_cast<uint4*>(to), static_cast<const uint4*>(*sfa),
                              static_cast<const uint4*>(*sfb), sfa_chunks, chunks));
  *sfa = to;
  *sfb = to + scale_bytes(m);
  return cudaSuccess;
}
