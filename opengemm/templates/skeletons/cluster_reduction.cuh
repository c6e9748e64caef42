// ---- Reducing across a cluster ----
//
// Each warp sends its part to every CTA, and then joins all the parts that came to its own. A cluster barrier would
// also wait for the thread's earlier stores to global memory, which takes longer than the rest of a short row.
constexpr int kTeamWarps = kTeamThreads / 32;

// No warp can be more than one round ahead of another, so two of each are enough.
struct Mailbox {
  uint4 parts[2][kTeamWarps];
  Barrier arrived[2];
  uint32_t rounds[kBlockThreads / 32];  // that each warp has done
};
__shared__ Mailbox mailbox;

__device__ __forceinline__ void open_mailbox() {
  if (threadIdx.x % 32 == 0) mailbox.rounds[threadIdx.x / 32] = 0;
  if (threadIdx.x < 32 && elect_one()) {
    for (Barrier& arrived : mailbox.arrived) arrived.init(1);
    publish_barriers();
  }
  __syncthreads();
  cluster_sync();
}

template <typename T, typename Combine>
__device__ __forceinline__ T reduce_cluster(T value, Combine combine) {
  static_assert(sizeof(T) <= sizeof(uint4));
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t round = mailbox.rounds[warp];
  uint4* const parts = mailbox.parts[round % 2];
  Barrier& arrived = mailbox.arrived[round % 2];

  value = reduce_lanes<32>(value, combine);
  uint32_t own[4] = {};
  memcpy(own, &value, sizeof value);
  __syncwarp();
  if (lane == 0) mailbox.rounds[warp] = round + 1;
  if (threadIdx.x == 0) arrived.arrive_expecting(sizeof mailbox.parts[0]);
  if (lane < kTeamBlocks) {
    send_to_cta(address_in_cta(&parts[thread_in_team() / 32], lane), own, address_in_cta(&arrived, lane));
  }
  arrived.wait(round / 2 % 2);
  __syncwarp();

  value = same_bits<T>(parts[lane % kTeamWarps]);
#pragma unroll
  for (int first = 32; first < kTeamWarps; first += 32) value = combine(value, same_bits<T>(parts[first + lane]));
  return reduce_lanes<(kTeamWarps < 32 ? kTeamWarps : 32)>(value, combine);
}
