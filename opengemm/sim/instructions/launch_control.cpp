// Cluster launch control: a running cluster takes over one that has not started.
#include "addresses.h"

namespace {

// The answer is opaque. Here it is x, y and z of the first CTA, scrambled so that nobody relies on it, then a verdict.
constexpr u32 kAnswerBytes = 16, kAnswerScramble = 0x5A5A5A5A, kCancelled = 0xC0FFEE01, kNoneLeft = 0xC0FFEE00;

struct Answers {
  explicit Answers(Cta&) {}
  bool has_seen_failure = false;
};

const Instruction kTryCancel("clusterlaunchcontrol.try_cancel", [](Decoder& d) {
  d.need("async"), d.need("mbarrier::complete_tx::bytes"), d.need("b128");
  const Space space = space_named(d.take("shared::cta"));
  const bool to_all = d.took("multicast::cluster::all");
  const Address target = d.address(d.operand(0)), signal = d.address(d.operand(1));
  d.runs([=, what = "a clusterlaunchcontrol.try_cancel"](Group& group) {
    Warp& warp = group.warp;
    Grid& grid = warp.grid;
    for (int lane : Each{group.active}) {
      if (warp.cta.state<Answers>().has_seen_failure)
        fail("illegal-instruction", "a CTA that has seen try_cancel fail may not try again");
      const u32 start = shared_place(warp, group.registers.address(target, lane), space, what).offset;
      const u32 offset = shared_place(warp, group.registers.address(signal, lane), space, what).offset;
      check_alignment(start, kAnswerBytes, "the answer of try_cancel");
      warp.cta.check_bounds(start, start + kAnswerBytes, what);
      const i64 index = grid.cancel_cluster();
      const Dim3 id = unravel(std::max<i64>(index, 0), grid.launch.clusters());
      const Clock released = warp.release(only(lane));
      for (Cta* cta : warp.cluster.ctas_in(to_all ? ones(warp.cluster.ctas.size()) : 1 << warp.cta.rank)) {
        Mbarrier& barrier = cta->mbarrier(offset, warp, released);
        Touch touch{barrier.completes(warp, what, Access::kWrites | Access::kByAsyncProxy), released};
        if (grid.is_strict())
          touch.further_check = [&released](const Access& earlier) {
            if (!earlier.is(Access::kAsynchronous) && !earlier.precedes(released, kFenced))
              fail("missing-fence", "the answer overwrites what %s used, with no proxy fence between the two",
                   earlier.describe().c_str());
          };
        cta->visit(touch.access, warp.clock(only(lane)));
        cta->history.record(touch, start, kAnswerBytes);
        for (int axis = 0; axis < 3; ++axis)
          cta->shared.store(start + 4 * axis, 4, {u64(id[axis] * grid.launch.cluster[axis]) ^ kAnswerScramble},
                            grid.origins);
        cta->shared.store(start + 12, 4, {index < 0 ? kNoneLeft : kCancelled}, grid.origins);
        barrier.deliver_later(warp, kAnswerBytes, released, touch.access);
      }
    }
  });
});

const Instruction kQueryCancel("clusterlaunchcontrol.query_cancel", [](Decoder& d) {
  const Word query = d.need("is_canceled get_first_ctaid get_first_ctaid::*");
  d.skip("pred v4 b32 b128");
  const Slots targets = d.targets(d.operand(0)), halves = d.sources(d.operand(1), "b64");
  const int first_axis = query.find("::") == Word::npos ? 0 : query.back() - 'x';
  if (halves.size() != 2) d.refuse();
  d.runs([=](Group& group) {
    for (int lane : Each{group.active}) {
      const auto word = [&](int index) { return u32(group.registers[halves[index / 2]][lane] >> 32 * (index % 2)); };
      const bool has_failed = word(3) == kNoneLeft;
      if (!has_failed && word(3) != kCancelled)
        fail("illegal-instruction", "the operand is not an answer of try_cancel");
      if (query == "is_canceled") {
        group.registers.set(targets[0], lane, Cell{!has_failed});
        group.warp.cta.state<Answers>().has_seen_failure |= has_failed;
        continue;
      }
      const u8 origin =
          has_failed ? group.warp.grid.origins.add("the CTA id in the answer of a try_cancel that failed") : 0;
      for (size_t index = 0; index < targets.size() && index < 3; ++index)
        group.registers.set(targets[index], lane,
                            Cell{word(first_axis + index) ^ kAnswerScramble, has_failed * ones(32), origin});
    }
  });
});

}  // namespace
