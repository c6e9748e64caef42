// Number formats: from bit patterns to doubles and back, with every rounding that PTX names.
#pragma once
#include <string_view>
#include <vector>

#include "values.h"

enum class Rounding { kNearestEven, kNearestAway, kTowardZero, kDown, kUp };

// Takes rn, rz and the like, and rni, rzi and the like. Anything else is rn.
Rounding rounding_named(std::string_view name);
double to_integer(double value, Rounding rounding);

// a + b with a last bit that is odd if inexact, so that rounding it to a narrower format rounds only once.
double sum_for_rounding(double a, double b);

struct Format {
  enum Kind { kFloat, kPowerOfTwo, kUnsigned, kSigned };

  std::string_view name;
  int bits;  // of a code. That of tf32 lies in the top 19 of 32
  Kind kind = kFloat;
  int exponent_bits = 0, mantissa_bits = 0;
  u32 largest = 0;  // the code of the largest finite value
  bool has_infinity = false;
  u32 nan = 0;               // the code that a NaN converts to
  std::vector<float> table;  // the value of each code, up to 16 bits

  double decode(u64 code) const {
    if (bits <= 16) return table[code & ones(bits)];
    return bits == 64 ? bit_cast<double>(code) : bit_cast<float>(u32(code & ~ones(23 - mantissa_bits)));
  }
  // With `finite`, overflow and infinity give the largest finite value.
  u64 encode(double value, Rounding rounding = Rounding::kNearestEven, bool finite = false) const;
  double flush_subnormal(double value) const;
  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
};

const Format& format_named(std::string_view name);
extern const Format &kF32, &kF16, &kBf16, &kTf32;

// The commonest conversions, in a form that the compiler turns into vector instructions.
inline float as_f32(u64 code) { return bit_cast<float>(u32(code)); }
inline u32 code_of(float value) { return value != value ? 0x7FFFFFFF : bit_cast<u32>(value); }
inline u32 f32_to_bf16(u32 code) {
  return (code & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : (code + 0x7FFF + (code >> 16 & 1)) >> 16;
}
