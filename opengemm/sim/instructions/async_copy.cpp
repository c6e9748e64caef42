// cp.async: each thread copies a few bytes to shared memory, and owns them until it has waited for their group.
#include "load_store.h"

namespace {

// A warp's copies, numbered from 1. Its lanes are taken to commit and wait together.
struct Copies : AsyncQueue {
  using AsyncQueue::AsyncQueue;
};

const Instruction kCopy("cp.async.ca cp.async.cg", [](Decoder& d) {
  const bool has_policy = d.took("L2::cache_hint");
  d.skip(kCacheHints), d.need("shared shared::cta"), d.need("global");
  const Address target = d.address(d.operand(0)), source = d.address(d.operand(1));
  const u32 size = d.integer(d.operand(2));
  // A predicate that says to read nothing, or the number of bytes to read. The rest are zeros.
  const int limit = d.source(d.operand(d.operand_count() > 3 + has_policy ? 3 : 2));
  if (size != 4 && size != 8 && size != 16) d.refuse();
  d.runs([=, is_predicate = d.width(limit) == 1](Group& group) {
    Warp& warp = group.warp;
    const Access access = warp.state<Copies>().issue(warp, "a cp.async", Access::kWrites | Access::kAsynchronous);
    const Places to(group, Space::kSharedCta, target, size, access);
    group.for_each_team(limit, kZeroSlot, [&](Mask lanes, int one) {
      const u32 given = group.registers[limit][one], count = is_predicate ? size * !given : given;
      if (count > size) fail("illegal-instruction", "a cp.async of %u bytes cannot read %u", size, count);
      const Access read = warp.access("a cp.async", Access::kReads);
      const Places from(warp, count ? lanes : 0, Space::kGlobal, source, count, read, size);
      for (int lane : Each{lanes}) {
        if (count == 16 && from.is_defined(lane, 16)) to.copy(lane, from.pointer(lane), 16);
        else
          for (u32 at = 0; at < size; ++at) to.store(lane, at, 1, at < count ? from.load(lane, at, 1) : Cell());
      }
    });
  });
});

const Instruction kCommitOrWait("cp.async.commit_group cp.async.wait_group cp.async.wait_all", [](Decoder& d) {
  const bool commits = !d.name_has("wait_group"), waits = d.name_has("wait");
  d.runs([=, allowed = d.integer(d.operand_or(0, "0"))](Group& group) {
    Copies& copies = group.warp.state<Copies>();
    if (commits) copies.commit();
    if (waits) group.warp.observe(group.active, copies.agent, copies.last_awaited(allowed));
  });
});

const Instruction kArrive("cp.async.mbarrier.arrive", [](Decoder& d) {
  d.need("noinc"), d.need("shared shared::cta"), d.skip("b64");
  d.runs([address = d.address(d.operand(0))](Group& group) {
    Warp& warp = group.warp;
    Clock landed;
    landed.advance(warp.state<Copies>().agent, warp.state<Copies>().issued);
    group.for_each_team(address.base, kZeroSlot, [&](Mask lanes, int lane) {
      const u64 place = group.registers.address(address, lane);
      find_mbarrier(warp, place, Space::kSharedCta, warp.clock(lanes)).arrive(count_of(lanes), landed);
    });
  });
});

}  // namespace
