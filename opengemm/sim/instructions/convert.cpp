// cvt: between integers, between floats, across the two, and to and from packed pairs.
// A register may be wider than the type that it holds.
#include <math.h>

#include "floats.h"
#include "integers.h"

namespace {

constexpr Word kConvertedTypes =
    "s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 tf32 f16x2 bf16x2 "
    "e4m3x2 e5m2x2 e3m2x2 e2m3x2 e2m1x2 ue8m0x2";
constexpr Word kIntegerRoundings = "rni rzi rmi rpi";

void decode_between_integers(Decoder& d, const Integers& to, const Integers& of, int target, int source) {
  if (d.took("sat")) d.compute(target, {source}, [=](u64 code) { return to.clamp(of.number(code)); });
  else d.compute(target, {source}, [=](u64 code) { return to.extend(of.extend(code)); }).moved = 1;
}

void decode_from_integer(Decoder& d, const Type& to, const Integers& of, int target, int source) {
  const FloatWriter write(d, format_named(to.name), d.took("ftz"));
  d.compute(target, {source}, [=](u64 code) {
    const i128 number = of.number(code);
    const double upper = double(i64(number >> 32)) * 0x1p32, lower = u32(number);
    return write(write.format->bits == 64 ? upper + lower : sum_for_rounding(upper, lower));
  });
}

void decode_from_float(Decoder& d, const Type& to, const Type& of, int target, int source) {
  const bool has_ftz = d.took("ftz"), is_whole = d.has(kIntegerRoundings);
  const Rounding rounding = rounding_named(to.is_float ? d.take(kIntegerRoundings) : d.need(kIntegerRoundings));
  const auto read = [=, format = &format_named(of.name), flushes = has_ftz && of.name == "f32"](u64 code) {
    const double value = flushes ? format->flush_subnormal(format->decode(code)) : format->decode(code);
    return is_whole ? to_integer(value, rounding) : value;
  };
  if (to.is_float) {
    const FloatWriter write(d, format_named(to.name), has_ftz && to.name == "f32");
    return void(d.compute(target, {source}, [=](u64 code) { return write(read(code)); }));
  }
  d.skip("sat");
  const u64 of_nan = of.bits == 64 || to.bits == 64 ? u64(1) << (to.bits - 1) : 0;
  d.compute(target, {source}, [=, range = Integers(to)](u64 code) {
    const double value = read(code);
    return value != value ? of_nan : range.clamp(fmin(fmax(value, -0x1p65), 0x1p65));
  });
}

// From two values, the first of which goes to the upper half, or from another pair.
void decode_to_pair(Decoder& d, const Type& to, const Type& of, int target, int source) {
  const Slots sources{source, of.is_pair ? source : d.source(d.operand(2), of.name)};
  const int field = to.element_bits, upper_shift = of.is_pair ? of.element_bits : 0;
  const FloatWriter write(d, format_named(to.element), false);
  const Format* format = &format_named(of.element);
  const bool is_plain = write.rounding == Rounding::kNearestEven && !write.relu && !write.finite;
  Formula& formula = is_plain && write.format == &kBf16 && format == &kF32
                         ? d.compute(target, sources,
                                     [](u64 upper, u64 lower) { return f32_to_bf16(upper) << 16 | f32_to_bf16(lower); })
                         : d.compute(target, sources, [=](u64 upper, u64 lower) {
                             return write(format->decode(upper >> upper_shift)) << field | write(format->decode(lower));
                           });
  formula.spread = [=](const Cell* cells) {
    const auto whole = [&](u64 poison) { return poison & ones(format->bits) ? ones(field) : 0; };
    return whole(cells[0].poison >> upper_shift) << field | whole(cells[1].poison);
  };
}

const Instruction kConvert("cvt", [](Decoder& d) {
  const Type to(d.need(kConvertedTypes)), of(d.need(kConvertedTypes));
  const int target = d.target(d.operand(0)), source = d.source(d.operand(1), of.is_pair ? "b32" : of.name);
  if (!to.is_float && !of.is_float) return decode_between_integers(d, Integers(to), Integers(of), target, source);
  d.op->cost = 8;
  if (to.is_pair) decode_to_pair(d, to, of, target, source);
  else if (of.is_float) decode_from_float(d, to, of, target, source);
  else decode_from_integer(d, to, Integers(of), target, source);
});

}  // namespace
