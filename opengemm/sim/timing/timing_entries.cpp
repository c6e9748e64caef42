// What host/tracing.py calls. No exception leaves these.
#include "entries.h"
#include "replay.h"

// Laid out as in host/tracing.py.
struct Sample {
  i64 clusters;  // that ran, or whose work was taken over
  i64 instructions, shares_by_atomics;
  const Traffic* traffic;
};

// It outlives the run.
struct Recording {
  Trace trace;
  std::unique_ptr<Replay> replay;
  std::string problem;
};

// Makes a run that has not begun record a sample of its launch, and do no more than that.
EXPORTED Recording* opengemm_record(Run* run, double place, i64 is_neighbour) try {
  Recording* recording = new Recording{Trace(run->grid, place, is_neighbour)};
  run->grid.record(recording->trace);
  return recording;
} catch (...) {
  return nullptr;
}

EXPORTED void opengemm_describe(const Recording* recording, Sample* sample) {
  const Trace& trace = recording->trace;
  *sample = {i64(trace.clusters.size()) + trace.cancelled, i64(trace.instructions), trace.shares_by_atomics,
             trace.traffic.data()};
}

// `shares` has room for each buffer.
EXPORTED void opengemm_compare_reads(const Recording* recording, const Recording* neighbour, double* shares) {
  std::ranges::copy(recording->trace.common_reads(neighbour->trace), shares);
}

// Gives null, or why it failed. That and the timing's arrays last until the next call.
EXPORTED const char* opengemm_replay(Recording* recording, const Rates* rates, const Conditions* conditions,
                                     Timing* timing) try {
  recording->replay = std::make_unique<Replay>(recording->trace, *rates, *conditions);
  *timing = recording->replay->run();
  return nullptr;
} catch (const Fault& fault) {
  return (recording->problem = fault.problem).c_str();
} catch (const std::bad_alloc&) {
  return "the simulator has run out of memory";
}

EXPORTED void opengemm_discard(Recording* recording) { delete recording; }
