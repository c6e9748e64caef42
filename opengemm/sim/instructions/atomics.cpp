#include "atomics.h"

#include <math.h>

#include "load_store.h"

Reduction::Reduction(Word operation, const Type& type)
    : operation_(operation),
      bits_(type.bits),
      is_signed_(type.is_signed),
      format_(type.is_float ? &format_named(type.element) : nullptr) {}

u64 Reduction::operator()(u64 old, u64 operand, u64 second_operand) const {
  if (!format_) return of_integers(old, operand, second_operand) & ones(bits_);
  u64 result = 0;
  for (int shift = 0; shift < bits_; shift += format_->bits)
    result |= of_floats(old >> shift, operand >> shift) << shift;
  return result;
}

u64 Reduction::of_integers(u64 old, u64 operand, u64 second_operand) const {
  const bool is_less = is_signed_ ? sign_extend(old, bits_) < sign_extend(operand, bits_) : old < operand;
  if (operation_ == "add") return old + operand;
  if (operation_ == "min") return is_less ? old : operand;
  if (operation_ == "max") return is_less ? operand : old;
  if (operation_ == "and") return old & operand;
  if (operation_ == "or") return old | operand;
  if (operation_ == "xor") return old ^ operand;
  if (operation_ == "inc") return is_less ? old + 1 : 0;
  if (operation_ == "dec") return old == 0 || old > operand ? operand : old - 1;
  if (operation_ == "cas") return old == operand ? second_operand : old;
  return operand;
}

u64 Reduction::of_floats(u64 old, u64 operand) const {
  const double a = format_->decode(old), b = format_->decode(operand);
  const double result = operation_ == "add" ? a + b : operation_ == "min" ? fmin(a, b) : fmax(a, b);
  return format_->encode(format_ == &kF32 ? format_->flush_subnormal(result) : result);
}

namespace {

const Instruction kAtomic("atom red", [](Decoder& d) {
  d.skip(kCacheHints), d.skip(kScopes), d.skip("noftz v2 v4 v8");
  const bool releases = d.has("release acq_rel");
  d.take("relaxed acquire release acq_rel");
  const Space space = take_space(d);
  const Word operation = d.need(kReductions);
  const Type type = d.need_type();
  if (type.bits == 128) d.refuse();
  const Reduction reduce(operation, type);
  const Slots targets = d.name == "atom" ? d.targets(d.take_first_operand()) : Slots();
  const Address address = d.address(d.operand(0));
  const Slots operands = d.data(d.operand(1), type.name);
  const int second = operation == "cas" ? d.data(d.operand(2), type.name)[0] : kZeroSlot, bytes = reduce.bytes();
  d.runs([=, keeps_poison = operation != "exch"](Group& group) {
    const Access access = group.warp.access("an atomic", Access::kWrites | Access::kAtomic);
    const Places places(group, space, address, bytes * operands.size(), access);
    bool has_changed = false;
    for (int lane : Each{group.active})
      for (size_t index = 0; index < operands.size(); ++index) {
        const Cell old = places.load(lane, index * bytes, bytes);
        const Cell a = group.registers.get(operands[index], lane), b = group.registers.get(second, lane);
        const u64 value = reduce(old.value, a.value & ones(8 * bytes), b.value);
        const u64 poison = (keeps_poison ? old.poison : 0) | a.poison | b.poison;
        places.store(lane, index * bytes, bytes, {value, poison, std::max(old.origin, std::max(a.origin, b.origin))});
        if (!targets.empty()) group.registers.set(targets[index], lane, old);
        has_changed |= value != old.value;
      }
    group.warp.grid.work += 10;
    if (has_changed) publish_flags(group, places, releases);
    if (has_changed && !targets.empty()) group.failed_polls.clear();
    return !targets.empty() && observe_flags(group, places, targets);
  });
});

}  // namespace
