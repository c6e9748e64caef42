// The mbarrier instructions, and st.async, which is a store that signals one.
#include <utility>

#include "load_store.h"

namespace {

Space take_barrier_space(Decoder& d) {
  d.skip("cta cluster b64");
  return space_named(d.take("shared shared::*"));
}

const Instruction kInitialise("mbarrier.init mbarrier.inval", [](Decoder& d) {
  const Space space = take_barrier_space(d);
  const Address address = d.address(d.operand(0));
  const int count = d.source(d.operand_or(1, "0"));
  d.runs([=, is_init = d.name == "mbarrier.init"](Group& group) {
    Warp& warp = group.warp;
    group.for_each_team(address.base, count, [&](Mask lanes, int lane) {
      const auto [cta, offset] = shared_place(warp, group.registers.address(address, lane), space, "an mbarrier");
      check_alignment(offset, 8, "an mbarrier");
      cta.check_bounds(offset, offset + 8, "an mbarrier");
      if (!is_init) return cta.remove_mbarrier(offset);
      Access& access = warp.cluster.log.add(warp.access("mbarrier.init", Access::kWrites));
      cta.history.record({access, warp.clock(lanes)}, offset, 8);
      cta.add_mbarrier(offset, group.registers[count][lane], access);
    });
  });
});

const Instruction kArrive(
    "mbarrier.arrive mbarrier.arrive_drop mbarrier.expect_tx mbarrier.complete_tx", [](Decoder& d) {
      const Space space = take_barrier_space(d);
      const bool is_relaxed = d.take("relaxed release") == "relaxed";
      d.skip("noComplete");
      const bool arrives = d.name_has("arrive"), drops = d.name_has("drop"), completes = d.name_has("complete_tx");
      const bool counts_bytes = !arrives || d.took("expect_tx");
      const int token = arrives ? d.target(d.take_first_operand()) : kSinkSlot;
      const Address address = d.address(d.operand(0));
      const int amount = d.source(d.operand_or(1, "1"));
      d.op->cost = 10;
      d.runs([=](Group& group) {
        Warp& warp = group.warp;
        group.for_each_team(address.base, amount, [&](Mask lanes, int lane) {
          Mbarrier& barrier = find_mbarrier(warp, group.registers.address(address, lane), space, warp.clock(lanes));
          if (&barrier.cta != &warp.cta)
            barrier.cta.visit(warp.cluster.log.add(warp.access("an mbarrier arrival", Access::kReads)),
                              warp.clock(lanes));
          const Clock released = warp.release(lanes, is_relaxed);
          const i64 threads = count_of(lanes), total = threads * group.registers[amount][lane];
          group.registers.fill(token, lanes, barrier.phase);
          if (completes) barrier.deliver(total, released, nullptr);
          else if (counts_bytes) barrier.expect(total);
          if (!arrives) return;
          const i64 arrivals = counts_bytes ? threads : total;
          if (drops) barrier.expected -= arrivals;
          barrier.arrive(arrivals, released);
        });
      });
    });

const Instruction kWait("mbarrier.try_wait mbarrier.test_wait", [](Decoder& d) {
  const Space space = take_barrier_space(d);
  d.skip("acquire relaxed");
  const int target = d.target(d.operand(0)), phase = d.source(d.operand(2), d.took("parity") ? "b32" : "b64");
  const Address address = d.address(d.operand(1));
  d.op->splits = true, d.op->cost = 8;
  d.runs([=](Group& group) {
    Warp& warp = group.warp;
    Mask passed = 0;
    Mbarrier* barrier = nullptr;
    int parity = 0;
    group.for_each_team(address.base, phase, [&](Mask lanes, int lane) {
      barrier = &find_mbarrier(warp, group.registers.address(address, lane), space, warp.clock(lanes));
      if (&barrier->cta != &warp.cta) fail("barrier", "only its own CTA can wait on %s", barrier->name().c_str());
      parity = group.registers[phase][lane] & 1;
      if (parity == barrier->phase % 2) return;
      passed |= lanes, barrier->phases_seen = barrier->phase;
      warp.acquire(lanes, barrier->completed);
      if (warp.trace) warp.grid.trace->detail().awaited = barrier->completed_signal;
    });
    // Which polls fail depends on the order of the warps here, and not on their speed. So a trace has as few as it can.
    const bool has_timed_out = std::exchange(group.has_timed_out, false);
    if (passed) {
      group.failed_polls.clear();
    } else if (warp.trace ? !has_timed_out : group.is_spinning(u64(barrier->phase) << 32 | barrier->offset)) {
      const auto reason = [=] { return text("parity %d of %s", parity, barrier->describe().c_str()); };
      barrier->waits.emplace_back(group.block(reason, Then::kRetry))->polls = true;
      return true;
    }
    group.registers.set_predicate(target, group.active, passed);
    return false;
  });
});

const Instruction kStoreAndSignal("st.async", [](Decoder& d) {
  d.need("mbarrier::complete_tx::bytes"), d.skip("weak v2 v4");
  const Space space = space_named(d.take("shared::cluster"));
  const Type type = d.need_type();
  const Address address = d.address(d.operand(0)), signal = d.address(d.operand(2));
  const Slots sources = d.data(d.operand(1), type.name);
  const u32 bytes = element_bytes(type), size = bytes * sources.size();
  d.op->cost = 30;
  d.runs([=](Group& group) {
    Warp& warp = group.warp;
    group.for_each_team(signal.base, kZeroSlot, [&](Mask lanes, int first) {
      const Clock released = warp.release(lanes);
      Mbarrier& barrier = find_mbarrier(warp, group.registers.address(signal, first), space, released);
      Access& access = barrier.completes(warp, "an st.async", Access::kWrites | Access::kAsynchronous);
      for (int lane : Each{lanes}) {
        const auto [cta, offset] = shared_place(warp, group.registers.address(address, lane), space, "st.async");
        check_alignment(offset, size, "st.async");
        cta.check_bounds(offset, offset + size, "st.async");
        if (&cta != &barrier.cta)
          fail("barrier", "st.async writes to CTA %s, and signals %s", cta.name.c_str(), barrier.name().c_str());
        if (lane == first) cta.visit(access, warp.clock(lanes));
        cta.history.record({access, released}, offset, size);
        for (size_t index = 0; index < sources.size(); ++index)
          cta.shared.store(offset + index * bytes, bytes, group.registers.get(sources[index], lane), warp.grid.origins);
      }
      if (warp.trace) warp.grid.trace->detail().amount += size * count_of(lanes);
      barrier.deliver_later(warp, size * count_of(lanes), released, access);
    });
  });
});

}  // namespace
