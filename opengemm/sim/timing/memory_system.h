// The way from a few SMs to DRAM. Every other SM is taken to do as these do, so they have a share of L2 and of DRAM.
#pragma once
#include "rates.h"
#include "resources.h"
#include "trace.h"

// These two are laid out as in host/tracing.py.
struct BufferCost {
  double read, written;  // cycles of this share of DRAM, for each byte
  double served;         // and of L2, for each that is read
};

struct Conditions {
  double cycles_per_ns;
  double l2_write_bytes;  // this share's, per cycle
  double previous_kernel_ends, first_start;
  const BufferCost* buffers;
  i64 most_intervals;
};

class MemorySystem {
 public:
  struct Port {
    Calendar shared, in, out;
    Server tma;
  };

  MemorySystem(const Rates& rates, const Conditions& conditions, const Trace& trace);
  // Each gives when the bytes have arrived. `ctas` has a bit for each that receives them.
  double read(double now, const Detail& detail, Mask ctas);
  double write(double now, const Detail& detail, int cta);
  void prefetch(double now, const Detail& detail);

  std::vector<Port> ports;
  Calendar l2_reads, l2_writes, dram;

 private:
  struct Prefetched {
    double bytes, arrival;
  };

  double use_dram(double now, double cycles);

  const Rates& rates_;
  const Conditions& conditions_;
  std::vector<std::deque<Prefetched>> prefetched_;  // of each buffer, and not yet read
};
