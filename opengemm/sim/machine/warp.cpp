#include "warp.h"

#include <algorithm>

#include "trace.h"

void Wait::end() {
  if (!group) return;
  group->warp.grid.make_ready(group->warp);
  group->stop_waiting();
}

void wake(Waits& waits) {
  for (const std::shared_ptr<Wait>& wait : waits) wait->end();
  waits.clear();
}

std::shared_ptr<Wait> Group::block(std::function<std::string()> reason, Then then) {
  pc -= then == Then::kRetry;
  if (warp.trace && then == Then::kRetry) warp.grid.trace->take_back(warp, pc);
  return wait = std::make_shared<Wait>(Wait{this, warp.op, std::move(reason), then == Then::kRetry});
}

void Group::stop_waiting() {
  if (wait) wait->group = nullptr;
  wait = nullptr;
}

bool Group::is_spinning(u64 observation) { return !failed_polls.insert(scramble(observation) + pc).second; }

bool Group::gather(Mask members) {
  if (members & warp.alive & ~lanes) return wait_for_lanes(members), false;
  warp.share_knowledge(members);
  return true;
}

std::vector<Group*> Group::meet(Mask members, u64 meeting) {
  std::vector<Group*> met{this};
  Mask present = lanes;
  for (const auto& other : warp.groups)
    if (other->wait && other->wait->meeting == meeting) met.push_back(other.get()), present |= other->lanes;
  if (members & warp.alive & ~present) {
    wait_for_lanes(members).meeting = meeting;
    return {};
  }
  for (Group* other : met)
    if (other != this) other->stop_waiting(), ++other->pc;
  warp.share_knowledge(members);
  return met;
}

u64 Group::uniform(int slot, const char* name) const {
  const int lane = first_lane(active);
  if (active & ~registers.agreeing(slot, lane))
    fail("illegal-instruction", "%s must be the same in every lane of the warp", name);
  return registers[slot][lane];
}

Wait& Group::wait_for_lanes(Mask members) {
  const auto reason = [this, members] { return text("lanes 0x%08x of its warp", members & warp.alive & ~lanes); };
  Waits& waits = warp.waits_for_lanes;
  waits.erase(std::remove_if(waits.begin(), waits.end(), [](const auto& one) { return !one->group; }), waits.end());
  return *waits.emplace_back(block(reason, Then::kRetry));
}

Warp::Warp(Cta& owner, int number, Mask lanes)
    : cta(owner),
      cluster(owner.cluster),
      grid(cluster.grid),
      index(number),
      alive(lanes),
      registers(grid.take_registers()),
      op(&grid.program.ops[0]),
      agent(cluster.new_agent()),
      knowledge_{{kAllLanes}} {
  groups.emplace_back(new Group{*this, *registers, lanes, lanes, 0});
}

std::string Warp::name() const { return text("warp %d of CTA %s", index, cta.name.c_str()); }

const Clock& Warp::clock(Mask lanes) {
  const Clock* found = nullptr;
  for (const Knowledge& known : knowledge_) {
    if (!(known.lanes & lanes)) continue;
    if (found && found != &common_) common_ = *found;
    if (found) common_.keep_common(known.clock);
    found = found ? &common_ : &known.clock;
  }
  return *found;
}

Clock Warp::release(Mask lanes, bool is_relaxed) {
  Clock released;
  for (const Knowledge& known : knowledge_)
    if (known.lanes & lanes) released.join(known.clock);
  released.advance(agent, epoch++);
  if (is_relaxed) released.set_row(kVisible, at_last_fence, kVisible);
  return released;
}

// Afterwards, what any of `lanes` knows is kept apart from what the other living lanes know.
void Warp::set_apart(Mask lanes) {
  if (!(alive & ~lanes)) return;
  for (size_t place = 0, count = knowledge_.size(); place < count; ++place) {
    const Mask inside = knowledge_[place].lanes & lanes, outside = knowledge_[place].lanes & ~lanes;
    if (!inside || !outside) continue;
    knowledge_.push_back({outside, knowledge_[place].clock});
    knowledge_[place].lanes = inside;
  }
}

void Warp::acquire(Mask lanes, const Clock& learnt) {
  set_apart(lanes);
  for (Knowledge& known : knowledge_)
    if (known.lanes & lanes) known.clock.join(learnt);
}

void Warp::observe(Mask lanes, int other_agent, int other_epoch) {
  set_apart(lanes);
  for (Knowledge& known : knowledge_)
    if (known.lanes & lanes) known.clock.advance(other_agent, other_epoch);
}

