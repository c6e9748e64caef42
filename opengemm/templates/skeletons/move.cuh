// A block takes kThreads * kSlots vectors that follow each other. A thread loads all of its own before it stores one.
__global__ void __launch_bounds__(kThreads) move_kernel(const Arguments args) {
  wait_for_previous_kernel();
  const uint64_t first = blockIdx.x * uint64_t{kThreads * kSlots} + threadIdx.x, end = moves_in(args) * kRowVectors;
  Move moves[kSlots] = {};
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    const uint64_t vector = first + slot * kThreads;
    if (vector < end) moves[slot] = move_of(args, vector / kRowVectors);
  }
  const auto col_of = [=](int slot) { return (first + slot * kThreads) % kRowVectors * kVector; };
  Packed<Value> loaded[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
    for (auto& word : loaded[slot].words) word = moves[slot].filler * 0x0101010101010101u;
    if (moves[slot].from) loaded[slot] = load(moves[slot].from + col_of(slot));
  }
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    if (moves[slot].to) store(moves[slot].to + col_of(slot), loaded[slot]);
  }
}

cudaError_t enqueue_all(const Arguments& args, cudaStream_t stream) {
  return enqueue(move_kernel, ceil_div(moves_in(args) * kRowVectors, kThreads * kSlots), kThreads, stream, args);
}
