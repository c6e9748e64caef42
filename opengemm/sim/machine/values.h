// Bit patterns, and the 32 lanes of a warp.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <new>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

using Mask = u32;  // a bit for each lane
constexpr Mask kAllLanes = 0xFFFFFFFF;

// What a register holds. Each value is zero-extended from the register's width, which is 1 for a predicate.
struct alignas(32) Lanes {
  u64 values[32];
  u64& operator[](int lane) { return values[lane]; }
  const u64& operator[](int lane) const { return values[lane]; }
};

// One lane's value on its way between a register and memory.
struct Cell {
  u64 value = 0;
  u64 poison = 0;  // the bits that are undefined
  u8 origin = 0;   // where they came from, as Origins numbers it

  Cell upper_half() const { return {value >> 16, poison >> 16, origin}; }  // of 32 bits
  Cell below(const Cell& upper, int bits = 16) const {
    return {value | upper.value << bits, poison | upper.poison << bits, origin ? origin : upper.origin};
  }
};

constexpr u64 ones(u64 bits) { return bits >= 64 ? ~u64(0) : (u64(1) << bits) - 1; }
constexpr u64 align(u64 offset, u64 alignment) { return (offset + alignment - 1) / alignment * alignment; }
constexpr i64 sign_extend(u64 value, int bits) {
  const u64 sign = u64(1) << (bits - 1);
  return ((value & ones(bits)) ^ sign) - sign;
}

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline int first_lane(Mask lanes) { return __builtin_ctz(lanes); }
inline int count_of(Mask lanes) { return __builtin_popcount(lanes); }
constexpr Mask only(int lane) { return Mask(1) << lane; }

template <class Test>
Mask lanes_where(Test test) {
  u64 lanes = 0;
  for (u64 lane = 0; lane < 32; ++lane) lanes |= u64(test(lane)) << lane;
  return lanes;
}

// for (int lane : Each{lanes})
struct Each {
  Mask lanes;
  Each begin() const { return *this; }
  Each end() const { return {0}; }
  int operator*() const { return first_lane(lanes); }
  void operator++() { lanes &= lanes - 1; }
  bool operator!=(Each other) const { return lanes != other.lanes; }
};

// An array of zeros. The system hands out the pages of a large one only as they are touched.
template <class T>
class Zeroed {
 public:
  explicit Zeroed(size_t count) : block_(calloc(count * sizeof(T) + alignof(T), 1)) {
    if (!block_) throw std::bad_alloc();
    items_ = reinterpret_cast<T*>(align(reinterpret_cast<u64>(block_), alignof(T)));
  }
  Zeroed(const Zeroed&) = delete;
  ~Zeroed() { free(block_); }
  T* data() const { return items_; }
  T& operator[](size_t index) const { return items_[index]; }

 private:
  void* block_;
  T* items_;
};
