// Instructions that move and combine bits. Poison follows them bit by bit, so half a register may be defined.
#include "addresses.h"

namespace {

u64 shifted_left(u64 value, u64 count) { return count < 64 ? value << count : 0; }
u64 shifted_right(u64 value, u64 count) { return count < 64 ? value >> count : 0; }

// Either side may be a vector. A 128-bit register is one of two halves.
const Instruction kMove("mov", [](Decoder& d) {
  const Type type = d.need_type();
  const Slots targets = d.targets(d.operand(0));
  const Word from = d.operand(1);
  if (from == "%clock" || from == "%clock64" || from == "%globaltimer" || from == "%globaltimer_lo")
    return d.runs([target = targets[0], mask = ones(type.bits)](Group& group) {
      group.registers.fill(target, group.active, group.warp.grid.work & mask);
    });
  const Slots sources = d.sources(from, from[0] == '{' ? "b64" : type.name);
  const int source_bits = type.bits / sources.size(), target_bits = type.bits / targets.size();
  for (size_t index = 0; index < targets.size(); ++index) {
    const auto first = sources.begin() + index * target_bits / source_bits;
    if (source_bits >= target_bits) {
      const auto part = [shift = index * target_bits % source_bits](u64 whole) { return whole >> shift; };
      d.compute(targets[index], {*first}, part).moved = 1;
      continue;
    }
    const auto pack = [bits = source_bits, mask = ones(source_bits)](u64 a, u64 b, u64 c, u64 e) {
      return (a & mask) | ((b & mask) | ((c & mask) | e << bits) << bits) << bits;
    };
    d.compute(targets[index], {first, first + target_bits / source_bits}, pack).moved = Formula::kMostSources;
  }
  d.op->is_copy = sources.size() == 1 && targets.size() == 1;
});

const Instruction kSelect("selp", [](Decoder& d) {
  const Word type = d.need_type().name;
  d.compute({type, type, "pred"}, [](u64 a, u64 b, u64 takes_a) { return takes_a ? a : b; }).spread =
      [](const Cell* cells) { return cells[2].poison ? ~u64(0) : cells[!cells[2].value].poison; };
});

const Instruction kLogic("and or xor", [](Decoder& d) {
  const Word type = d.need_type().name;
  Formula& formula = d.name == "and"  ? d.compute({type, type}, [](u64 a, u64 b) { return a & b; })
                     : d.name == "or" ? d.compute({type, type}, [](u64 a, u64 b) { return a | b; })
                                      : d.compute({type, type}, [](u64 a, u64 b) { return a ^ b; });
  // A defined 0 decides an AND, and a defined 1 an OR.
  formula.spread = [is_xor = d.name == "xor", flip = d.name == "or" ? ~u64(0) : 0](const Cell* cells) {
    const Cell &a = cells[0], &b = cells[1];
    if (is_xor) return a.poison | b.poison;
    return (a.poison & b.poison) | (a.poison & (b.value ^ flip)) | (b.poison & (a.value ^ flip));
  };
});

const Instruction kInvert("not", [](Decoder& d) { d.compute({d.need_type().name}, [](u64 a) { return ~a; }); });

const Instruction kThreeWayLogic("lop3", [](Decoder& d) {
  d.need("b32");
  if (d.operand_count() != 5) d.refuse();
  const Slots sources{d.source(d.operand(1)), d.source(d.operand(2)), d.source(d.operand(3))};
  d.compute(d.target(d.operand(0)), sources, [table = u64(d.integer(d.operand(4)))](u64 a, u64 b, u64 c) {
    const auto choose = [](u64 test, u64 if_one, u64 if_zero) { return (test & if_one) | (~test & if_zero); };
    const auto by_c = [&](int row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
    return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
  });
});

const Instruction kShift("shl shr", [](Decoder& d) {
  const Type type = d.need_type();
  const auto left = [](u64 a, u64 count) { return shifted_left(a, count); };
  const auto right = [bits = type.bits, is_signed = u64(type.is_signed)](u64 a, u64 count) {
    const u64 flip = -(a >> (bits - 1) & is_signed) & ones(bits);  // so that ones come in, not zeros
    return shifted_right(a ^ flip, count) ^ flip;
  };
  (d.name == "shl" ? d.compute({type.name, "u32"}, left) : d.compute({type.name, "u32"}, right)).moved = 1;
});

const Instruction kFunnelShift("shf", [](Decoder& d) {
  const bool is_left = d.need("l r") == "l", clamps = d.need("clamp wrap") == "clamp";
  d.need("b32");
  d.compute({"b32", "b32", "u32"}, [=](u64 low, u64 high, u64 count) {
     count = clamps ? std::min<u64>(count, 32) : count % 32;
     return (high << 32 | low) >> (is_left ? 32 - count : count);
   }).moved = 2;
});

const Instruction kPermuteBytes("prmt", [](Decoder& d) {
  d.need("b32");
  d.compute({"b32", "b32", "b32"}, [](u64 low, u64 high, u64 selector) {
     const auto byte = [&](int index) {
       const u64 choice = selector >> 4 * index, chosen = (high << 32 | low) >> 8 * (choice & 7) & 0xFF;
       return (choice & 8 ? -(chosen >> 7) & 0xFF : chosen) << 8 * index;
     };
     return byte(0) | byte(1) | byte(2) | byte(3);
   }).moved = 2;
});

const Instruction kExtractField("bfe", [](Decoder& d) {
  const Type type = d.need_type();
  const auto extract = [bits = type.bits, is_signed = type.is_signed](u64 a, u64 start, u64 length) -> u64 {
    start &= 0xFF, length = std::min<u64>(length & 0xFF, 64);
    if (!is_signed) return shifted_right(a, start) & ones(length);
    return length ? sign_extend(sign_extend(a, bits) >> std::min<u64>(start, 63), length) : 0;
  };
  d.compute({type.name, "u32", "u32"}, extract).moved = 1;
});

const Instruction kInsertField("bfi", [](Decoder& d) {
  const Word type = d.need_type().name;
  d.compute({type, type, "u32", "u32"}, [](u64 field, u64 base, u64 start, u64 length) {
     const u64 mask = shifted_left(ones(length & 0xFF), start & 0xFF);
     return (base & ~mask) | (shifted_left(field, start & 0xFF) & mask);
   }).moved = 2;
});

const Instruction kFieldOfGivenWidth("bmsk szext", [](Decoder& d) {
  const bool clamps = d.need("clamp wrap") == "clamp", is_signed = d.need_type().is_signed, is_mask = d.name == "bmsk";
  d.compute({"b32", "u32"}, [=](u64 a, u64 width) -> u64 {
    const auto limited = [clamps](u64 count) { return clamps ? std::min<u64>(count, 32) : count % 32; };
    width = limited(width);
    return is_mask ? ones(width) << limited(a) : is_signed && width ? sign_extend(a, width) : a & ones(width);
  });
});

const Instruction kCountBits("popc clz brev bfind cnot", [](Decoder& d) {
  const Type type = d.need_type();
  const bool as_shift = d.took("shiftamt");
  d.compute({type.name}, [=, name = d.name](u64 a) -> u64 {
    const int bits = type.bits;
    if (name == "popc") return __builtin_popcountll(a);
    if (name == "cnot") return a == 0;
    if (name == "brev") {
      u64 reversed = 0;
      for (int bit = 0; bit < bits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    }
    if (type.is_signed && a >> (bits - 1)) a ^= ones(bits);
    const int length = a ? 64 - __builtin_clzll(a) : 0;
    return name == "clz" || (as_shift && length) ? bits - length : length - 1;
  });
});

// Addresses are bit fields too.

u64 need_window(Decoder& d) {
  const Space space = take_space(d);
  if (space == Space::kGeneric) d.refuse();
  return window_of(space);
}

const Instruction kConvertAddress("cvta", [](Decoder& d) {
  const bool to_space = d.took("to");
  const u64 window = need_window(d), kept = to_space && window ? ones(kWindowShift) : ~u64(0);
  d.compute({d.need("u64")}, [=](u64 address) { return (address | window) & kept; });
});

const Instruction kIsInSpace("isspacep", [](Decoder& d) {
  d.compute({"u64"}, [window = need_window(d)](u64 address) { return (address & ~ones(kWindowShift)) == window; });
});

const Instruction kMapToRank("mapa", [](Decoder& d) {
  d.skip("shared::cluster");
  d.compute({d.need("u32 u64"), "u32"},
            [](u64 address, u64 rank) { return (address & ~(ones(8) << kRankShift)) | (rank & 0xFF) << kRankShift; });
});

const Instruction kRankOfAddress("getctarank", [](Decoder& d) {
  d.skip("shared::cluster");
  d.compute({d.need("u32 u64")}, [](u64 address) { return address >> kRankShift & 0xFF; });
});

}  // namespace
