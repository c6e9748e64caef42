// A running cluster and its CTAs. Happens-before is tracked inside one cluster, as far as shared memory reaches.
#pragma once
#include <array>
#include <deque>

#include "barriers.h"

using Dim3 = std::array<i64, 3>;
inline i64 volume(const Dim3& shape) { return shape[0] * shape[1] * shape[2]; }
inline Dim3 unravel(i64 index, const Dim3& shape) {
  return {index % shape[0], index / shape[0] % shape[1], index / (shape[0] * shape[1])};
}

constexpr int kRankShift = 24;  // a shared address holds its CTA's rank in the cluster from this bit up

class Cta : public KeepsStates<Cta> {
 public:
  Cta(Cluster& cluster, u32 rank);

  Cluster& cluster;
  Grid& grid;
  const u32 rank;
  const Dim3 id;
  const std::string name;
  const u64 shared_end;
  Memory shared;
  History history;
  std::vector<std::unique_ptr<Warp>> warps;
  int warps_alive = 0;
  std::unique_ptr<Round> named_barriers[16];
  Clock of_exited_warps;
  std::function<void()> check_at_exit;

  void check_bounds(u64 start, u64 end, const char* what) const;
  // Notes an access from the log that this CTA has to outlive: one from another CTA, or an asynchronous one.
  void visit(const Access& access, const Clock& clock);
  void check_running(const char* what) const;

  void add_mbarrier(u32 offset, i64 count, const Access& init);
  void remove_mbarrier(u32 offset) { mbarriers_.erase(offset); }
  // For use by a thread that knows `clock`.
  Mbarrier& mbarrier(u32 offset, const Warp& warp, const Clock& clock);
  void check_named_barrier(int number);
  void warp_exited(Warp& warp);

 private:
  void start_warp(Mask lanes);
  u64 special_register(Word register_name, int warp, int lane) const;

  std::deque<Mbarrier> all_mbarriers_;  // late work may still signal one that has been replaced
  std::map<u32, Mbarrier*> mbarriers_;
  std::vector<const Access*> visitors_;
};

class Cluster : public std::enable_shared_from_this<Cluster> {
 public:
  Cluster(Grid& grid, i64 index, i64 site);

  Grid& grid;
  const i64 site;  // the SMs that it runs on, perhaps with other clusters
  const Dim3 id;
  AccessLog log;
  std::vector<std::unique_ptr<Cta>> ctas;
  std::shared_ptr<Round> barrier = std::make_shared<Round>();
  std::map<const u8*, Clock> flags;  // what a thread learns from an atomic or a volatile load, by address
  std::vector<Warp*> ready;
  u64 barren_steps = 0;  // since it last wrote global memory that the launch had not

  int new_agent() { return ++last_agent_; }
  Cta& cta(u64 rank) const;
  std::vector<Cta*> ctas_in(u32 mask) const;
  std::vector<Warp*> warps() const;
  void check_barrier();
  std::vector<Warp*> missing_at_barrier() const;

 private:
  int last_agent_ = kPreviousKernel;
};
