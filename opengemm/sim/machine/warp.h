// A warp: groups of lanes that each have their own program counter, and what those lanes know of other agents.
#pragma once
#include <memory>
#include <set>

#include "ordering.h"
#include "registers.h"

class Cluster;
class Cta;
class Grid;
struct WarpTrace;

// What each family of instructions keeps for a warp, a CTA or a launch. It is made on first use, from its owner.
template <class Owner>
class KeepsStates {
 public:
  template <class State>
  State& state() {
    static const char key = 0;
    for (const auto& [kind, kept] : states_)
      if (kind == &key) return *static_cast<State*>(kept.get());
    State* made = new State(static_cast<Owner&>(*this));
    states_.emplace_back(&key, Kept(made, [](void* kept) { delete static_cast<State*>(kept); }));
    return *made;
  }

 private:
  using Kept = std::unique_ptr<void, void (*)(void*)>;
  std::vector<std::pair<const char*, Kept>> states_;
};

// Why a group cannot run.
struct Wait {
  Group* group;  // null once it is over
  const Op* op;
  std::function<std::string()> reason;
  bool retries;        // it runs the same instruction again when woken
  bool polls = false;  // the instruction can time out
  u64 meeting = 0;

  void end();
};
using Waits = std::vector<std::shared_ptr<Wait>>;
void wake(Waits& waits);

enum class Then { kGoOn, kRetry };

// Lanes that run together.
struct Group {
  Warp& warp;
  Registers& registers;
  Mask lanes;
  Mask active;  // fewer than `lanes` during an instruction whose guard differs among them
  int pc;
  std::shared_ptr<Wait> wait;
  std::set<u64> failed_polls;
  bool has_timed_out = false;
  size_t first_detail = 0;  // in its warp's trace, of the block that it is in

  std::shared_ptr<Wait> block(std::function<std::string()> reason, Then then = Then::kGoOn);
  void stop_waiting();
  // True when this instruction sees the same thing a second time: once may be a mere peek.
  bool is_spinning(u64 observation);
  // For .sync and .aligned instructions. Blocks, and returns false, until `members` are all in this group.
  bool gather(Mask members);
  // As `gather`, for barriers, which lanes may reach through different instructions. Gives no groups if it blocks.
  std::vector<Group*> meet(Mask members, u64 meeting);
  u64 uniform(int slot, const char* name) const;

  // Calls `act(lanes, lane)` for each set of the active lanes that agree on both slots, with one lane of it.
  template <class Act>
  void for_each_team(int slot, int other_slot, Act act) const {
    for (Mask rest = active, team; rest; rest &= ~team) {
      const int lane = first_lane(rest);
      team = rest == only(lane) ? rest : rest & registers.agreeing(slot, lane) & registers.agreeing(other_slot, lane);
      act(team, lane);
    }
  }

 private:
  Wait& wait_for_lanes(Mask members);
};

class Warp : public KeepsStates<Warp> {
 public:
  Warp(Cta& cta, int index, Mask lanes);
  std::string name() const;

  Cta& cta;
  Cluster& cluster;
  Grid& grid;
  const int index;
  Mask alive;
  std::unique_ptr<Registers> registers;  // until it exits
  std::vector<std::unique_ptr<Group>> groups;
  const Op* op;  // the one being run
  bool is_ready = false;
  Waits waits_for_lanes;
  WarpTrace* trace = nullptr;

  // Ordering.
  const int agent;
  int epoch = 1;
  Clock at_last_fence;
  u32 first_unshared_access = 0;  // its lanes have not synchronised since this number of the log

  Access access(const char* what, int flags) const { return {what, this, op, agent, epoch, agent, u8(flags)}; }
  // What all of `lanes` know. It holds until the warp learns more, or this is called again.
  const Clock& clock(Mask lanes);
  // What any of `lanes` knows, and all that this warp has done so far.
  Clock release(Mask lanes, bool is_relaxed = false);
  void acquire(Mask lanes, const Clock& learnt);
  void observe(Mask lanes, int other_agent, int other_epoch);
  void share_knowledge(Mask lanes);

  // Running.
  bool run(int steps);  // for about so many, and says whether it could go on
  void exit(Group& group);
  void split(Group& group, Mask lanes, int pc, int rejoin);  // takes `lanes` out of `group`, to go on from `pc`
  void jump(Group& group, int pc);

  // What it has done since these were last cleared, which tells where a launch that does not end is.
  struct {
    u64 steps = 0;
    const Op* widest_loop = nullptr;  // its jump back
    int loop_length = 0;
  } lately;

 private:
  struct Knowledge {
    Mask lanes;
    Clock clock;
  };
  struct Rejoin {
    int pc;
    Mask lanes;  // that are expected there
  };

  void set_apart(Mask lanes);
  Group* next_group();
  void merge_groups();
  int run_group(Group& group, int steps);
  bool execute(Group& group, Mask lanes);
  Mask expected_at(int pc) const;

  std::vector<Knowledge> knowledge_;  // what one lane has waited for, another does not know until they synchronise
  Clock common_;
  std::vector<Rejoin> rejoins_;
};

// Asynchronous work that ends in the order of its issue, numbered from 1, and that is waited for in groups.
struct AsyncQueue {
  explicit AsyncQueue(Warp& warp);
  Access issue(const Warp& warp, const char* what, int flags) {
    return {what, &warp, warp.op, agent, ++issued, kNoStream, u8(flags)};
  }
  void commit() { groups.push_back(issued); }
  // By a wait that lets `allowed` groups run on. It is 0 if there is none.
  int last_awaited(size_t allowed) const { return groups.size() > allowed ? groups.rbegin()[allowed] : 0; }

  const int agent;
  int issued = 0;
  std::vector<int> groups;  // the last number in each
};

// A warp's state that each thread has for itself, made on first use.
template <class State>
class ForEachLane {
 public:
  explicit ForEachLane(Warp& warp) : warp_(warp) {}
  State& operator[](int lane) {
    if (!states_[lane]) states_[lane].reset(new State(warp_)), in_use |= only(lane);
    return *states_[lane];
  }

  Mask in_use = 0;

 private:
  Warp& warp_;
  std::unique_ptr<State> states_[32];
};
