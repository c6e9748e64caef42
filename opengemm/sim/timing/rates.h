// Laid out as in rates.py, which says what each number is.
#pragma once
#include "code.h"

struct Unit {
  double latency, interval;
};

struct Rates {
  Unit units[kUnits];
  double branch, phase_test, phase_wake, remote, named_barrier, cluster_barrier, proxy_fence, fence;
  double shared_latency, shared_interval, l1_latency, l2_latency, dram_latency, dram_spread, dram_queueing;
  double sm_read_bytes, sm_multicast_bytes, sm_write_bytes, sm_read_line, sm_write_line;
  double tma_issue, tma_latency, tma_store, tma_shared_share;
  double mma_column, mma_least, mma_latency, mma_queue, beside_mma, mma_delay;
  double cta_interval, dependent_cta_interval, cta_start;
  double mma_pair_latency, tensor_copy, tensor_latency, tensor_register;

  const Unit& unit(Kind kind) const { return units[int(kind)]; }
};

// The execution units of one of an SM's four schedulers. Instructions of several kinds share each.
enum Pipeline : u8 { kFloatPipe, kLogicPipe, kSpecialPipe, kDoublePipe, kTensorPipe, kMemoryPipe, kPipelines };

constexpr Pipeline pipeline_of(Kind kind) {
  constexpr Pipeline kOfUnits[kUnits] = {kFloatPipe,   kFloatPipe,  kLogicPipe, kFloatPipe, kSpecialPipe, kLogicPipe,
                                         kSpecialPipe, kDoublePipe, kFloatPipe, kFloatPipe, kTensorPipe,  kMemoryPipe};
  return kind < Kind::kFree ? kOfUnits[int(kind)] : kMemoryPipe;
}
