// ---- Softmax ----

// Of rows that come a strip at a time, in base 2. Weights are relative to the largest score so far, and what was
// summed before shrinks when that grows.
struct Softmax {
  float peak[kLaneRows], shrink[kLaneRows];
  float total[kLaneRows] = {};  // of this lane's weights

  __device__ Softmax() {
    for (float& value : peak) value = -INFINITY;
  }

  // A score that has no value, before all others. The four lanes of a row each count a quarter of its weight.
  __device__ void start_with_sink(int r, float sink) { peak[r] = sink * kLog2E, total[r] = 0.25f; }

  // Turns scores into weights. `slope` is the scale times log2(e).
  template <int kCols>
  __device__ __forceinline__ void weigh(Strips<kCols>& scores, float slope) {
    float top[kLaneRows] = {};
    scores.for_each([&](float score, int r, int c) { top[r] = c == 0 ? score : fmaxf(top[r], score); });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = fmaxf(top[r], __shfl_xor_sync(0xffffffff, top[r], 1));
      top[r] = fmaxf(top[r], __shfl_xor_sync(0xffffffff, top[r], 2));
      const float new_peak = fmaxf(peak[r], top[r] * slope);
      top[r] = new_peak == -INFINITY ? 0 : new_peak;  // a row that has seen no key must not subtract infinities
      shrink[r] = two_to_the(peak[r] - top[r]);
      total[r] *= shrink[r];
      peak[r] = new_peak;
    }
    scores.for_each([&](float& score, int r, int) { total[r] += score = two_to_the(fmaf(score, slope, -top[r])); });
  }

  template <int kCols>
  __device__ __forceinline__ void rescale(Strips<kCols>& sums) const {
    sums.for_each([&](float& sum, int r, int) { sum *= shrink[r]; });
  }

  // With no key, these are 0 and minus infinity.
  struct Result {
    float normaliser, log2_sum;
  };

  // The whole warp calls it.
  __device__ __forceinline__ Result result(int r) const {
    float sum = total[r] + __shfl_xor_sync(0xffffffff, total[r], 1);
    sum += __shfl_xor_sync(0xffffffff, sum, 2);
    // The largest weight is 2^(the rounding error of the peak). From peaks of 2^28 on, f16 may be unable to hold it.
    if (peak[r] > -INFINITY && !(0x1p-8f <= sum && sum <= 0x1p100f)) sum = NAN;
    return {sum == 0 ? 0 : __fdividef(1, sum), peak[r] + __log2f(sum)};
  }
};
