// Instructions through which the lanes of a warp see each other's registers.
#include "warp_exchange.h"

#include "atomics.h"

Mask members_of(const Group& group, int mask) {
  Mask all = 0;
  group.for_each_team(mask, kZeroSlot, [&](Mask lanes, int lane) {
    const Mask members = group.registers[mask][lane];
    if (lanes & ~members)
      fail("illegal-instruction", "lanes 0x%08x run this, and are not in its mask 0x%08x", lanes & ~members, members);
    all |= members;
  });
  return all;
}

namespace {

// Once the lanes in the last operand's mask have gathered, calls `exchange(group, team)` for each team.
template <class Exchange>
void runs_by_teams(Decoder& d, Exchange exchange) {
  d.need("sync");
  d.op->splits = true;
  d.runs([exchange, mask = d.source(d.operand(-1))](Group& group) {
    if (!group.gather(members_of(group, mask))) return true;
    group.for_each_team(mask, kZeroSlot, [&](Mask team, int) { exchange(group, team); });
    return false;
  });
}

// Gives a team one answer, which is undefined if the source is in any of its lanes.
void answer(Group& group, Mask team, int target, u64 value, int source) {
  const Mark& mark = group.registers.mark(source);
  const Cell cell{value, mark.poisoned & team ? ones(group.warp.grid.program.slots[target].bits) : 0, mark.origin};
  for (int lane : Each{team}) group.registers.set(target, lane, cell);
}

const Instruction kShuffle("shfl", [](Decoder& d) {
  const char mode = d.need("up down bfly idx")[0];
  d.need("b32");
  Slots targets = d.targets(d.operand(0));
  targets.resize(2, kSinkSlot);
  const int source = d.data(d.operand(1))[0], choice = d.source(d.operand(2)), control = d.source(d.operand(3));
  d.op->cost = 4;
  d.need("sync");
  d.op->splits = true;
  d.runs([=, mask = d.source(d.operand(-1))](Group& group) {
    if (!group.gather(members_of(group, mask))) return true;
    Registers& registers = group.registers;
    Cell received[32];
    Mask in_range = 0;
    for (int lane : Each{group.active}) {
      const int b = registers[choice][lane] & 31, c = registers[control][lane], segment = c >> 8 & 31;
      const int base = lane & segment, bound = base | (c & 31 & ~segment);
      const int wanted = mode == 'u'   ? lane - b
                         : mode == 'd' ? lane + b
                         : mode == 'b' ? lane ^ b
                                       : base | (b & ~segment);
      if (mode == 'u' ? wanted >= bound : wanted <= bound) in_range |= only(lane);
      const int from = in_range & only(lane) ? wanted : lane;
      received[lane] = registers.get(source, from);
      if (!(group.lanes & only(from)))
        received[lane] = {0, ones(32), group.warp.grid.origins.add("a shuffle from a lane that did not take part")};
    }
    for (int lane : Each{group.active}) registers.set(targets[0], lane, received[lane]);
    registers.set_predicate(targets[1], group.active, in_range);
    return false;
  });
});

const Instruction kVote("vote", [](Decoder& d) {
  const Word mode = d.need("all any uni ballot");
  d.need("pred b32");
  const int target = d.target(d.operand(0));
  const bool is_negated = d.operand(1)[0] == '!';
  const Predicate source{d.data(d.operand(1).substr(is_negated), "pred")[0], is_negated};
  runs_by_teams(d, [=](Group& group, Mask team) {
    const Mask ayes = group.registers.true_lanes(source) & team;
    const bool holds = mode == "any" ? ayes : ayes == team || (mode == "uni" && !ayes);
    answer(group, team, target, mode == "ballot" ? ayes : holds, source.slot);
  });
});

const Instruction kReduceAcrossLanes("redux", [](Decoder& d) {
  const Word operation = d.need("add min max and or xor");
  const Reduction reduce(operation, Type(d.need("u32 s32 b32")));
  const int target = d.target(d.operand(0)), source = d.data(d.operand(1))[0];
  runs_by_teams(d, [=](Group& group, Mask team) {
    u64 result = group.registers[source][first_lane(team)];
    for (int lane : Each{team & (team - 1)}) result = reduce(result, group.registers[source][lane]);
    answer(group, team, target, result, source);
  });
});

const Instruction kMatchLanes("match.any", [](Decoder& d) {
  const int target = d.target(d.operand(0)), source = d.source(d.operand(1), d.need("b32 b64"));
  runs_by_teams(d, [=](Group& group, Mask team) {
    Lanes alike;
    for (int lane : Each{team}) alike[lane] = group.registers.agreeing(source, lane) & team;
    group.registers.set(target, team, alike);
  });
});

const Instruction kElect("elect", [](Decoder& d) {
  const Slots targets = d.targets(d.operand(0));
  runs_by_teams(d, [leader = targets.front(), elected = targets.back()](Group& group, Mask team) {
    group.registers.fill(leader, team, first_lane(team));
    group.registers.set_predicate(elected, team, only(first_lane(team)));
  });
});

const Instruction kActiveMask("activemask", [](Decoder& d) {
  d.need("b32");
  d.runs([target = d.target(d.operand(0))](Group& group) { group.registers.fill(target, group.active, group.active); });
});

}  // namespace
