// Plays a trace against a table of rates. Each warp issues in order, and waits for its operands, units and barriers.
#pragma once
#include <queue>

#include "memory_system.h"

// These three are laid out as in host/tracing.py. They are about the first SM.
struct Interval {
  i64 track, op;  // a warp of a resident CTA, or a Track
  double start, end;
};

struct Stall {
  double runs, cycles;  // of one warp of a CTA at one instruction, over all CTAs
};

struct Timing {
  double cycles;
  double products;                         // the cycles that its MMAs would take at the full rate
  double tensor, dram, l2, shared, issue;  // busy cycles
  const Stall* stalls;                     // warp by warp
  const double* lifetimes;                 // of each warp
  const Interval* intervals;
  i64 interval_count;
};

class Replay {
 public:
  Replay(const Trace& trace, const Rates& rates, const Conditions& conditions);
  Timing run();

 private:
  enum Track { kTensorTrack = -1, kCopyTrack = -2 };
  struct Value {
    double ready = 0;
    int cause = -1;  // the slow instruction that made it, if one did
  };
  struct Scheduler {
    Server issue, pipelines[kPipelines], transfers;
    double wgmmas_end = 0;
    double stolen = 0;  // by arithmetic, from wgmmas. Their times are kept on a clock that is behind by so much
  };
  struct Groups {
    double last = 0;  // the end of all work so far
    std::vector<double> ends;
  };
  // A warp of a resident cluster.
  struct Player {
    int seat, cta, index;
    Scheduler* scheduler;
    std::vector<Value> values;
    const WarpTrace* trace;
    double began, now;
    size_t block, position, first_detail, contribution;
    bool has_issued;  // the instruction at which it is waiting
    Groups queues[kQueues];
    std::vector<double> mma_starts;
  };
  struct Signal {
    int missing;
    double time = 0;
    std::vector<Player*> waiters;
  };

  void start_cluster(int seat, double now);
  void finish(Player& player);
  void play(Player& player);
  bool step(Player& player, int pc);
  double mmas_let_go(const Player& player, const Coded& op) const;
  void stall(Player& player, int pc, double until);
  void note(int track, int pc, double start, double end);
  double compute(Player& player, const Coded& op);
  double access(Player& player, const Coded& op, const Detail& detail);
  double copy(Player& player, int pc, const Detail& detail);
  void multiply_as_warpgroup(Player& player, int pc);
  void multiply_in_tensor_memory(Player& player, int pc, const Detail& detail);
  double perform(Player& player, int pc, const Detail& detail);
  void signal(Player& player, const Detail& detail, double time);

  const Trace& trace_;
  const Rates& rates_;
  const Conditions& conditions_;
  const int ctas_, warps_;  // of a cluster, and of a CTA
  MemorySystem memory_;
  std::vector<Scheduler> schedulers_;
  Server launcher_;
  std::vector<std::vector<int>> orders_;  // of each block that has run
  std::vector<const ClusterTrace*> unstarted_;
  std::vector<Player> players_;
  std::vector<int> playing_;  // in each seat
  std::vector<double> seat_ends_;
  std::vector<Signal> signals_;
  using Turn = std::pair<double, Player*>;
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns_;
  double end_ = 0, products_ = 0;

  std::vector<Stall> stalls_;
  std::vector<double> lifetimes_;
  std::vector<Interval> intervals_;
};
