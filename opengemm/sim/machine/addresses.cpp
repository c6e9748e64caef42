#include "addresses.h"

namespace {

struct LocalMemory : Memory {
  explicit LocalMemory(Warp& warp) : Memory("local memory", 32 * align(warp.grid.program.local_bytes, 32)) {}
};

u64 window_at(u64 address) { return address & ~ones(kWindowShift); }

}  // namespace

Space space_named(Word name) {
  if (name == "shared" || name == "shared::cta") return Space::kSharedCta;
  if (name == "shared::cluster") return Space::kSharedCluster;
  return name.empty() ? Space::kGeneric : name == "local" ? Space::kLocal : Space::kGlobal;
}

Space take_space(Decoder& d) { return space_named(d.take("global shared shared::* local const param param::*")); }

SharedPlace shared_place(Warp& warp, u64 address, Space space, const char* what) {
  if (space == Space::kGeneric && window_at(address) != window_of(Space::kSharedCta))
    fail("out-of-bounds", "%s needs an address in shared memory, and has 0x%lx", what, address);
  const u32 rank = u32(address) >> kRankShift, offset = address & ones(kRankShift);
  if (space != Space::kSharedCta) return {warp.cluster.cta(rank), offset};
  const bool is_offset_alone = rank == 0 && !warp.grid.is_strict();  // as descriptors hold
  if (rank != warp.cta.rank && !is_offset_alone)
    fail("out-of-bounds", "%s in .shared::cta has the address 0x%lx, which is not in this CTA", what, address);
  return {warp.cta, offset};
}

Mbarrier& find_mbarrier(Warp& warp, u64 address, Space space, const Clock& clock) {
  const auto [cta, offset] = shared_place(warp, address, space, "an mbarrier operation");
  return cta.mbarrier(offset, warp, clock);
}

Memory& global_buffer(Warp& warp, Mask lanes, u64 address, u64 size, const char* what) {
  Memory& buffer = warp.grid.memory.find(address, size, what);
  const bool is_checked = warp.grid.launch.overlaps && warp.grid.is_strict() && !buffer.is_read_only;
  if (is_checked && !warp.clock(lanes).knows(kPreviousKernel, 1))
    fail("race",
         "%s touches %s before griddepcontrol.wait, and the launch lets this kernel start "
         "while the previous one is still running",
         what, buffer.name);
  return buffer;
}

Places::Places(Warp& warp, Mask lanes, Space space, const Address& address, u32 size, const Access& access,
               u32 alignment)
    : origins_(warp.grid.origins), op_(*warp.op) {
  warp.grid.work += 25;
  for (int lane : Each{lanes})
    check_alignment(offsets_[lane] = warp.registers->address(address, lane), alignment, access.what);
  while (lanes) {
    const u64 window = space == Space::kGeneric ? window_at(offsets_[first_lane(lanes)]) : window_of(space);
    if (window == window_of(Space::kSharedCta)) lanes &= ~find_shared(warp, lanes, space, size, access);
    else if (window == window_of(Space::kLocal)) lanes &= ~find_local(warp, lanes, space, size, access.what);
    else lanes &= ~find_global(warp, lanes, size, access.what);
  }
}

Mask Places::find_shared(Warp& warp, Mask lanes, Space space, u32 size, const Access& access) {
  const u64 first = offsets_[first_lane(lanes)];
  Cta& cta = shared_place(warp, first, space, access.what).cta;
  u64 least = ~u64(0), greatest = 0;
  for (int lane : Each{lanes}) {
    if ((offsets_[lane] ^ first) >> kRankShift) {
      lanes &= ~only(lane);
      continue;
    }
    memories_[lane] = &cta.shared, offsets_[lane] &= ones(kRankShift);
    least = std::min(least, offsets_[lane]), greatest = std::max(greatest, offsets_[lane]);
  }
  cta.check_bounds(least, greatest + size, access.what);
  if (warp.trace) warp.grid.trace->touch_shared(cta, lanes, offsets_, size);
  const Touch touch{warp.cluster.log.add(access), warp.clock(lanes)};
  if (least != greatest) touch.access.flags |= Access::kBySeveralLanes;
  if (&cta != &warp.cta) cta.visit(touch.access, touch.clock);
  for (int lane : Each{least == greatest ? only(first_lane(lanes)) : lanes})
    cta.history.record(touch, offsets_[lane], size);
  return lanes;
}

Mask Places::find_local(Warp& warp, Mask lanes, Space space, u32 size, const char* what) {
  const u64 window = space == Space::kGeneric ? window_of(Space::kLocal) : 0, available = warp.grid.program.local_bytes;
  Memory& local = warp.state<LocalMemory>();
  for (int lane : Each{lanes}) {
    if (window && window_at(offsets_[lane]) != window) {
      lanes &= ~only(lane);
      continue;
    }
    if (size > available || offsets_[lane] - window > available - size)
      fail("out-of-bounds", "%s is outside the thread's %lu bytes of local memory", what, available);
    memories_[lane] = &local, offsets_[lane] += lane * align(available, 32) - window;
  }
  if (warp.trace) warp.grid.trace->detail().passes += (size + 3) / 4;
  return lanes;
}

Mask Places::find_global(Warp& warp, Mask lanes, u32 size, const char* what) {
  Memory& buffer = global_buffer(warp, lanes, offsets_[first_lane(lanes)], size, what);
  for (int lane : Each{lanes}) {
    if (buffer.holds(offsets_[lane], size)) memories_[lane] = &buffer, offsets_[lane] -= buffer.address();
    else lanes &= ~only(lane);
  }
  if (warp.trace) warp.grid.trace->touch_global(buffer, lanes, offsets_, size);
  return lanes;
}
