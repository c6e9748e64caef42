#include "memory_system.h"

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
    const double queueing = rates_.dram_queueing * dram.load(now, rates_.dram_latency);
    const double delay = cost.late_share * (rates_.dram_latency - rates_.l2_latency + queueing);
    in_l2 = std::max(in_l2, dram.book(now, missing * cost.read) + delay);
  }
  double end = std::max(in_l2, l2.book(now, detail.bytes / conditions_.l2_read_bytes));
  const double cycles = std::max(detail.bytes / rates_.sm_read_bytes, detail.lines * rates_.sm_read_line);
  for (int cta : Each{ctas}) end = std::max(end, ports[cta].in.book(now, cycles));
  return end + rates_.l2_latency;
}

double MemorySystem::write(double now, const Detail& detail, int cta) {
  const double cycles = std::max(detail.bytes / rates_.sm_write_bytes, detail.lines * rates_.sm_write_line);
  return std::max({ports[cta].out.book(now, cycles), l2.book(now, detail.bytes / conditions_.l2_write_bytes),
                   dram.book(now, detail.bytes * conditions_.buffers[detail.buffer].written)});
}

// It is taken to fetch what the next reads of its buffer will want.
void MemorySystem::prefetch(double now, const Detail& detail) {
  const double end = dram.book(now, detail.bytes * conditions_.buffers[detail.buffer].read);
  prefetched_[detail.buffer].push_back({double(detail.bytes), end + rates_.dram_latency - rates_.l2_latency});
}