void Warp::share_knowledge(Mask lanes) {
  first_unshared_access = cluster.log.next_number();
  if (knowledge_.size() == 1) return;
  std::vector<Knowledge> shared{{lanes}};
  for (Knowledge& known : knowledge_) {
    if (known.lanes & lanes) shared[0].clock.join(known.clock);
    if (known.lanes & ~lanes) shared.push_back({known.lanes & ~lanes, std::move(known.clock)});
  }
  knowledge_.swap(shared);
}

bool Warp::run(int steps) {
  while (steps > 0) {
    Group* group = next_group();
    if (!group) return false;
    const int done = run_group(*group, steps);
    steps -= done, grid.work += done, lately.steps += done;
  }
  // So that a lane that spins cannot starve the others.
  if (groups.size() > 1) std::rotate(groups.begin(), groups.begin() + 1, groups.end());
  return true;
}

void Warp::exit(Group& group) {
  alive &= ~group.lanes;
  groups.erase(std::find_if(groups.begin(), groups.end(), [&](const auto& one) { return one.get() == &group; }));
  wake(waits_for_lanes);
  if (alive) return;
  grid.return_registers(std::move(registers));
  cta.warp_exited(*this);
}

void Warp::split(Group& group, Mask lanes, int pc, int rejoin) {
  if (rejoin >= 0 && !expected_at(rejoin)) rejoins_.push_back({rejoin, 0});
  for (Rejoin& one : rejoins_)
    if (one.pc == rejoin) one.lanes |= group.lanes;
  group.active = group.lanes &= ~lanes;
  groups.emplace_back(new Group{*this, *registers, lanes, lanes, pc});
  groups.back()->first_detail = group.first_detail;
}

void Warp::jump(Group& group, int pc) {
  if (group.pc - pc > lately.loop_length) lately.loop_length = group.pc - pc, lately.widest_loop = op;
  group.pc = pc;
}

Mask Warp::expected_at(int pc) const {
  for (const Rejoin& rejoin : rejoins_)
    if (rejoin.pc == pc) return rejoin.lanes;
  return 0;
}

Group* Warp::next_group() {
  if (groups.size() > 1) merge_groups();
  if (groups.size() == 1) rejoins_.clear();
  // Lanes wait where paths rejoin, as on a GPU, but only for lanes that are able to come.
  Group* earliest = nullptr;
  for (const auto& group : groups) {
    if (group->wait) continue;
    if (!(expected_at(group->pc) & alive & ~group->lanes)) return group.get();
    if (!earliest || group->pc < earliest->pc) earliest = group.get();
  }
  return earliest;
}

void Warp::merge_groups() {
  const auto can_merge = [](const Group& group) { return !group.wait || group.wait->retries; };
  for (size_t first = 0; first < groups.size(); ++first) {
    Group& kept = *groups[first];
    for (size_t second = groups.size() - 1; second > first && can_merge(kept); --second) {
      Group& other = *groups[second];
      if (other.pc != kept.pc || !can_merge(other)) continue;
      kept.lanes |= other.lanes;
      kept.stop_waiting(), other.stop_waiting();
      groups.erase(groups.begin() + second);
    }
  }
}

int Warp::run_group(Group& group, int steps) {
  const Op* ops = grid.program.ops.data();
  Registers& own = *registers;
  int done = 0;
  do {
    if (trace) grid.trace->reach(group, group.pc);
    op = &ops[group.pc++];
    done += op->cost;
    const Mask lanes = op->guard < 0 ? group.lanes : group.lanes & (own.true_lanes(op->guard) ^ op->guard_flip);
    if (!lanes) continue;
    if (!op->run) own.compute(*op, lanes);
    else if (execute(group, lanes)) break;
  } while (done < steps && !expected_at(group.pc));
  return done;
}

bool Warp::execute(Group& group, Mask lanes) {
  if (lanes != group.lanes && op->splits) {
    split(group, group.lanes & ~lanes, group.pc--, op->rejoin);
    if (trace) grid.trace->take_back(*this, group.pc);
    return true;
  }
  if (trace) grid.trace->run(group, group.pc - 1);
  group.active = lanes;
  group.registers.check_operands(*op, lanes, grid.origins);
  if (op->needs_full_warp) {
    if (alive != kAllLanes) fail("illegal-instruction", "this needs all 32 lanes of the warp, and some have exited");
    if (!group.gather(kAllLanes)) return true;
  }
  return op->run(group);
}

AsyncQueue::AsyncQueue(Warp& warp) : agent(warp.cluster.new_agent()) {}
