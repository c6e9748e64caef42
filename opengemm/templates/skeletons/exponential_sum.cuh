// The sum of exp(x - peak), which is scaled down whenever a greater value turns up. The peak is always finite, so
// that masked logits add 0.
struct ExponentialSum {
  float peak = -FLT_MAX, sum = 0;

  __device__ float relative_to(float greater) const { return sum * two_to_the((peak - greater) * kLog2E); }

  // Before anything is added.
  template <int kWidth>
  __device__ void foresee(const Vector<float, kWidth>& terms) {
    for (const float term : terms.values) peak = fmaxf(peak, term);
    peak = fminf(peak, FLT_MAX);
  }

  template <int kWidth>
  __device__ void add(const Vector<float, kWidth>& terms) {
    float greatest = peak;
    for (const float term : terms.values) greatest = fmaxf(greatest, term);
    greatest = fminf(greatest, FLT_MAX);
    sum = relative_to(greatest), peak = greatest;
    for (const float term : terms.values) sum += two_to_the((term - peak) * kLog2E);
  }

  __device__ ExponentialSum operator+(ExponentialSum other) const {
    const float greater = fmaxf(peak, other.peak);
    return {greater, __fadd_rn(relative_to(greater), other.relative_to(greater))};  // the same in either order
  }
};
