// A lower gate leaves nothing that f32 could add to, either. It would only take the precision of the sums after it, or
// make them infinite.
constexpr float kLowestGate = -40;

__device__ __forceinline__ float floored(float gate) { return gate < kLowestGate ? kLowestGate : gate; }
