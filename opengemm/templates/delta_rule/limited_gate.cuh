// A lower gate leaves nothing that f32 could add to, either. It would only take the precision of the sums after it, or
// make them infinite.
constexpr float kLowestGate = -40;

// The scores rest on sums that never rise.
__device__ __forceinline__ float limited(float gate) {
  return gate > 0 ? NAN : gate < kLowestGate ? kLowestGate : gate;
}
