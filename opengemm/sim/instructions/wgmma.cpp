// Hopper's warpgroup MMA.
//
// The last of the four warps to reach one computes it for all. The result stays a matrix, and its registers are marked
// busy, until a wait_group covers it. As kernels assume, a warp that has waited knows that all four have read their
// operands.
#include <algorithm>

#include "matrices.h"

namespace {

constexpr int kWarpgroupRows = 64, kWarpRows = 16;

struct Accumulator {
  Accumulator(int columns, int element_bits)
      : bits(element_bits),
        storage(2 * kWarpgroupRows * columns),
        sums{storage.data(), storage.data() + storage.size() / 2, kWarpgroupRows, kWarpgroupRows, columns} {}
  const int bits;
  std::vector<u32> storage;
  const Sums sums;
  int number = 0;  // of the last MMA into it
};

struct WarpResult : PendingResult {
  std::shared_ptr<Accumulator> accumulator;
};

struct Warpgroup {
  int agent = 0, issued = 0;
  Warp* arrived[4] = {};
  Waits waits;
};

struct Warpgroups {
  explicit Warpgroups(Cta& cta) : all((cta.warps.size() + 3) / 4) {
    for (Warpgroup& one : all) one.agent = cta.cluster.new_agent();
  }
  std::vector<Warpgroup> all;
};

// One warp's view of its MMAs.
struct MmaQueue {
  explicit MmaQueue(Warp& warp) : warpgroup(warp.cta.state<Warpgroups>().all[warp.index / 4]) {}
  Warpgroup& warpgroup;
  std::vector<int> groups;  // the last MMA of each
  std::vector<std::unique_ptr<WarpResult>> running;
  bool has_fenced = false;
  Slots unfenced;  // registers that were handed back after the last fence
};

struct WarpgroupMma {
  explicit WarpgroupMma(Decoder& d);
  void issue(Warp& last, Warpgroup& warpgroup) const;
  Accumulator& accumulator(Warp* const* warps, bool accumulates) const;
  bool holds_whole_result(Registers& registers) const;

