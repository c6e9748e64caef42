// What an atomic does to a value. Bulk reductions do the same.
#pragma once
#include "decoder.h"
#include "numbers.h"

constexpr Word kReductions = "add min max and or xor inc dec exch cas";

class Reduction {
 public:
  Reduction(Word operation, const Type& type);
  u64 operator()(u64 old, u64 operand, u64 second_operand = 0) const;
  int bytes() const { return bits_ / 8; }

 private:
  u64 of_integers(u64 old, u64 operand, u64 second_operand) const;
  u64 of_floats(u64 old, u64 operand) const;

  Word operation_;
  int bits_;
  bool is_signed_;
  const Format* format_;  // of a float, or of each of a pair
};
