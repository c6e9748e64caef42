// What host/interpreter.py calls. No exception leaves these.
#include "entries.h"

// Laid out as in host/interpreter.py.
struct Report {
  i64 is_running, work, unstarted_clusters;
  double written;  // the largest share of any buffer
  const char *origins, *kind, *problem;
  i64 op, warp, cta[3];
};

EXPORTED Program* opengemm_decode(const char* listing) try { return new Program(listing); } catch (...) {
  return nullptr;
}

EXPORTED void opengemm_forget(Program* program) { delete program; }

EXPORTED Run* opengemm_start(const Program* program, const Launch* launch) try {
  return new Run{Grid(*program, *launch)};
} catch (const std::bad_alloc&) {
  return nullptr;
}

// The report's texts last until the next call.
EXPORTED void opengemm_advance(Run* run, i64 steps, Report* report) {
  Grid& grid = run->grid;
  *report = {};
  try {
    report->is_running = grid.run(steps);
    if (!report->is_running) report->origins = (run->origins = grid.origins.lines()).c_str();
  } catch (Fault& caught) {
    const Fault& fault = run->fault = std::move(caught);
    report->origins = (run->origins = grid.origins.lines()).c_str();
    report->kind = fault.kind, report->problem = fault.problem.c_str();
    report->op = fault.op ? fault.op - grid.program.ops.data() : -1, report->warp = fault.warp;
    memcpy(report->cta, fault.cta, sizeof fault.cta);
  } catch (const std::bad_alloc&) {
    report->kind = "out-of-memory";
  }
  report->work = grid.work, report->unstarted_clusters = grid.unstarted_clusters();
  for (const Memory& buffer : grid.memory.buffers)
    report->written = std::max(report->written, double(buffer.bytes_written()) / buffer.size);
}

EXPORTED void opengemm_finish(Run* run) { delete run; }