  int n;
  SumType type;
  const Format *a_format, *b_format;
  Slots sums, a;  // A is a descriptor, or four registers
  int b, accumulates;
  bool is_negated = false, a_is_mn_major = false, b_is_mn_major = false;
};

WarpgroupMma::WarpgroupMma(Decoder& d) {
  constexpr Word kInputs = "f16 bf16 tf32 e4m3 e5m2 s8 u8";
  const Word shape = d.need("m64n*"), result = d.need("f32 f16 s32");
  n = d.integer(shape.substr(4, shape.find('k') - 4));
  type = sum_type(result, d.took("satfinite"));
  a_format = &format_named(d.need(kInputs));
  b_format = &format_named(d.need(kInputs));
  sums = d.targets(d.operand(0)), a = d.unchecked(d.operand(1), "b64");
  if (a.size() == 1) d.source(d.operand(1), "b64");
  else d.data(d.operand(1));
  b = d.source(d.operand(2), "b64"), accumulates = d.source(d.operand(3), "pred");
  if (d.operand_count() > 5) is_negated = d.integer(d.operand(4)) != d.integer(d.operand(5));
  if (d.operand_count() > 6) b_is_mn_major = d.integer(d.operand(-1));
  if (d.operand_count() > 7) a_is_mn_major = d.integer(d.operand(-2));
}

void WarpgroupMma::issue(Warp& last, Warpgroup& warpgroup) const {
  Warp* const* warps = warpgroup.arrived;
  Clock clock = last.clock(kAllLanes);
  for (const Warp* warp : warpgroup.arrived)
    if (warp->op->opcode != last.op->opcode)
      fail("illegal-instruction", "the four warps of a warpgroup are at different wgmmas");
  for (Warp* warp : warpgroup.arrived) clock.keep_common(warp->clock(kAllLanes));
  const auto agreed = [&](int slot, const char* name) {
    const u64 value = last.groups[0]->uniform(slot, name);
    for (const Warp* warp : warpgroup.arrived)
      if (warp->groups[0]->uniform(slot, name) != value)
        fail("illegal-instruction", "%s must be the same in the four warps of a wgmma", name);
    return value;
  };
  const Access access{"a wgmma", &last, last.op, warpgroup.agent, ++warpgroup.issued, kNoStream, Access::kByAsyncProxy};
  const Touch touch{last.cluster.log.add(access), clock};
  last.cta.visit(touch.access, clock);

  Accumulator& result = accumulator(warps, agreed(accumulates, "scale-d"));
  result.number = warpgroup.issued;
  for (Warp* warp : warpgroup.arrived) warp->registers->mark(sums[0]).result->op = last.op;
  if (last.trace) return;

  const bool strict = last.grid.is_strict();
  const OperandLayout a_layout{*a_format, a_is_mn_major}, b_layout{*b_format, b_is_mn_major};
  Matrix x(Matrix::kA, kWarpgroupRows, a_layout.k()), y(Matrix::kB, n, b_layout.k());
  if (a.size() == 1)
    read_matrix(x, 0, x.rows, last.cta, {agreed(a[0], "the descriptor of A"), "A", false, strict}, a_layout, touch);
  else
    for (int index = 0; index < 4; ++index)
      read_fragments(x, kWarpRows * index, 2, *warps[index]->registers, a, *a_format);
  read_matrix(y, 0, n, last.cta, {agreed(b, "the descriptor of B"), "B", false, strict}, b_layout, touch);
  if (is_negated) x.negate();
  multiply_add(result.sums, type, x, y);
}

bool WarpgroupMma::holds_whole_result(Registers& registers) const {
  const PendingResult* result = registers.mark(sums[0]).result;
  for (size_t position = 0; position < sums.size(); ++position) {
    const Mark& mark = registers.mark(sums[position]);
    if (!mark.busy || mark.result != result || mark.position != position) return false;
  }
  const Accumulator& held = *static_cast<const WarpResult*>(result)->accumulator;
  return held.sums.columns == n && (held.bits == 16) == (type == SumType::kF16);
}

// The one that the registers already stand for, or a new one with their contents.
Accumulator& WarpgroupMma::accumulator(Warp* const* warps, bool keeps) const {
  if (std::all_of(warps, warps + 4, [&](Warp* warp) { return holds_whole_result(*warp->registers); })) {
    Accumulator& running = *static_cast<WarpResult*>(warps[0]->registers->mark(sums[0]).result)->accumulator;
    if (!keeps) std::fill(running.storage.begin(), running.storage.end(), 0);
    return running;
  }
  const auto fresh = std::make_shared<Accumulator>(n, type == SumType::kF16 ? 16 : 32);
  for (int index = 0; index < 4; ++index) {
    Registers& registers = *warps[index]->registers;
    for (size_t position = 0; keeps && position < sums.size(); ++position) {
      registers.refuse_busy(sums[position], kAllLanes);
      read_sums(fresh->sums, kWarpRows * index, position, registers, sums[position], fresh->bits);
    }
    MmaQueue& queue = warps[index]->state<MmaQueue>();
    if (!queue.has_fenced || std::count(queue.unfenced.begin(), queue.unfenced.end(), sums[0]))
      fail("missing-fence", "no wgmma.fence comes between this wgmma and the last use of its registers");
    WarpResult* result = queue.running.emplace_back(new WarpResult{{warps[index]->op, sums}, fresh}).get();
    for (size_t position = 0; position < sums.size(); ++position)
      registers.mark(sums[position]) = {.busy = kAllLanes, .position = u16(position), .result = result};
  }
  return *fresh;
}

const Instruction kWarpgroupMma("wgmma.mma_async", [](Decoder& d) {
  const WarpgroupMma mma(d);
  d.op->cost = 30 + mma.n / 8;
  d.runs_with_full_warp([mma](Group& group) {
    Warp& warp = group.warp;
    Warpgroup& warpgroup = warp.state<MmaQueue>().warpgroup;
    warpgroup.arrived[warp.index % 4] = &warp;
    if (warpgroup.waits.size() < 3) {
      warpgroup.waits.push_back(group.block([] { return "the other warps of its warpgroup, at a wgmma"; }));
      return true;
    }
    mma.issue(warp, warpgroup);
    wake(warpgroup.waits);
    return false;
  });
});

// Hands back the registers of all MMAs up to this one.
void retire(Warp& warp, MmaQueue& queue, int number) {
  warp.observe(kAllLanes, queue.warpgroup.agent, number);
  std::erase_if(queue.running, [&](const std::unique_ptr<WarpResult>& result) {
    const Accumulator& done = *result->accumulator;
    if (done.number > number) return false;
    for (int slot : result->holders) {
      const Mark& mark = warp.registers->mark(slot);
      if (!mark.busy || mark.result != result.get()) continue;
      write_sums(done.sums, kWarpRows * (warp.index % 4), mark.position, *warp.registers, slot, done.bits);
      queue.unfenced.push_back(slot);
      ++warp.grid.work;
    }
    return true;
  });
}

const Instruction kWarpgroupFence("wgmma.fence", [](Decoder& d) {
  d.runs_with_full_warp([](Group& group) {
    MmaQueue& queue = group.warp.state<MmaQueue>();
    queue.has_fenced = true;
    queue.unfenced.clear();
  });
});

const Instruction kWarpgroupCommit("wgmma.commit_group", [](Decoder& d) {
  d.runs_with_full_warp([](Group& group) {
    MmaQueue& queue = group.warp.state<MmaQueue>();
    queue.groups.push_back(queue.warpgroup.issued);
  });
});

const Instruction kWarpgroupWait("wgmma.wait_group", [](Decoder& d) {
  d.runs_with_full_warp([allowed = size_t(d.integer(d.operand(0)))](Group& group) {
    MmaQueue& queue = group.warp.state<MmaQueue>();
    if (queue.groups.size() > allowed) retire(group.warp, queue, queue.groups.rbegin()[allowed]);
  });
});

}  // namespace
