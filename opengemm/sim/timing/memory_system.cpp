#include "memory_system.h"

#include <math.h>

namespace {

constexpr double kDrift = 4096;        // cycles by which SMs get out of step
constexpr double kHighestLoad = 0.92;  // beyond it, the calendar is the queue

}  // namespace

MemorySystem::MemorySystem(const Rates& rates, const Conditions& conditions, const Trace& trace)
    : ports(volume(trace.launch.cluster)), rates_(rates), conditions_(conditions), prefetched_(trace.traffic.size()) {}

double MemorySystem::read(double now, const Detail& detail, Mask ctas) {
  const BufferCost& cost = conditions_.buffers[detail.buffer];
  double missing = detail.bytes, in_l2 = now;
  for (std::deque<Prefetched>& ahead = prefetched_[detail.buffer]; missing && !ahead.empty();) {
    const double taken = std::min(missing, ahead[0].bytes);
    missing -= taken, in_l2 = std::max(in_l2, ahead[0].arrival);
    if (!(ahead[0].bytes -= taken)) ahead.pop_front();
  }
  if (missing) {
    // Requests meet at random, so they queue even while DRAM has time to spare.
    const double elapsed = std::max(0.0, now - conditions_.previous_kernel_ends);
    const double load = std::min(dram.busy / (elapsed + kDrift), kHighestLoad);
    const double slowest = rates_.dram_spread * log2(detail.lines) + rates_.dram_queueing * load / (1 - load);
    const bool misses = detail.is_new && cost.read;
    const double served = std::max(use_dram(now, missing * cost.read), now + misses * slowest);
    in_l2 = std::max(in_l2, served + misses * (rates_.dram_latency - rates_.l2_latency));
  }
  double end = std::max(in_l2, l2_reads.book(now, detail.bytes * cost.served));
  const double rate = count_of(ctas) > 1 ? rates_.sm_multicast_bytes : rates_.sm_read_bytes;
  const double cycles = std::max(detail.bytes / rate, detail.lines * rates_.sm_read_line);
  for (int cta : Each{ctas}) end = std::max(end, ports[cta].in.book(now, cycles));
  return end + rates_.l2_latency;
}

double MemorySystem::write(double now, const Detail& detail, int cta) {
  const double cycles = std::max(detail.bytes / rates_.sm_write_bytes, detail.lines * rates_.sm_write_line);
  return std::max({ports[cta].out.book(now, cycles), l2_writes.book(now, detail.bytes / conditions_.l2_write_bytes),
                   use_dram(now, detail.bytes * conditions_.buffers[detail.buffer].written)});
}

// It is taken to fetch what the next reads of its buffer will want.
void MemorySystem::prefetch(double now, const Detail& detail) {
  const double end = use_dram(now, detail.bytes * conditions_.buffers[detail.buffer].read);
  prefetched_[detail.buffer].push_back({double(detail.bytes), end + rates_.dram_latency - rates_.l2_latency});
}

// While these SMs left DRAM alone, others that are out of step had their share, and now leave theirs.
double MemorySystem::use_dram(double now, double cycles) {
  return std::max(now, dram.book(std::max(now - kDrift, std::min(now, conditions_.previous_kernel_ends)), cycles));
}
