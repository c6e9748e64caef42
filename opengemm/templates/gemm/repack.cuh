// ---- Repacking ----
//
// The kernel needs rows that are contiguous and aligned. An operand that is not so is first copied into the workspace.

constexpr int kRepackThreads = 256;

// The units in a row, and its bytes once it is padded with zeros. Dividing by a constant is quicker.
template <typename UnitType, int kCols, int64_t kPitch>
struct FixedWidth {
  using Unit = UnitType;
  static constexpr int64_t cols = kCols, pitch = kPitch;
};

template <typename UnitType>
struct Width {
  using Unit = UnitType;
  int64_t cols, pitch = ceil_div(cols * int64_t{sizeof(Unit)}, 128) * 128;
};

// A thread writes 16 bytes.
template <typename Unit, bool kIsStack, typename RowWidth>
__global__ void __launch_bounds__(kRepackThreads)
    repack_kernel(uint4* to, const Unit* from, int64_t rows, int64_t row_stride, int64_t col_stride,
                  int64_t count, int64_t matrix_stride, RowWidth width) {
  constexpr int kChunkUnits = 16 / sizeof(Unit);
  const int64_t row_chunks = width.pitch / 16;  // an even number
  int64_t index = blockIdx.x * int64_t{kRepackThreads} + threadIdx.x;
  if constexpr (kIsStack) {
    const int64_t matrix = index / (rows * row_chunks);
    index %= rows * row_chunks;
    if (matrix >= count) return;
    from += matrix * matrix_stride;
    to += matrix * rows * row_chunks;
  } else if (index >= rows * row_chunks) {
    return;
  }

  // Neighbouring threads follow the source's finer stride. Going down columns, pairs of them fill a 32-byte sector.
  const bool along_rows = col_stride <= row_stride;
  const int64_t row = along_rows ? index / row_chunks : index / 2 % rows;
  const int64_t chunk = along_rows ? index % row_chunks : index / 2 / rows * 2 + index % 2;

  Unit units[kChunkUnits];
#pragma unroll
  for (int i = 0; i < kChunkUnits; ++i) {
    const int64_t col = chunk * kChunkUnits + i;
    units[i] = col < width.cols ? from[row * row_stride + col * col_stride] : Unit{0};
  }
  uint4 bytes;
  memcpy(&bytes, units, sizeof(bytes));
  to[row * row_chunks + chunk] = bytes;
}

// Leaves `matrix` describing the copy. `col_stride` counts units.
template <bool kIsStack, typename RowWidth>
cudaError_t repack(Matrix* matrix, int64_t col_stride, RowWidth width, void* to, cudaStream_t stream) {
  using Unit = typename RowWidth::Unit;
  constexpr int kUnitBytes = sizeof(Unit);
  const Matrix from = *matrix;
  *matrix = {to, from.rows, from.cols, width.pitch, from.count, from.rows * width.pitch};
  const int64_t row_stride = from.row_bytes / kUnitBytes, matrix_stride = from.matrix_bytes / kUnitBytes;
  const int64_t chunks = from.count * from.rows * (width.pitch / 16);
  const Launch launch = {ceil_div(chunks, kRepackThreads), kRepackThreads, stream};
  return launch.run(repack_kernel<Unit, kIsStack, RowWidth>, static_cast<uint4*>(to),
                    static_cast<const Unit*>(from.data), from.rows, row_stride, col_stride, from.count, matrix_stride,
                    width);
}
