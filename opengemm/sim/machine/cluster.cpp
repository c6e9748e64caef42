#include "cluster.h"

#include <algorithm>

#include "grid.h"

namespace {

constexpr int kSharedUnitShift = 4;

Dim3 id_of_cta(const Cluster& cluster, u32 rank) {
  const Dim3& shape = cluster.grid.launch.cluster;
  Dim3 id = unravel(rank, shape);
  for (int axis = 0; axis < 3; ++axis) id[axis] += cluster.id[axis] * shape[axis];
  return id;
}

}  // namespace

Cluster::Cluster(Grid& owner, i64 index, i64 place)
    : grid(owner), site(place), id(unravel(index, owner.launch.clusters())) {
  for (int rank = 0; rank < volume(grid.launch.cluster); ++rank) ctas.emplace_back(new Cta(*this, rank));
}

Cta& Cluster::cta(u64 rank) const {
  if (rank >= ctas.size()) fail("out-of-bounds", "a cluster of %zu CTA(s) has no rank %lu", ctas.size(), rank);
  return *ctas[rank];
}

std::vector<Cta*> Cluster::ctas_in(u32 mask) const {
  if (!mask) fail("illegal-instruction", "the multicast mask names no CTA");
  std::vector<Cta*> named;
  for (int rank : Each{mask}) named.push_back(&cta(rank));
  return named;
}

std::vector<Warp*> Cluster::warps() const {
  std::vector<Warp*> all;
  for (const auto& one : ctas)
    for (const auto& warp : one->warps) all.push_back(warp.get());
  return all;
}

void Cluster::check_barrier() {
  if (barrier->warps.empty() || !missing_at_barrier().empty()) return;
  for (const auto& one : ctas) barrier->clock.join(one->of_exited_warps);
  barrier->complete({});
  barrier = std::make_shared<Round>();
}

std::vector<Warp*> Cluster::missing_at_barrier() const {
  std::vector<Warp*> missing;
  for (Warp* warp : warps())
    if (warp->alive && !std::count(barrier->warps.begin(), barrier->warps.end(), warp)) missing.push_back(warp);
  return missing;
}

Cta::Cta(Cluster& owner, u32 number)
    : cluster(owner),
      grid(owner.grid),
      rank(number),
      id(id_of_cta(owner, number)),
      name(text("(%ld, %ld, %ld)", id[0], id[1], id[2])),
      shared_end(kReservedSharedBytes + grid.program.static_shared_bytes + grid.launch.shared_bytes),
      shared("shared memory", align(shared_end, 1024)),
      history(shared.name, shared.size, kSharedUnitShift, owner.log, grid.is_strict()) {
  for (i64 threads = volume(grid.launch.block); threads > 0; threads -= 32) start_warp(ones(threads));
}

void Cta::start_warp(Mask lanes) {
  Warp& warp = *warps.emplace_back(new Warp(*this, warps_alive++, lanes));
  for (int slot : grid.slots_to_set) {
    const Slot& about = grid.program.slots[slot];
    Lanes values;
    const bool differs = about.name.substr(0, 4) == "tid." || about.name.substr(0, 4) == "lane";
    for (int lane = 0; lane < 32; ++lane) {
      if (lane && !differs) values[lane] = values[0];
      else if (about.kind == Slot::kSpecial) values[lane] = u32(special_register(about.name, warp.index, lane));
      else values[lane] = about.kind == Slot::kShared ? rank << kRankShift | about.value : grid.address_of(about);
    }
    warp.registers->set(slot, kAllLanes, values);
  }
  grid.make_ready(warp);
}

