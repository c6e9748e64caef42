constexpr uint32_t kNanKey = UINT32_MAX;

// Of the row's largest value, where it first occurs. NaN is above all numbers, as in torch, unless it is skipped.
template <bool kSkipsNan = false>
__device__ __forceinline__ uint64_t best_rank(const Row& x) {
  float best = -INFINITY;
  int best_col = thread_in_team() * kVector;
  for_each_place([&](Place at) {
    const Floats values = x[at];
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (kSkipsNan ? values[i] > best : !(values[i] <= best) & !isnan(best)) best = values[i], best_col = at.col + i;
    }
  });
  return across_row(rank_of(isnan(best) ? kNanKey : key_of(best), best_col), Max());
}
