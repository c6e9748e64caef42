// A lower gate leaves nothing that f32 could add to, either. It would only take the precision of the sums after it, or
// make them infinite.
constexpr float kLowestGate = -40;

// The scores rest on sums that never rise.
__device__ __forceinline__ float limited(float gate) {
  // Any gate above 0 overflows here, and becomes NaN. Choosing NaN by a comparison makes KDA a third slower.
  const float zero_or_nan = fmaxf(gate, 0) * 0x1p127f * 0x1p127f * 0x1p127f * 0;
  return (gate < kLowestGate ? kLowestGate : gate) + zero_or_nan;
}
