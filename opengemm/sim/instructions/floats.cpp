#include "floats.h"

#include <math.h>

namespace {

using Exact = double (*)(double, double, double);

// For these, -0 is below +0.
double least(double a, double b) { return a == b ? (signbit(a) ? a : b) : fmin(a, b); }
double greatest(double a, double b) { return a == b ? (signbit(a) ? b : a) : fmax(a, b); }

// All take three operands. The missing ones repeat the first.
const std::pair<Word, Exact> kExact[] = {
    {"add", [](double a, double b, double) { return sum_for_rounding(a, b); }},
    {"sub", [](double a, double b, double) { return sum_for_rounding(a, -b); }},
    {"fma", [](double a, double b, double c) { return sum_for_rounding(a * b, c); }},
    {"add.f64", [](double a, double b, double) { return a + b; }},
    {"sub.f64", [](double a, double b, double) { return a - b; }},
    {"fma.f64", [](double a, double b, double c) { return fma(a, b, c); }},
    {"mul", [](double a, double b, double) { return a * b; }},
    {"div", [](double a, double b, double) { return a / b; }},
    {"rcp", [](double a, double, double) { return 1 / a; }},
    {"sqrt", [](double a, double, double) { return sqrt(a); }},
    {"rsqrt", [](double a, double, double) { return 1 / sqrt(a); }},
    {"ex2", [](double a, double, double) { return exp2(a); }},
    {"lg2", [](double a, double, double) { return log2(a); }},
    {"sin", [](double a, double, double) { return sin(a); }},
    {"cos", [](double a, double, double) { return cos(a); }},
    {"tanh", [](double a, double, double) { return tanh(a); }},
    {"abs", [](double a, double, double) { return fabs(a); }},
    {"neg", [](double a, double, double) { return -a; }},
    {"copysign", [](double sign, double magnitude, double) { return copysign(magnitude, sign); }},
    {"min", [](double a, double b, double c) { return least(least(a, b), c); }},
    {"max", [](double a, double b, double c) { return greatest(greatest(a, b), c); }},
    {"min.NaN", [](double a, double b, double c) { return isunordered(a, b) || c != c ? NAN : least(least(a, b), c); }},
    {"max.NaN",
     [](double a, double b, double c) { return isunordered(a, b) || c != c ? NAN : greatest(greatest(a, b), c); }},
};

Exact exact_named(Word name) {
  for (const auto& [known, function] : kExact)
    if (known == name) return function;
  return nullptr;
}

// Rounding to nearest in f32, which the CPU does itself. It gives the same bits as the general way.
bool decode_plain_f32(Decoder& d, Word name, Exact exact, bool flushes, int target, const Slots& sources) {
  const auto computes = [&](auto function) {
    d.compute(target, sources, [function](u64 a, u64 b, u64 c) { return function(as_f32(a), as_f32(b), as_f32(c)); });
  };
  const auto flush = [flushes](double value) { return flushes && fabs(value) < 0x1p-126 ? value * 0 : value; };
  if (flushes || (name != "add" && name != "sub" && name != "mul" && name != "fma" && name != "max"))
    computes([=](double a, double b, double c) { return code_of(flush(exact(flush(a), flush(b), flush(c)))); });
  else if (name == "add") computes([](float a, float b, float) { return code_of(a + b); });
  else if (name == "sub") computes([](float a, float b, float) { return code_of(a - b); });
  else if (name == "mul") computes([](float a, float b, float) { return code_of(a * b); });
  else if (name == "fma") computes([](float a, float b, float c) { return code_of(fmaf(a, b, c)); });
  else if (sources[0] != sources[2]) return false;
  else
    computes(
        [](float a, float b, float) { return a == b ? code_of(a) & code_of(b) : code_of(a > b || b != b ? a : b); });
  return true;
}

}  // namespace

FloatWriter::FloatWriter(Decoder& d, const Format& to, bool flush)
    : format(&to),
      rounding(rounding_named(d.take("rn rna rz rm rp"))),
      flushes(flush),
      saturates(d.took("sat")),
      relu(d.took("relu")),
      finite(d.took("satfinite")) {}

u64 FloatWriter::operator()(double value) const {
  if (saturates) value = value > 1 ? 1 : value > 0 ? value : 0;
  if (relu && value <= 0) value = 0;
  return format->encode(flushes ? format->flush_subnormal(value) : value, rounding, finite);
}

void decode_float_operation(Decoder& d, const Type& type) {
  const Format& format = format_named(type.element);
  std::string name(d.name == "mad" ? "fma" : d.name);
  if (d.took("NaN")) name += ".NaN";
  if (format.bits == 64 && exact_named(name + ".f64")) name += ".f64";
  const Exact exact = exact_named(name);
  d.skip("approx full");  // computed exactly, which is within what PTX allows
  const FloatWriter write(d, format, d.took("ftz"));
  const bool rounds_to_nearest = write.rounding == Rounding::kNearestEven;
  if (!exact || write.finite || (format.bits == 64 && !rounds_to_nearest)) d.refuse();
  const int target = d.target(d.operand(0));
  Slots sources;
  for (int place = 1; place <= 3; ++place) sources.push_back(d.source(d.operand_or(place, d.operand(1)), type.name));
  d.op->cost = 4;
  const bool is_plain = type.name == "f32" && rounds_to_nearest && !write.saturates && !write.relu;
  if (is_plain && decode_plain_f32(d, name, exact, write.flushes, target, sources)) return;
  d.op->cost = 10;
  d.compute(target, sources, [=, bits = type.element_bits, total = type.bits](u64 a, u64 b, u64 c) {
    u64 result = 0;
    for (int shift = 0; shift < total; shift += bits) {
      const auto read = [&](u64 code) {
        const double value = write.format->decode(code >> shift);
        return write.flushes ? write.format->flush_subnormal(value) : value;
      };
      result |= write(exact(read(a), read(b), read(c))) << shift;
    }
    return result;
  });
}
