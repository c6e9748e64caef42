// What a sample of a launch did: the clusters that one set of SMs would run, block by block for each warp.
//
// While it is recorded, asynchronous work ends as it is issued, so all that happens belongs to the running instruction.
#pragma once
#include <deque>
#include <unordered_map>

#include "code.h"
#include "grid.h"

// What one run of an instruction did.
struct Detail {
  bool has_run = false;
  bool is_new = false;  // to these SMs, so that it has to wait for DRAM, whichever SM asks first
  u16 ctas = 0;         // of the cluster, whose shared memory it uses: a bit for each
  u16 buffer = 0;       // of global memory
  u16 signals = 0;
  u32 passes = 0;            // through the shared memory or L1 of each of those CTAs, of up to 128 bytes each
  u32 bytes = 0, lines = 0;  // that cross between the SM and L2, and the 128-byte lines that they are in
  u32 first_sector = 0;      // of a read from L2, counted from 1
  u32 amount = 0;            // an MMA's columns for 128 rows, the bytes of an st.async, or nanoseconds of sleep
  int awaited = kNoSignal;
};

// A part in completing a barrier's phase.
struct Contribution {
  int signal;
  bool is_remote;  // it has yet to cross to another SM
};

struct WarpTrace {
  int cta;  // in the order of their starts
  std::vector<int> blocks;
  std::deque<Detail> details;
  std::vector<Contribution> contributions;
};

struct ClusterTrace {
  i64 index;
  std::vector<WarpTrace> warps;  // CTA by CTA
};

// Laid out as in host/tracing.py.
struct Traffic {
  double read, written;
};

class Trace {
 public:
  // `place`, from 0 to 1, chooses among the sets of SMs. A negative one takes as many of the first clusters instead.
  // A neighbour's trace has only the cluster that starts beside that set's first.
  Trace(const Grid& grid, double place, bool is_neighbour);
  // The clusters of that set, in an order of which any start is a fair sample.
  std::deque<i64> sample() const;
  bool is_long_enough() const;
  void start_cluster(Cluster& cluster, i64 index);
  // For each buffer, the share of the first cluster's reads that its neighbour makes at the same point of its work.
  // Those that are multicast do not count: they have been merged already.
  std::vector<double> common_reads(const Trace& neighbour) const;

  // The running instruction is announced, and taken back if it has to be tried again.
  void reach(Group& group, int pc) {
    if (code.starts_block(pc)) start_block(group, pc);
  }
  void run(Group& group, int pc);
  void take_back(Warp& warp, int pc);

  Detail& detail() { return *detail_; }
  void touch_shared(const Cta& cta, Mask lanes, const u64* offsets, u32 size);
  void touch_global(const Memory& buffer, Mask lanes, const u64* offsets, u32 size);
  void copy_shared(const Cta& cta, u64 bytes);
  void copy_global(const Memory& buffer, u64 offset, u64 row_bytes, u64 rows);
  // Gives `signal` a number, if it has none. With no `owner`, it is the cluster's.
  void contribute(int& signal, const Cta* owner);

  const Code code;
  const Launch launch;
  std::deque<ClusterTrace> clusters;
  std::vector<int> contributions;  // to each signal
  std::vector<Traffic> traffic;    // of each buffer
  i64 cancelled = 0;               // clusters whose work another took over
  u64 instructions = 0;
  bool shares_by_atomics = false;

 private:
  struct Cached {
    u64 sector;
    int reader;
  };

  void start_block(Group& group, int pc);
  bool has_arrived(int reader) const;
  void cross(const Memory& buffer, u64 offset, u64 bytes, u64 lines);

  const Memory* buffers_;
  const Warp* warp_ = nullptr;
  const Coded* op_ = nullptr;
  Detail *detail_ = &unused_, unused_;
  const double place_;
  const bool is_neighbour_;
  std::vector<std::vector<Cached>> l1_;         // of each SM
  std::unordered_map<u64, int> first_readers_;  // by the line at which a read starts
};
