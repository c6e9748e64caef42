// One launch: starts clusters as room frees up, interleaves their warps, and ends asynchronous work early or late.
#pragma once
#include "cluster.h"

class Trace;

// These two are laid out as in host/interpreter.py.
struct Buffer {
  const char* name;
  u8 *data, *tags;
  i64 size, is_read_only;
};

struct Launch {
  enum Completion : i64 { kRandom, kEarly, kLate };

  Dim3 grid, block, cluster;
  i64 has_clusters, shared_bytes;
  i64 overlaps;  // it may start before the previous kernel has ended
  i64 sites;     // sets of SMs, each as large as a cluster
  i64 clusters_per_site;
  i64 registers;  // per thread at the start; 0 if setmaxnreg has no effect
  i64 seed;
  Completion completion;
  i64 strict;
  i64 most_barren_steps;
  const u8* parameters;
  const u64* variables;
  const Buffer* buffers;
  i64 buffer_count;
  const char* origins;

  Dim3 clusters() const { return {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]}; }
};

// A number that depends on every bit of this one.
constexpr u64 scramble(u64 number) {
  for (int round = 0; round < 3; ++round) number = (number ^ number >> 31) * 0x9E3779B97F4A7C15 + 1;
  return number ^ number >> 31;
}

class Grid : public KeepsStates<Grid> {
 public:
  Grid(const Program& program, const Launch& launch);
  // For about so many steps. Returns false once the launch has ended.
  bool run(u64 steps);
  // Before it runs. It then runs only the trace's sample of its clusters, and leaves out the sums of MMAs.
  void record(Trace& into);

  const Program& program;
  const Launch launch;
  GlobalMemory memory;
  Origins origins;
  Slots slots_to_set;  // whose values depend on the launch or on the warp
  u64 work = 0;
  u64 progress = 0;  // counts events that could end somebody's wait
  Waits flag_waits;  // of threads that spin on a word of memory
  Trace* trace = nullptr;

  bool is_strict() const { return launch.strict; }
  i64 unstarted_clusters() const { return volume(launch.clusters()) - next_cluster_ + next_in_line_.size(); }
  u64 address_of(const Slot& variable) const;
  std::unique_ptr<Registers> take_registers();
  void return_registers(std::unique_ptr<Registers> registers) { spare_registers_.push_back(std::move(registers)); }

  void make_ready(Warp& warp);
  // Ends asynchronous work that `warp` is now issuing. Actions that share a `last_due` keep their order.
  void later(Warp& warp, std::function<void()> action, u64* last_due = nullptr);
  // Takes a cluster that has not started out of the launch, and gives its index, or -1.
  i64 cancel_cluster();
  void cluster_exited(Cluster& cluster);

 private:
  struct Event {
    std::function<void()> action;
    std::shared_ptr<Cluster> cluster;  // which may have exited
    const Warp* warp;
    const Op* op;
  };

  u64 draw(u64 count) { return scramble(random_state_++) % count; }
  i64 take_unstarted(size_t place);
  void start_cluster(i64 site);
  void run_event();
  void run_warp();
  void choose_cluster();
  void count_barren_steps(Cluster& cluster, u64 steps);
  void time_out_polls();

  u64 random_state_;
  u8 unset_origin_;
  std::vector<std::unique_ptr<Registers>> spare_registers_;
  i64 next_cluster_ = 0;
  std::deque<i64> next_in_line_;  // the first few clusters that have not started
  std::vector<std::shared_ptr<Cluster>> running_;
  std::vector<Cluster*> ready_;       // those with a ready warp, but for the current one
  std::shared_ptr<Cluster> current_;  // whose warps take turns
  Cluster* suspect_ = nullptr;        // of never ending
  u64 turn_ = 0, turns_left_ = 0, bytes_written_ = 0;
  std::multimap<u64, Event> events_;  // by the turn at which they are due
  u64 time_outs_ = 0, stalled_at_ = 0;
};
