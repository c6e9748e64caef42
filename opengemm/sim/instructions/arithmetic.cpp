// Integer arithmetic, and comparison.
#include <math.h>

#include "floats.h"
#include "integers.h"

namespace {

using OfNumbers = i128 (*)(i128, i128);

const std::pair<Word, OfNumbers> kOfNumbers[] = {
    {"add", [](i128 a, i128 b) { return a + b; }},
    {"sub", [](i128 a, i128 b) { return a - b; }},
    {"neg", [](i128 a, i128) { return -a; }},
    {"abs", [](i128 a, i128) { return a < 0 ? -a : a; }},
    {"min", [](i128 a, i128 b) { return a < b ? a : b; }},
    {"max", [](i128 a, i128 b) { return a < b ? b : a; }},
    {"div", [](i128 a, i128 b) { return b ? a / b : -1; }},
    {"rem", [](i128 a, i128 b) { return b ? a % b : a; }},
};

// The multiplication of mul or mad.
struct Product {
  Product(Decoder& d, const Type& type) : read(type), shift(d.need("lo hi wide") == "hi" ? type.bits : 0) {}
  u64 operator()(u64 a, u64 b) const {
    return (unsigned __int128)read.number(a) * (unsigned __int128)read.number(b) >> shift;
  }
  Integers read;
  int shift;
};

// The pieces of arithmetic on integers wider than a register. ptx/lowering.py adds the carry as the last operand.
void decode_with_carry(Decoder& d, const Type& type) {
  const int carry = d.target(d.operand(-1)), bits = type.bits, sign = d.name_has("sub") ? -1 : 1;
  Slots sources{d.name.back() == 'c' ? carry : kZeroSlot};
  for (int place = 1; place < d.operand_count() - 1; ++place) sources.push_back(d.source(d.operand(place), type.name));
  std::function<i128(u64, u64, u64, u64)> total = [sign](u64 carried, u64 a, u64 b, u64) {
    return a + sign * (i128(b) + carried);
  };
  if (d.name_has("mad"))
    total = [bits, multiply = Product(d, type)](u64 carried, u64 a, u64 b, u64 c) {
      return i128(multiply(a, b) & ones(bits)) + c + carried;
    };
  d.compute(d.target(d.operand(0)), sources, total);
  if (d.took("cc"))
    d.compute(carry, sources, [=](u64 carried, u64 a, u64 b, u64 c) { return total(carried, a, b, c) >> bits & 1; });
}

void decode_product(Decoder& d, const Type& type, int target, Slots sources) {
  if (d.name == "mad") sources.push_back(d.source(d.operand(3), "b64"));
  const Product multiply(d, type);
  if (multiply.shift) d.compute(target, sources, [multiply](u64 a, u64 b, u64 c) { return multiply(a, b) + c; });
  else
    d.compute(target, sources,
              [read = multiply.read](u64 a, u64 b, u64 c) { return read.extend(a) * read.extend(b) + c; });
}

void decode_integer_operation(Decoder& d, const Type& type) {
  const int target = d.target(d.operand(0));
  const Slots sources{d.source(d.operand(1), type.name), d.source(d.operand_or(2, "0"), type.name)};
  if (d.name == "mul" || d.name == "mad") return decode_product(d, type, target, sources);
  const bool is_plain = d.is_plain() && !type.is_pair;
  if (is_plain && d.name == "add") return void(d.compute(target, sources, [](u64 a, u64 b) { return a + b; }));
  if (is_plain && d.name == "sub") return void(d.compute(target, sources, [](u64 a, u64 b) { return a - b; }));
  OfNumbers function = nullptr;
  for (const auto& [name, known] : kOfNumbers) function = name == d.name ? known : function;
  if (!function) d.refuse();
  const bool saturates = d.took("sat"), relu = d.took("relu");
  d.compute(target, sources, [=, read = Integers(type), bits = type.element_bits, total = type.bits](u64 a, u64 b) {
    u64 result = 0;
    for (int shift = 0; shift < total; shift += bits) {
      i128 number = function(read.number(a >> shift), read.number(b >> shift));
      if (saturates) number = read.clamp(number);
      result |= (u64(relu && number < 0 ? 0 : number) & read.mask) << shift;
    }
    return result;
  });
}

const Instruction kArithmetic(
    "add sub mul mad fma div rem min max abs neg copysign addc subc madc "
    "rcp sqrt rsqrt ex2 lg2 sin cos tanh",
    [](Decoder& d) {
      const Type type = d.need_type();
      if (type.is_float) decode_float_operation(d, type);
      else if (d.has("cc") || d.name.back() == 'c') decode_with_carry(d, type);
      else decode_integer_operation(d, type);
    });

const Instruction kDotOfBytes("dp4a", [](Decoder& d) {
  const bool a_is_signed = d.need("u32 s32") == "s32", b_is_signed = d.need("u32 s32") == "s32";
  d.compute({"b32", "b32", "b32"}, [=](u64 a, u64 b, u64 sum) {
    for (int shift = 0; shift < 32; shift += 8)
      sum += (a_is_signed ? sign_extend(a >> shift, 8) : a >> shift & 0xFF) *
             (b_is_signed ? sign_extend(b >> shift, 8) : b >> shift & 0xFF);
    return sum;
  });
});

// Each comparison is the set of the outcomes for which it holds.
enum Outcome : u64 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
const Word kComparisons[] = {"",    "lt lo", "eq",  "le ls", "gt hi", "ne",  "ge hs", "num",
                             "nan", "ltu",   "equ", "leu",   "gtu",   "neu", "geu"};

template <class Number>
u64 outcome_of(Number a, Number b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

// The first target gets `truth` if the comparison holds, and a second one if it does not.
void decode_comparison(Decoder& d, const Type& type, const Slots& targets, u64 truth) {
  u64 wanted = 1;
  while (wanted < std::size(kComparisons) && !d.took(kComparisons[wanted])) ++wanted;
  if (type.is_pair || wanted == std::size(kComparisons)) d.refuse();
  const bool flushes = d.took("ftz");
  const Word combination = d.take("and or xor");
  const Predicate other = d.predicate(combination.empty() ? "0" : d.operand(3));
  const Slots sources{d.source(d.operand(1), type.name), d.source(d.operand(2), type.name), other.slot};
  for (int target : targets) {
    const auto outcomes_given = [&](bool is_true) -> u64 {
      if (is_true == other.is_negated) return combination == "and" ? 0 : wanted;
      return combination == "and" ? wanted : combination == "or" ? ~u64(0) : ~wanted;
    };
    const auto computes = [&, if_false = outcomes_given(false), if_true = outcomes_given(true)](auto outcome) {
      d.compute(target, sources,
                [=](u64 a, u64 b, u64 c) { return outcome(a, b) & (c ? if_true : if_false) ? truth : 0; });
    };
    if (!type.is_float)
      computes([read = Integers(type), flip = u64(!type.is_signed) << 63](u64 a, u64 b) {
        return outcome_of(i64(read.extend(a) ^ flip), i64(read.extend(b) ^ flip));
      });
    else if (type.name == "f32" && !flushes) computes([](u64 a, u64 b) { return outcome_of(as_f32(a), as_f32(b)); });
    else
      computes([flushes, format = &format_named(type.name)](u64 a, u64 b) {
        const double x = format->decode(a), y = format->decode(b);
        return flushes ? outcome_of(format->flush_subnormal(x), format->flush_subnormal(y)) : outcome_of(x, y);
      });
    wanted = ~wanted;
  }
}

const Instruction kSetPredicate("setp",
                                [](Decoder& d) { decode_comparison(d, d.need_type(), d.targets(d.operand(0)), 1); });

const Instruction kSetValue("set", [](Decoder& d) {
  const Type result = d.need_type();
  if (result.bits != 32 || result.is_pair) d.refuse();
  decode_comparison(d, d.need_type(), {d.target(d.operand(0))}, result.is_float ? code_of(1) : ones(32));
});

const Instruction kTestFloat("testp", [](Decoder& d) {
  const Word test = d.need("finite infinite notanumber number"), type = d.need_type().name;
  const bool if_nan = test == "notanumber", if_infinite = test == "infinite" || test == "number";
  const bool if_finite = test == "finite" || test == "number";
  d.compute({type}, [=, format = &format_named(type)](u64 code) {
    const double value = format->decode(code);
    return value != value ? if_nan : isinf(value) ? if_infinite : if_finite;
  });
});

}  // namespace
