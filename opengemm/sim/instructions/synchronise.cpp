// Barriers of a warp, a CTA and a cluster, and fences.
#include "load_store.h"
#include "warp_exchange.h"

namespace {

// Lanes meet only those that wait for the same thing. A mask, or a barrier's number, is added to the first two.
enum Meeting : u64 { kOfWarp = u64(1) << 32, kOfCta = u64(2) << 32, kClusterArrival = u64(3) << 32, kClusterWait };

const Instruction kSynchroniseWarp("bar.warp.sync", [](Decoder& d) {
  d.op->splits = true;
  d.runs([mask = d.source(d.operand(0))](Group& group) {
    const Mask members = members_of(group, mask);
    return group.meet(members, kOfWarp + members).size() != 1;
  });
});

Round& join_round(Cta& cta, u32 number, u32 threads) {
  std::unique_ptr<Round>& round = cta.named_barriers[number];
  if (!round) round.reset(new Round{threads});
  const u32 all = 32 * cta.warps.size();
  const auto in_words = [](u32 count) { return count ? text("%u", count) : "all"; };
  if ((round->threads ? round->threads : all) != (threads ? threads : all))
    fail("barrier", "barrier %u counts %s threads here, and %s in a warp that came earlier", number,
         in_words(threads).c_str(), in_words(round->threads).c_str());
  return *round;
}

const Instruction kNamedBarrier("bar barrier", [](Decoder& d) {
  const bool is_aligned = d.took("aligned") || d.name == "bar";
  d.skip("cta u32 pred");
  const Word mode = d.need("sync arrive red"), reduction = mode == "red" ? d.need("popc and or") : "";
  const bool reduces = mode == "red", waits = mode != "arrive";
  const int target = reduces ? d.target(d.take_first_operand()) : kSinkSlot;
  const Predicate vote = d.predicate(reduces ? d.operand(-1) : "0");
  const int number_slot = d.source(d.operand(0));
  const int threads_slot = d.source(d.operand_count() > 1 + reduces ? d.operand(1) : "0");
  d.op->splits = true;
  d.runs([=](Group& group) {
    Warp& warp = group.warp;
    const u32 number = group.uniform(number_slot, "the barrier's number");
    const u32 threads = group.uniform(threads_slot, "the thread count");
    if (number > 15 || threads % 32)
      fail("barrier", "barriers are 0 to 15 and count whole warps, not %u and %u", number, threads);
    const std::vector<Group*> groups = group.meet(kAllLanes, kOfCta + number);
    if (groups.empty()) return true;
    Round& round = join_round(warp.cta, number, threads);
    if (is_aligned && waits && !round.aligned_wait) round.aligned_wait = warp.op;
    if (is_aligned && waits && round.aligned_wait != warp.op)
      fail("barrier", "warps wait at two instructions for barrier %u, which is aligned", number);
    round.arrive(warp, warp.release(kAllLanes));
    round.votes += count_of(warp.alive), round.true_votes += count_of(group.registers.true_lanes(vote) & warp.alive);
    if (waits) {
      if (warp.trace) warp.grid.trace->detail().awaited = round.signal;
      const auto reason = [=, &round, &cta = warp.cta] {
        return text("barrier %u: %zu of %u threads have come", number, 32 * round.warps.size(),
                    threads ? threads : 32 * cta.warps_alive);
      };
      for (Group* one : groups) round.waits.push_back(one->block(reason));
      round.on_completion.push_back([=, &round, &warp] {
        warp.acquire(kAllLanes, round.clock);
        const int ayes = round.true_votes;
        warp.registers->fill(target, warp.alive,
                             reduction == "and"  ? ayes == round.votes
                             : reduction == "or" ? ayes > 0
                                                 : ayes);
      });
    }
    warp.cta.check_named_barrier(number);
    return true;
  });
});

struct ClusterArrival {
  explicit ClusterArrival(Warp&) {}
  std::shared_ptr<Round> round;  // the one that it has arrived at, and not yet waited for
};

const Instruction kArriveAtClusterBarrier("barrier.cluster.arrive", [](Decoder& d) {
  const bool is_relaxed = d.take("relaxed release") == "relaxed";
  d.skip("aligned");
  d.op->splits = true;
  d.runs([=](Group& group) {
    Warp& warp = group.warp;
    if (group.meet(kAllLanes, kClusterArrival).empty()) return true;
    std::shared_ptr<Round>& round = warp.state<ClusterArrival>().round;
    if (round) fail("barrier", "a warp arrives at the cluster barrier twice, with no wait between");
    round = warp.cluster.barrier;
    round->arrive(warp, warp.release(kAllLanes, is_relaxed));
    warp.cluster.check_barrier();
    return true;
  });
});

const Instruction kWaitAtClusterBarrier("barrier.cluster.wait", [](Decoder& d) {
  d.skip("aligned acquire");
  d.op->splits = true;
  d.runs([](Group& group) {
    Warp& warp = group.warp;
    std::shared_ptr<Round>& round = warp.state<ClusterArrival>().round;
    if (!round || !round->is_complete) {
      const auto reason = [&cluster = warp.cluster] {
        const std::vector<Warp*> missing = cluster.missing_at_barrier();
        return text("the cluster barrier, which lacks %zu warp(s), such as %s", missing.size(),
                    missing[0]->name().c_str());
      };
      (round ? round : warp.cluster.barrier)->waits.push_back(group.block(reason, Then::kRetry));
    } else if (!group.meet(kAllLanes, kClusterWait).empty()) {
      warp.acquire(kAllLanes, round->clock);
      if (warp.trace) warp.grid.trace->detail().awaited = round->signal;
      round = nullptr;
    }
    return true;
  });
});

const Instruction kFence("fence membar", [](Decoder& d) {
  d.skip(kScopes), d.skip("gl sc acq_rel release mbarrier_init sync_restrict::shared::cta");
  if (d.took("acquire")) return d.does_nothing();  // every wait here acquires
  d.runs([](Group& group) { group.warp.at_last_fence = group.warp.release(group.active); });
});

const Instruction kProxyFence("fence.proxy", [](Decoder& d) {
  const bool is_async = d.has("async async::generic");
  d.need("async async::generic alias tensormap::generic");
  if (!is_async || d.took("global")) return d.does_nothing();  // only shared memory has a history to order
  d.skip("shared::* acquire release cluster sync_restrict::*");
  d.runs([](Group& group) {
    Clock known = group.warp.release(group.active);
    known.set_row(kFenced, known, kVisible);
    group.warp.acquire(group.active, known);
  });
});

}  // namespace
