#include "numbers.h"

#include <math.h>

#include "errors.h"

namespace {

double power_of_two(int exponent) { return bit_cast<double>(u64(exponent + 1023) << 52); }
int exponent_of(double magnitude) { return int(bit_cast<u64>(magnitude) >> 52) - 1023; }

double value_of(const Format& format, u32 code) {
  if (format.kind == Format::kPowerOfTwo) return code == 255 ? NAN : power_of_two(int(code) - 127);
  if (format.kind != Format::kFloat) return format.kind == Format::kSigned ? sign_extend(code, 8) : code;
  const u32 magnitude = code & ones(format.bits - 1), field = magnitude >> format.mantissa_bits;
  const int above_least = field ? field - 1 : 0;
  double value = (magnitude - (above_least << format.mantissa_bits)) *
                 power_of_two(above_least + format.least_exponent() - format.mantissa_bits);
  if (magnitude > format.largest) value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
  return code == magnitude ? value : -value;
}

Format tabulated(Format format) {
  for (u32 code = 0; code <= ones(format.bits); ++code) format.table.push_back(value_of(format, code));
  return format;
}

const Format kFormats[] = {
    {"f64", 64, Format::kFloat, 11, 52},
    {"f32", 32, Format::kFloat, 8, 23, 0x7F7FFFFF, true, 0x7FFFFFFF},
    {"tf32", 32, Format::kFloat, 8, 10, 0x3FBFF, true, 0x3FFFF},
    tabulated({"f16", 16, Format::kFloat, 5, 10, 0x7BFF, true, 0x7FFF}),
    tabulated({"bf16", 16, Format::kFloat, 8, 7, 0x7F7F, true, 0x7FFF}),
    tabulated({"e5m2", 8, Format::kFloat, 5, 2, 0x7B, true, 0x7F}),
    tabulated({"e4m3", 8, Format::kFloat, 4, 3, 0x7E, false, 0x7F}),
    tabulated({"e3m2", 6, Format::kFloat, 3, 2, 0x1F, false, 0x1F}),
    tabulated({"e2m3", 6, Format::kFloat, 2, 3, 0x1F, false, 0x1F}),
    tabulated({"e2m1", 4, Format::kFloat, 2, 1, 0x7, false, 0x7}),
    tabulated({"ue8m0", 8, Format::kPowerOfTwo}),
    tabulated({"u8", 8, Format::kUnsigned}),
    tabulated({"s8", 8, Format::kSigned}),
};

u64 encode_power_of_two(double value, Rounding rounding, bool finite) {
  if (value != value) return 255;
  const double magnitude = fmin(fmax(fabs(value), 0x1p-127), 0x1p128);
  const int exponent = exponent_of(magnitude);
  const int code = exponent + 127 + (rounding == Rounding::kUp && magnitude > power_of_two(exponent));
  return code == 255 && finite ? 254 : code;
}

}  // namespace

const Format& format_named(std::string_view name) {
  for (const Format& format : kFormats)
    if (format.name == name) return format;
  unsupported("the number format %.*s here", int(name.size()), name.data());
}

const Format &kF32 = format_named("f32"), &kF16 = format_named("f16"), &kBf16 = format_named("bf16"),
             &kTf32 = format_named("tf32");

Rounding rounding_named(std::string_view name) {
  if (name == "rna") return Rounding::kNearestAway;
  const char letter = name.size() > 1 ? name[1] : 'n';
  if (letter == 'z') return Rounding::kTowardZero;
  return letter == 'm' ? Rounding::kDown : letter == 'p' ? Rounding::kUp : Rounding::kNearestEven;
}

double to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::kNearestEven: return rint(value);
    case Rounding::kNearestAway: return round(value);
    case Rounding::kTowardZero: return trunc(value);
    case Rounding::kDown: return floor(value);
    default: return ceil(value);
  }
}

double sum_for_rounding(double a, double b) {
  const double total = a + b, b_part = total - a, lost = (a - (total - b_part)) + (b - b_part);
  return fabs(lost) > 0 && !(bit_cast<u64>(total) & 1) ? nextafter(total, copysign(INFINITY, lost)) : total;
}

u64 Format::encode(double value, Rounding rounding, bool finite) const {
  if (bits == 64) return bit_cast<u64>(value);
  if (kind == kPowerOfTwo) return encode_power_of_two(value, rounding, finite);
  const int code_bits = 1 + exponent_bits + mantissa_bits, unused_bits = bits - code_bits;
  if (value != value) return u64(nan) << unused_bits;
  const bool negative = signbit(value);
  const double magnitude = fabs(value) < 1e300 ? fabs(value) : 1e300;
  const int least = least_exponent(), exponent = exponent_of(magnitude) < least ? least : exponent_of(magnitude);
  const double steps = to_integer(copysign(magnitude * power_of_two(mantissa_bits - exponent), value), rounding);
  u64 code = (u64(exponent - least) << mantissa_bits) + i64(fabs(steps));
  if (code > largest) {
    const bool shrinks = rounding == Rounding::kTowardZero || rounding == (negative ? Rounding::kUp : Rounding::kDown);
    code = largest + (has_infinity && !finite && (isinf(value) || !shrinks));
  }
  return (code | u64(negative) << (code_bits - 1)) << unused_bits;
}

double Format::flush_subnormal(double value) const {
  return bits < 64 && fabs(value) < power_of_two(least_exponent()) ? value * 0 : value;
}
