// Floating-point instructions, computed in float64 and rounded once.
#pragma once
#include "decoder.h"
#include "numbers.h"

void decode_float_operation(Decoder& d, const Type& type);

// What the modifiers of an instruction do to its exact result.
struct FloatWriter {
  FloatWriter(Decoder& d, const Format& format, bool flushes);
  u64 operator()(double value) const;

  const Format* format;
  Rounding rounding;
  bool flushes, saturates, relu, finite;
};
