// Bytes, with a poison tag beside each: 0 if the byte is defined, else an index into Origins.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "errors.h"

constexpr u8 kNeverWritten = 1;
constexpr u8 kGarbage = 0xFF;  // what undefined bytes hold: a NaN in every float format that has one

class Memory;

// Where each kind of poison came from.
class Origins {
 public:
  explicit Origins(const char* lines);
  std::string lines() const;
  const char* operator[](u8 tag) const { return texts_[tag].c_str(); }
  u8 add(const std::string& description);
  // One tag for all that `op` reads in `memory`, where it met these. It is 0 if they all are.
  u8 after_read(const u8* tags, size_t count, const Memory& memory, const Op& op);

 private:
  std::vector<std::string> texts_;
  struct {
    const char* memory = nullptr;
    const Op* op = nullptr;
    u8 tag = 0;
  } last_read_;
};

inline u64 load_bytes(const u8* from, int count) {
  const auto as = [from](auto word) { return memcpy(&word, from, sizeof word), u64(word); };
  return count == 4 ? as(u32()) : count == 2 ? as(u16()) : count == 8 ? as(u64()) : *from;
}

inline void store_bytes(u8* to, int count, u64 value) {
  const auto as = [to](auto word) { memcpy(to, &word, sizeof word); };
  count == 4 ? as(u32(value)) : count == 2 ? as(u16(value)) : count == 8 ? as(value) : as(u8(value));
}

inline bool is_any(const u8* tags, size_t count) {
  u64 any = 0;
  for (size_t at = 0; at + 8 <= count; at += 8) any |= load_bytes(tags + at, 8);
  for (size_t at = count & ~7; at < count; ++at) any |= tags[at];
  return any;
}

class Memory {
 public:
  // One that starts out as poison.
  Memory(const char* name, u64 size);
  // Part of global memory. Without `tags`, it counts as output, and may not hold poison.
  Memory(const char* name, u8* data, u8* tags, u64 size, bool is_read_only);

  const char* name;
  u8 *data, *tags;
  u64 size;
  bool is_read_only = false;

  u64 address() const { return reinterpret_cast<u64>(data); }
  bool holds(u64 start, u64 bytes) const { return bytes <= size && start - address() <= size - bytes; }

  Cell load(u64 offset, int bytes, Origins& origins, const Op& op) const {
    const u64 value = load_bytes(data + offset, bytes);
    return tags && load_bytes(tags + offset, bytes) ? poisoned_cell(offset, bytes, origins, op) : Cell{value};
  }

  void store(u64 offset, int bytes, const Cell& cell, const Origins& origins) {
    const u64 cell_tags = cell.poison ? tags_of(cell) & ones(8 * bytes) : 0;
    if (is_global_) admit(offset, bytes, cell_tags ? cell.origin : 0, origins);
    store_bytes(data + offset, bytes, cell.value);
    if (tags) store_bytes(tags + offset, bytes, cell_tags);
  }

  // Must come before any write to global memory. `origin` is that of the poison in it, if there is some.
  void admit(u64 offset, u64 bytes, u8 origin, const Origins& origins);
  // How much of it this launch has written, in whole sectors.
  u64 bytes_written() const { return sectors_written_ * kSectorBytes; }

 private:
  static constexpr u64 kSectorBytes = 32;
  Cell poisoned_cell(u64 offset, int bytes, Origins& origins, const Op& op) const;
  static u64 tags_of(const Cell& cell);

  bool is_global_ = false;
  std::unique_ptr<u8[]> storage_;
  std::unique_ptr<Zeroed<bool>> is_written_;
  u64 sectors_written_ = 0;
};

// The host memory that kernels may touch. No other address is ever dereferenced.
struct GlobalMemory {
  std::vector<Memory> buffers;

  Memory& find(u64 address, u64 size, const char* what);
  u64 bytes_written() const;
};
