#include "barriers.h"

#include <utility>

#include "trace.h"

constexpr i64 kLargestCount = (1 << 20) - 1;

Mbarrier::Mbarrier(Cta& owner, u32 place, i64 count, const Access& access)
    : cta(owner), offset(place), init(access), agent(owner.cluster.new_agent()), expected(count), pending_(count) {
  if (count < 1 || count > kLargestCount)
    fail("barrier", "an mbarrier's count must be 1 to %ld, not %ld", kLargestCount, count);
}

std::string Mbarrier::name() const {
  return text("the mbarrier at 0x%x of CTA %s, initialised at %s", offset, cta.name.c_str(), init.op->place.c_str());
}

std::string Mbarrier::describe() const {
  return text("%s: phase %d lacks %ld of %ld arrivals and %ld bytes", name().c_str(), phase, pending_, expected,
              bytes_pending_);
}

void Mbarrier::arrive(i64 count, const Clock& clock) {
  if (count > pending_) fail("barrier", "%ld arrival(s) too many for %s", count, describe().c_str());
  if (phases_seen < phase && cta.grid.is_strict())
    fail("barrier",
         "an arrival starts phase %d of %s, before any wait has seen phase %d complete. "
         "Its count may be too low, or a wait missing",
         phase, name().c_str(), phase - 1);
  pending_ -= count;
  note(clock);
}

void Mbarrier::expect(i64 bytes) {
  bytes_pending_ += bytes;
  if (labs(bytes_pending_) > kLargestCount) fail("barrier", "the byte count overflows in %s", describe().c_str());
}

void Mbarrier::deliver(i64 bytes, const Clock& clock, Access* access) {
  cta.check_running("an asynchronous operation");
  if (access) access->epoch = phase + 1;
  expect(-bytes);
  note(clock);
}

Access& Mbarrier::completes(Warp& warp, const char* what, int flags) const {
  return warp.cluster.log.add({what, &warp, warp.op, agent, kUnfinished, kNoStream, u8(flags)});
}

void Mbarrier::deliver_later(Warp& warp, i64 bytes, const Clock& clock, Access& access) {
  warp.grid.later(warp, [this, bytes, clock, &access] { deliver(bytes, clock, &access); });
}

void Mbarrier::note(const Clock& clock) {
  arrived_.join(clock);
  ++cta.grid.progress;
  if (cta.grid.trace) cta.grid.trace->contribute(signal, &cta);
  if (pending_ || bytes_pending_) return;
  completed_signal = std::exchange(signal, kNoSignal);
  pending_ = expected;
  completed = arrived_;
  completed.advance(agent, ++phase);
  wake(waits);
}

void Round::arrive(Warp& warp, const Clock& released) {
  warps.push_back(&warp);
  clock.join(released);
  if (warp.trace) warp.grid.trace->contribute(signal, nullptr);
}

void Round::complete(const Clock& also_known) {
  is_complete = true;
  clock.join(also_known);
  for (const auto& action : on_completion) action();
  wake(waits);
}
