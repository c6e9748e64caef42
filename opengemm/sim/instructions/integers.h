// Between the codes of an integer type, or of each half of a pair, and the numbers that they stand for.
#pragma once
#include "decoder.h"

using i128 = __int128;

struct Integers {
  explicit Integers(const Type& type)
      : mask(ones(type.element_bits)), sign(u64(type.is_signed) << (type.element_bits - 1)) {}
  u64 extend(u64 code) const { return ((code & mask) ^ sign) - sign; }  // to 64 bits
  i128 number(u64 code) const { return i128((code & mask) ^ sign) - sign; }
  i128 clamp(i128 number) const {
    return number < -i128(sign) ? -i128(sign) : number > mask - sign ? mask - sign : number;
  }

  u64 mask, sign;
};
