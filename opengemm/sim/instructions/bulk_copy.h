// What plain bulk copies and tensor copies have in common.
//
// A copy into shared memory moves its bytes when issued and signals later: the history makes sure that nobody looks
// between the two. A copy to global memory, which has no history, really writes late.
#pragma once
#include <optional>

#include "atomics.h"
#include "load_store.h"

constexpr u32 kChunk = 16;

// Bits 7 and up of a shared address are XORed into the bits that number the atoms of a row.
struct Swizzle {
  u32 width = kChunk, atom = kChunk;
  bool is_none() const { return width == kChunk; }
  u32 apply(u32 address) const { return address ^ (address >> 7 << __builtin_ctz(atom) & (width - 1)); }
};

// The bytes on their way, in the order that global memory has them.
struct Payload {
  explicit Payload(size_t size) : data(size) {}
  // Copies part of `memory` to `start`, as `warp` reads it.
  void take(u64 start, const Memory& memory, u64 offset, u64 size, Warp& warp);

  std::vector<u8> data;
  std::vector<u8> tags;  // empty if nothing is poisoned
};

// The shared memory of one copy.
struct Footprint {
  u32 start;
  u64 size;
  Swizzle swizzle = {};

  void record(Cta& cta, const Touch& touch) const;
  Payload read(Warp& warp) const;
  void write(Cta& cta, const Payload& payload) const;
};

struct Destination {
  Cta *written, *signalled;
};

// Stores the payload in each destination, and credits `counted` bytes to the mbarrier at `signal`.
void deliver_to_shared(Warp& warp, int lane, const char* what, const std::vector<Destination>& destinations,
                       const Footprint& footprint, u32 signal, const Payload& payload, u64 counted);

// Takes the bytes of a store to global memory. The buffer is busy until a wait_group covers the store.
Payload read_for_store(Group& group, int lane, const char* what, const Footprint& footprint);

// A run of bytes that lie together both in a payload and in global memory.
struct Span {
  u64 start, offset, size;
};
void store_later(Warp& warp, int lane, Memory& buffer, std::vector<Span> spans, Payload payload,
                 const std::optional<Reduction>& reduction);
