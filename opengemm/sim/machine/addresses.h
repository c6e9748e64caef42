// From an address in any state space to the memory that holds it, checked for bounds, alignment and races.
#pragma once
#include "trace.h"

enum class Space { kGeneric, kGlobal, kSharedCta, kSharedCluster, kLocal };
Space space_named(Word name);
Space take_space(Decoder& d);

// Where each space lies among generic addresses. Global memory is the host's, and no host address is this high.
constexpr int kWindowShift = 60;
constexpr u64 window_of(Space space) {
  return u64(space == Space::kLocal ? 2 : space == Space::kSharedCta || space == Space::kSharedCluster) << kWindowShift;
}

struct SharedPlace {
  Cta& cta;
  u32 offset;
};
SharedPlace shared_place(Warp& warp, u64 address, Space space, const char* what);
Mbarrier& find_mbarrier(Warp& warp, u64 address, Space space, const Clock& clock);
Memory& global_buffer(Warp& warp, Mask lanes, u64 address, u64 size, const char* what);

// Where each of some lanes has its bytes. Finding them records the access too.
class Places {
 public:
  Places(Warp& warp, Mask lanes, Space space, const Address& address, u32 size, const Access& access, u32 alignment);
  Places(Group& group, Space space, const Address& address, u32 size, const Access& access)
      : Places(group.warp, group.active, space, address, size, access, size) {}

  Cell load(int lane, u32 start, int bytes) const {
    return memories_[lane]->load(offsets_[lane] + start, bytes, origins_, op_);
  }
  void store(int lane, u32 start, int bytes, const Cell& cell) const {
    memories_[lane]->store(offsets_[lane] + start, bytes, cell, origins_);
  }
  bool is_defined(int lane, u32 size) const {
    const u8* tags = memories_[lane]->tags;
    return !tags || !is_any(tags + offsets_[lane], size);
  }
  // Of defined bytes, into shared memory.
  void copy(int lane, const u8* from, u32 size) const {
    memcpy(memories_[lane]->data + offsets_[lane], from, size), memset(memories_[lane]->tags + offsets_[lane], 0, size);
  }
  const Memory& memory(int lane) const { return *memories_[lane]; }
  const u8* pointer(int lane) const { return memories_[lane]->data + offsets_[lane]; }

 private:
  // Each takes the first of `lanes` and all others in the same memory, and returns them.
  Mask find_shared(Warp& warp, Mask lanes, Space space, u32 size, const Access& access);
  Mask find_local(Warp& warp, Mask lanes, Space space, u32 size, const char* what);
  Mask find_global(Warp& warp, Mask lanes, u32 size, const char* what);

  Origins& origins_;
  const Op& op_;
  Memory* memories_[32];
  u64 offsets_[32];  // at first, addresses
};
