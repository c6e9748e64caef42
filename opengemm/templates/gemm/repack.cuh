// ---- Repacking ----
//
// The kernel needs rows that are contiguous and aligned. An operand that is not so is first copied into the workspace.

constexpr int kRepackThreads = 256;

// Copies `rows` rows of kCols units each into rows of kPitch bytes, padded with zeros; a thread writes 16 bytes.
template <typename Unit, int kCols, int64_t kPitch, bool kIsStack>
__global__ void __launch_bounds__(kRepackThreads)
    repack_kernel(uint4* to, const Unit* from, int64_t rows, int64_t row_stride, int64_t col_stride,
                  int64_t count, int64_t matrix_stride) {
  constexpr int kChunkUnits = 16 / sizeof(Unit);
  constexpr int64_t kRowChunks = kPitch / 16;
  int64_t index = blockIdx.x * int64_t{kRepackThreads} + threadIdx.x;
  if constexpr (kIsStack) {
    const int64_t matrix = index / (rows * kRowChunks);
    index %= rows * kRowChunks;
    if (matrix >= count) return;
    from += matrix * matrix_stride;
    to += matrix * rows * kRowChunks;
  } else if (index >= rows * kRowChunks) {
    return;
  }

  // Neighbouring threads follow the source's finer stride. Going down columns, pairs of them fill a 32-byte sector.
  const bool along_rows = col_stride <= row_stride;
  const int64_t row = along_rows ? index / kRowChunks : index / 2 % rows;
  const int64_t chunk = along_rows ? index % kRowChunks : index / 2 / rows * 2 + index % 2;

  Unit units[kChunkUnits];
#pragma unroll
  for (int i = 0; i < kChunkUnits; ++i) {
    const int64_t col = chunk * kChunkUnits + i;
    units[i] = col < kCols ? from[row * row_stride + col * col_stride] : Unit{0};
  }
  uint4 bytes;
  memcpy(&bytes, units, sizeof(bytes));
  to[row * kRowChunks + chunk] = bytes;
}

template <typename Unit, int kCols, int64_t kPitch, bool kIsStack>
cudaError_t repack(cudaStream_t stream, void* to, const void* from, int64_t rows, int64_t row_stride,
                   int64_t col_stride, int64_t count, int64_t matrix_stride) {
  static_assert(kPitch % 32 == 0, "a row is a whole number of chunk pairs");
  const Launch launch = {ceil_div(count * rows * (kPitch / 16), kRepackThreads), kRepackThreads, stream};
  return launch.run(repack_kernel<Unit, kCols, kPitch, kIsStack>, static_cast<uint4*>(to),
                    static_cast<const Unit*>(from), rows, row_stride, col_stride, count, matrix_stride);
}
