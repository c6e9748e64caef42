// Blackwell's tensor memory, and the order of tcgen05 work.
#pragma once
#include "addresses.h"

// One CTA's. It is stored column by column.
class TensorMemory {
 public:
  static constexpr u32 kLanes = 128, kColumns = 512;
  static constexpr u32 kBand = 16;  // no instruction touches fewer lanes than this
  static constexpr u32 offset_of(u32 column, u32 lane) { return 4 * (column * kLanes + lane); }

  explicit TensorMemory(Cta& cta);
  // Checks and records an access to `count` columns, in every lane or in some.
  void record(const Touch& touch, u32 column, u32 count, u32 first_lane = 0, u32 lanes = kLanes);
  void allocate(u32 start, u32 count, const Warp& warp);
  bool has_allocation(u32 start, u32 count) const;
  void free(u32 start, u32 count);

  Memory memory;
  u32 may_allocate = kColumns;
  Group* waiting_for_peer = nullptr;
  std::string request;  // of that group

 private:
  struct Allocation {
    u32 count;
    const Warp* warp;
    const Op* op;
  };

  Cta& cta_;
  History history_;
  std::map<u32, Allocation> allocations_;  // by first column
};

// One thread's tcgen05.mma, .cp and .commit, which run in order.
struct Pipe : AsyncQueue {
  using AsyncQueue::AsyncQueue;
  u64 last_due = 0;
};
using Pipes = ForEachLane<Pipe>;

// PTX orders tcgen05 work across threads only between its two fences. A commit stands for the first.
Touch fenced_touch(Warp& warp, const Access& access, const Clock& clock);

int need_cta_group(Decoder& d);
std::vector<Cta*> pair_of(Cta& cta, int size);
