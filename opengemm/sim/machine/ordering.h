// Happens-before: vector clocks, and the history of a memory that each new access is checked against.
//
// An *agent* is anything whose progress can be observed: a warp, an mbarrier (its phases), or a queue of asynchronous
// work. Each access is stamped with an agent and an epoch, and is ordered before whoever has learnt of that epoch.
// An asynchronous access carries the stamp of its completion, so it owns its memory until that has been *observed*,
// however early it really ended. No verdict depends on the schedule having been unlucky.
#pragma once
#include <functional>
#include <memory>
#include <vector>

#include "errors.h"

// What a clock knows of each agent.
enum Row {
  kDone,     // the latest epoch known to be over
  kVisible,  // ... whose writes have also been released to this thread
  kFenced,   // ... and have passed a proxy fence, so that TMA and the tensor cores see them
  kRows
};
constexpr int kUnfinished = INT32_MAX;  // the epoch of work that has not yet signalled its mbarrier
constexpr int kPreviousKernel = 0;      // the agent that griddepcontrol.wait waits for
constexpr int kNoStream = -1;

class Clock {
 public:
  bool is_empty() const { return epochs_.empty(); }
  bool knows(int agent, int epoch, Row row = kDone) const { return epoch <= at(agent, row); }
  void advance(int agent, int epoch);
  void join(const Clock& other);         // to what either knows
  void keep_common(const Clock& other);  // to what both know
  void set_row(Row row, const Clock& source, Row source_row);

 private:
  int at(size_t agent, Row row) const { return agent * kRows < epochs_.size() ? epochs_[agent * kRows + row] : 0; }
  std::vector<int> epochs_;
};

struct Access {
  enum Flags : u8 {
    kReads = 0,
    kWrites = 1,
    kAsynchronous = 2,
    kAsyncProxy = 4,
    kByAsyncProxy = kAsynchronous | kAsyncProxy,
    kAtomic = 8,  // atomic and volatile accesses do not race with each other
    kBySeveralLanes = 16,
    kOvertakesReads = 32,  // those of its own stream
  };

  const char* what;  // "a store", "a TMA load"
  const Warp* warp;
  const Op* op;
  int agent, epoch;
  int stream;  // accesses of one stream are in order without any wait
  u8 flags;
  u32 number = 0;           // in the log
  u32 checked_against = 0;  // the last access that was found not to conflict with it

  bool is(Flags flag) const { return flags & flag; }
  bool precedes(const Clock& clock, Row row = kDone) const { return clock.knows(agent, epoch, row); }
  std::string describe() const;
};

// A cluster's accesses, numbered from 1. They never move.
class AccessLog {
 public:
  Access& add(const Access& access);
  Access& operator[](u32 number) { return blocks_[number / kInBlock][number % kInBlock]; }
  u32 next_number() const { return next_number_; }

 private:
  static constexpr u32 kInBlock = 128;
  std::vector<std::unique_ptr<Access[]>> blocks_;
  u32 next_number_ = 1;
};

// An access from the log, by a thread that knows `clock`.
struct Touch {
  Access& access;
  const Clock& clock;
  std::function<void(const Access&)> further_check = nullptr;  // for each earlier access that conflicts
};

// For each unit of one memory, its last write and each agent's last read.
class History {
 public:
  History(const char* name, u32 size, int unit_shift, AccessLog& log, bool strict);
  const Access* last_write(u32 offset);
  // Checks and notes that `touch` covers these bytes.
  void record(const Touch& touch, u32 offset, u32 size) {
    // Most accesses read one whole unit, in a page that their agent has read before.
    Page& page = pages_[offset >> page_shift_];
    if (size != 1u << page.unit_shift || offset & (size - 1) || touch.access.is(Access::kWrites))
      return record_range(touch, offset, size);
    for (Reads& reads : page.reads) {
      if (reads.agent != touch.access.agent) continue;
      const u32 unit = (offset & ((1u << page_shift_) - 1)) >> page.unit_shift;
      check_once(page.writes[unit], touch);
      reads.table[unit] = touch.access.number;
      return;
    }
    record_range(touch, offset, size);
  }

 private:
  using Table = std::vector<u32>;  // of numbers in the log, or 0
  struct Reads {
    int agent;
    Table table;
  };
  // Its units start large, for speed, and shrink when a smaller access needs it.
  struct Page {
    int unit_shift;
    Table writes;
    std::vector<Reads> reads;
  };
  static constexpr int kUnitsInPageShift = 6;

  void record_range(const Touch& touch, u32 offset, u32 size);
  void record_in_page(const Touch& touch, Page& page, u32 offset, u32 size);
  void refine(Page& page, int unit_shift);
  void check_once(u32 number, const Touch& touch) {
    if (number == 0 || number == touch.access.number) return;
    Access& earlier = log_[number];
    if (earlier.checked_against != touch.access.number) check(earlier, touch);
    earlier.checked_against = touch.access.number;
  }
  void check(const Access& earlier, const Touch& touch) const;

  const char* name_;
  int page_shift_;
  AccessLog& log_;
  bool strict_;
  std::vector<Page> pages_;
};