u64 Cta::special_register(Word register_name, int warp, int lane) const {
  const Launch& launch = grid.launch;
  const Word stem = register_name.substr(0, register_name.find('.'));
  const int axis = register_name.back() - 'x';
  const u64 own = only(lane), ctas = volume(launch.cluster);
  if (stem == "tid") return unravel(32 * warp + lane, launch.block)[axis];
  if (stem == "ntid") return launch.block[axis];
  if (stem == "ctaid") return id[axis];
  if (stem == "nctaid") return launch.grid[axis];
  if (stem == "clusterid") return cluster.id[axis];
  if (stem == "nclusterid") return launch.clusters()[axis];
  if (stem == "cluster_ctaid") return unravel(rank, launch.cluster)[axis];
  if (stem == "cluster_nctaid") return launch.cluster[axis];
  const std::pair<Word, u64> scalars[] = {
      {"laneid", lane},
      {"lanemask_eq", own},
      {"lanemask_lt", own - 1},
      {"lanemask_le", 2 * own - 1},
      {"lanemask_gt", -2 * own},
      {"lanemask_ge", -own},
      {"warpid", warp},
      {"WARP_SZ", 32},
      {"cluster_ctarank", rank},
      {"cluster_nctarank", ctas},
      {"is_explicit_cluster", launch.has_clusters},
      {"smid", cluster.site * ctas + rank},
      {"nsmid", launch.sites * ctas},
      {"dynamic_smem_size", launch.shared_bytes},
      {"total_smem_size", shared_end - kReservedSharedBytes},
  };
  for (const auto& [known, value] : scalars)
    if (known == stem) return value;
  unsupported("the special register %.*s", int(stem.size()), stem.data());
}

void Cta::check_bounds(u64 start, u64 end, const char* what) const {
  if (start < kReservedSharedBytes || end > shared_end)
    fail("out-of-bounds", "%s touches shared addresses 0x%lx to 0x%lx, and the CTA has 0x%x to 0x%lx", what, start,
         end - 1, kReservedSharedBytes, shared_end - 1);
}

void Cta::visit(const Access& access, const Clock& clock) {
  check_running(access.what);
  const auto has_started = [&](const auto& warp) { return clock.knows(warp->agent, 1); };
  if (&access.warp->cta != this && std::none_of(warps.begin(), warps.end(), has_started))
    fail("race", "%s reaches CTA %s, which may not have started: no cluster barrier came first", access.what,
         name.c_str());
  for (const Access*& visitor : visitors_)
    if (visitor->agent == access.agent && !strcmp(visitor->what, access.what)) return void(visitor = &access);
  visitors_.push_back(&access);
}

void Cta::check_running(const char* what) const {
  if (!warps_alive) fail("race", "%s reaches the shared memory of CTA %s, which has exited", what, name.c_str());
}

void Cta::add_mbarrier(u32 offset, i64 count, const Access& init) {
  mbarriers_[offset] = &all_mbarriers_.emplace_back(*this, offset, count, init);
}

Mbarrier& Cta::mbarrier(u32 offset, const Warp& warp, const Clock& clock) {
  const auto found = mbarriers_.find(offset);
  if (found == mbarriers_.end()) {
    check_bounds(offset, offset + 8, "an mbarrier operation");
    fail("barrier", "no mbarrier has been initialised at 0x%x of CTA %s", offset, name.c_str());
  }
  Mbarrier& barrier = *found->second;
  for (u32 word : {offset, offset + 4})
    if (const Access* writer = history.last_write(word); writer != &barrier.init)
      fail("barrier", "%s has overwritten %s", writer->describe().c_str(), barrier.name().c_str());
  if (barrier.init.warp == &warp || barrier.init.precedes(clock, kVisible)) return barrier;
  if (barrier.init.precedes(clock))
    fail("missing-fence",
         "this uses %s, and only a .relaxed arrival, with no fence.mbarrier_init before it, orders the two",
         barrier.name().c_str());
  fail("race", "this uses %s, and no barrier orders the two", barrier.name().c_str());
}

void Cta::check_named_barrier(int number) {
  std::unique_ptr<Round>& barrier = named_barriers[number];
  if (!barrier || 32 * barrier->warps.size() < (barrier->threads ? barrier->threads : 32 * warps_alive)) return;
  barrier->complete(barrier->threads ? Clock() : of_exited_warps);
  barrier = nullptr;
  ++grid.progress;
}

void Cta::warp_exited(Warp& warp) {
  --warps_alive, ++grid.progress;
  of_exited_warps.join(warp.release(kAllLanes));
  for (int number = 0; number < 16; ++number) check_named_barrier(number);
  cluster.check_barrier();
  if (warps_alive) return;
  if (check_at_exit) check_at_exit();
  for (const Access* access : visitors_) {
    if (!grid.is_strict() || access->precedes(of_exited_warps)) continue;
    Fault fault{"race", text("CTA %s exits without having waited for %s, in its shared memory", name.c_str(),
                             access->describe().c_str())};
    throw fault.blame(*access->warp, *access->op);
  }
  if (std::none_of(cluster.ctas.begin(), cluster.ctas.end(), [](const auto& one) { return one->warps_alive; }))
    grid.cluster_exited(cluster);
}
