// Jumps, exits, traps, hints, and the register budget of warps. ptx/lowering.py has made numbers of the labels.
#include "addresses.h"

namespace {

const Instruction kJump("bra", [](Decoder& d) {
  d.skip("uni");
  d.op->splits = true;
  d.runs([pc = d.integer(d.operand(0))](Group& group) { group.warp.jump(group, pc); });
});

const Instruction kJumpByIndex("brx.idx", [](Decoder& d) {
  d.skip("uni");
  const int index = d.source(d.operand(0), "u32");
  std::vector<int> pcs;
  for (Word label : d.elements(d.operand(1))) pcs.push_back(d.integer(label));
  d.op->splits = true;
  d.runs([=](Group& group) {
    group.for_each_team(index, kZeroSlot, [&](Mask lanes, int lane) {
      const u64 choice = group.registers[index][lane];
      if (choice >= pcs.size()) fail("out-of-bounds", "index %lu is outside a jump table of %zu", choice, pcs.size());
      if (lanes == group.lanes) group.warp.jump(group, pcs[choice]);
      else group.warp.split(group, lanes, pcs[choice], group.warp.op->rejoin);
    });
    return true;
  });
});

const Instruction kExit("exit", [](Decoder& d) {
  d.op->splits = true;
  d.runs([](Group& group) { return group.warp.exit(group), true; });
});

const Instruction kTrap("trap brkpt", [](Decoder& d) {
  d.runs([](Group& group) { fail("trap", "the kernel ran %s", group.warp.op->opcode.c_str()); });
});

// Calls to functions of the same file never come here: they are inlined.
const Instruction kCall("call", [](Decoder& d) {
  d.skip("uni");
  const Word callee = d.operand(d.operand(0)[0] == '(');
  if (callee != "__assertfail")
    unsupported("how to call %s: it runs no external, indirect or recursive calls", std::string(callee).c_str());
  d.runs([parameter = d.address(d.elements(d.operand(-1))[0])](Group& group) {
    const Places places(group, Space::kLocal, parameter, 8, group.warp.access("a call", Access::kReads));
    const u64 address = places.load(first_lane(group.active), 0, 8).value;
    const Memory& holder = group.warp.grid.memory.find(address, 1, "a string");
    const int longest = std::min<u64>(holder.address() + holder.size - address, 1000);
    fail("trap", "an assertion failed: %.*s", longest, reinterpret_cast<const char*>(address));
  });
});

const Instruction kHint("prefetch prefetchu applypriority pmevent griddepcontrol.launch_dependents",
                        [](Decoder& d) { d.does_nothing(); });

const Instruction kSleep("nanosleep", [](Decoder& d) {
  d.need("u32");
  d.runs([time = d.unchecked(d.operand(0))[0]](Group& group) {
    if (Trace* trace = group.warp.grid.trace) trace->detail().amount = group.registers[time][first_lane(group.active)];
  });
});

const Instruction kCreatePolicy("createpolicy", [](Decoder& d) {
  d.does_nothing();
  d.compute(d.target(d.operand(0)), {}, [](u64) { return 0; });  // opaque, and there is no cache to obey it
});

const Instruction kWaitForPreviousKernel("griddepcontrol.wait", [](Decoder& d) {
  d.runs([](Group& group) { group.warp.observe(group.active, kPreviousKernel, 1); });
});

// Counts registers per thread, summed over warps.
struct RegisterPool {
  explicit RegisterPool(Cta& cta) : held(cta.warps.size(), cta.grid.launch.registers) {}
  std::vector<int> held;
  int free = 0;
  Waits waits;
};

const Instruction kSetRegisterCount("setmaxnreg", [](Decoder& d) {
  const bool grows = d.need("inc dec") == "inc";
  const int count = d.integer(d.operand(0));
  d.skip("sync aligned u32");
  d.op->splits = true;
  d.runs([=](Group& group) {
    Warp& warp = group.warp;
    if (!group.gather(kAllLanes)) return true;
    if (!warp.grid.launch.registers) return false;
    RegisterPool& pool = warp.cta.state<RegisterPool>();
    int& held = pool.held[warp.index];
    const int more = count - held;
    if (more && (more > 0) != grows) fail("illegal-instruction", "this asks for %d registers, and has %d", count, held);
    if (more > pool.free) {
      const auto reason = [more, &pool] { return text("%d more registers; %d are free", more, pool.free); };
      pool.waits.push_back(group.block(reason, Then::kRetry));
      return true;
    }
    pool.free -= more, held = count;
    wake(pool.waits);
    return false;
  });
});

}  // namespace
