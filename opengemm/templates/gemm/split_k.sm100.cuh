// The K ranges of a tile are added up through the cluster's shared memory, in a fixed order. Strip i is summed by
// the CTA that has range i % kSplitK. A cluster has only one patch, so the stages are free to hold the partial sums.
struct alignas(16) Quad {
  Accumulator values[4];
};

constexpr int kStripQuads = kStripRegisters / 4;
using Partials = Quad[kSplitK][kStripQuads][32];
static_assert(ceil_div(kTileRows / kStripRows, kSplitK) * sizeof(Partials) <= sizeof(Shared::stages), "too few stages");

__device__ __forceinline__ Partials& partials_of(Shared& shared, int strip) {
  return reinterpret_cast<Partials*>(shared.stages)[strip / kSplitK];
}

__device__ __forceinline__ void send_partial(const Strip& d, const Work& work, Shared& shared, int strip, int lane) {
  const int summing_rank = strip % kSplitK * kPatchTiles + work.rank % kPatchTiles;
  const uint32_t to = address_in_cta(&partials_of(shared, strip)[work.split][0][lane], summing_rank);
  const uint32_t arrived = address_in_cta(&shared.partials_arrived[strip], summing_rank);
#pragma unroll
  for (int quad = 0; quad < kStripQuads; ++quad) {
    send_to_cta(to + quad * uint32_t{sizeof(Quad[32])}, &d[4 * quad], arrived);
  }
}

__device__ __forceinline__ void sum_partials(Strip& d, Shared& shared, int strip, int lane) {
  if (lane == 0) shared.partials_arrived[strip].arrive_expecting(sizeof(Partials));
  wait_for_cluster(shared.partials_arrived[strip], 0);
  const Partials& partials = partials_of(shared, strip);
#pragma unroll
  for (Accumulator& sum : d) sum = 0;
#pragma unroll 1  // unrolled, the loads of a wide strip would take more registers than there are
  for (int split = 0; split < kSplitK; ++split) {
#pragma unroll
    for (int quad = 0; quad < kStripQuads; ++quad) {
      const Quad partial = partials[split][quad][lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) d[4 * quad + i] += partial.values[i];
    }
  }
}
