// ---- Taking over patches ----
//
// The grid has a cluster for every patch. One that is running cancels one that has not started, and does its patch
// next. So the work goes to whichever SMs are free, even if another kernel holds some.

constexpr int kAnswers = 4;  // how many patches the producer may be ahead of the epilogue warps
constexpr int kNoPatch = -1;

// The hardware writes each answer to every CTA of the cluster.
struct Answers {
  uint4 opaque[kAnswers];
  Barrier full[kAnswers];
  Barrier empty[kAnswers];  // only the first CTA's are used

  __device__ void init() {
    constexpr int kReaders = kClusterSize * (1 + kEpilogueWarps) + kClusterSize / kMmaCtas;
    for (Barrier& each : full) each.init(1);
    for (Barrier& each : empty) each.init(kReaders);
  }
};

// Each reader has its own. One thread calls the methods.
struct PatchQueue {
  Answers& answers;
  Ring<kAnswers> ring = {};

  // Each producer calls this as it starts a patch, so that the answer is there when it has finished.
  __device__ void ask(int rank) {
    answers.full[ring.slot].arrive_expecting(sizeof(uint4));
    if (rank != 0) return;
    wait_for_cluster(answers.empty[ring.slot], ring.parity ^ 1);
    try_to_cancel(answers.opaque[ring.slot], answers.full[ring.slot]);
  }

  // The next patch, or kNoPatch, after which nobody may ask again.
  __device__ int take() {
    wait_for_cluster(answers.full[ring.slot], ring.parity);
    const Cancellation answer = read_answer(answers.opaque[ring.slot]);
    arrive_in_cluster(answers.empty[ring.slot], 0);
    ring.advance();
    return answer.succeeded ? static_cast<int>(answer.first_cta / kClusterSize) : kNoPatch;
  }

  // For a whole warp, which counts as one reader.
  __device__ int take_for_warp(int lane) { return __shfl_sync(0xffffffff, lane == 0 ? take() : 0, 0); }

  // Waits until every reader has arrived for the last time.
  __device__ void drain() {
    for (int i = 0; i < kAnswers; ++i, ring.advance()) wait_for_cluster(answers.empty[ring.slot], ring.parity ^ 1);
  }
};
