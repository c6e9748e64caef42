// The state of mbarriers, and of the barriers that count warps.
#pragma once
#include "warp.h"

constexpr int kNoSignal = -1;  // a trace numbers the phases and rounds of all barriers

class Mbarrier {
 public:
  Mbarrier(Cta& cta, u32 offset, i64 count, const Access& init);
  std::string name() const;
  std::string describe() const;

  void arrive(i64 count, const Clock& clock);
  void expect(i64 bytes);
  // Ends an asynchronous `access`, if one is given: whoever sees this phase complete is ordered after it.
  void deliver(i64 bytes, const Clock& clock, Access* access);
  // Logs an access that `warp` is now issuing, for `deliver_later` to end.
  Access& completes(Warp& warp, const char* what, int flags) const;
  void deliver_later(Warp& warp, i64 bytes, const Clock& clock, Access& access);

  Cta& cta;
  const u32 offset;
  const Access& init;
  const int agent;
  i64 expected;
  int phase = 0, phases_seen = 0;
  Clock completed;  // what a successful wait learns
  Waits waits;
  int signal = kNoSignal, completed_signal = kNoSignal;

 private:
  void note(const Clock& clock);

  i64 pending_, bytes_pending_ = 0;
  Clock arrived_;
};

// One use of a named barrier or of the cluster barrier.
struct Round {
  u32 threads = 0;           // 0 for all that have not exited
  std::vector<Warp*> warps;  // that have arrived
  Clock clock;
  bool is_complete = false;
  Waits waits;
  std::vector<std::function<void()>> on_completion;
  int votes = 0, true_votes = 0;
  const Op* aligned_wait = nullptr;  // the instruction, which all that wait must share
  int signal = kNoSignal;

  void arrive(Warp& warp, const Clock& released);
  void complete(const Clock& also_known);
};
