#include "registers.h"

Registers::Registers(const Program& program)
    : program_(program), values_(program.slots.size()), poison_(program.slots.size()), marks_(program.slots.size()) {
  for (size_t slot = 0; slot < marks_.size(); ++slot)
    if (program.slots[slot].kind == Slot::kConstant) fill(slot, kAllLanes, program.slots[slot].value);
}

void Registers::reset(u8 origin) {
  for (size_t slot = 0; slot < marks_.size(); ++slot)
    if (program_.slots[slot].kind == Slot::kRegister) marks_[slot] = {kAllLanes, 0, 0, origin};
}

void Registers::set(int slot, Mask lanes, const Lanes& values) {
  Lanes& held = values_[slot];
  if (lanes == kAllLanes) held = values;
  else
    for (int lane : Each{lanes}) held[lane] = values[lane];
  marks_[slot].clear(lanes);
}

void Registers::fill(int slot, Mask lanes, u64 value) {
  Lanes values;
  for (u64& one : values.values) one = value;
  set(slot, lanes, values);
}

void Registers::set_predicate(int slot, Mask lanes, Mask true_lanes) {
  Lanes values;
  for (u64 lane = 0; lane < 32; ++lane) values[lane] = u64(true_lanes) >> lane & 1;
  set(slot, lanes, values);
}

void Registers::compute(const Op& op, Mask lanes) {
  if (op.formulas.size() != 1) return compute_with_care(op, lanes);
  const Formula& formula = op.formulas[0];
  const Lanes* sources[Formula::kMostSources];
  Mask marked = 0;
  for (int index = 0; index < Formula::kMostSources; ++index) {
    const int slot = formula.sources[index];
    sources[index] = &values_[slot];
    marked |= marks_[slot].poisoned | marks_[slot].busy;
  }
  if (marked & lanes) return compute_with_care(op, lanes);
  if (lanes == kAllLanes) {
    formula.apply(values_[formula.target], sources);
    return marks_[formula.target].clear(lanes);
  }
  Lanes result;
  formula.apply(result, sources);
  set(formula.target, lanes, result);
}

// With marked sources, or with several targets, any of which may be a source too.
void Registers::compute_with_care(const Op& op, Mask lanes) {
  if (op.is_copy) {  // nvcc copies the accumulators of a running MMA about; ptxas does not
    const int target = op.formulas[0].target;
    const Mark& source = marks_[op.formulas[0].sources[0]];
    if (source.busy & lanes) {
      marks_[target] = source;
      return source.result->holders.push_back(target);
    }
  }
  Lanes results[Formula::kMostSources], poison[Formula::kMostSources];
  u8 origins[Formula::kMostSources] = {};
  for (size_t index = 0; index < op.formulas.size(); ++index) {
    const Formula& formula = op.formulas[index];
    const Lanes* sources[Formula::kMostSources];
    Mask poisoned = 0;
    for (int place = 0; place < Formula::kMostSources; ++place) {
      refuse_busy(formula.sources[place], lanes);
      sources[place] = &values_[formula.sources[place]];
      poisoned |= marks_[formula.sources[place]].poisoned;
    }
    formula.apply(results[index], sources);
    if (poisoned & lanes) spread_poison(formula, lanes, poison[index], origins[index]);
  }
  for (size_t index = 0; index < op.formulas.size(); ++index) {
    const int target = op.formulas[index].target;
    if (!origins[index]) set(target, lanes, results[index]);
    else
      for (int lane : Each{lanes}) set(target, lane, Cell{results[index][lane], poison[index][lane], origins[index]});
  }
}

void Registers::spread_poison(const Formula& formula, Mask lanes, Lanes& poison, u8& origin) const {
  const u64 all_bits = ones(program_.slots[formula.target].bits);
  Lanes moved[Formula::kMostSources];
  const Lanes* sources[Formula::kMostSources];
  Mask wholly = 0;
  for (int place = 0; place < Formula::kMostSources; ++place) {
    const int slot = formula.sources[place];
    if (!origin && marks_[slot].poisoned & lanes) origin = marks_[slot].origin;
    sources[place] = place < formula.moved ? &moved[place] : &values_[slot];
    if (place >= formula.moved) wholly |= marks_[slot].poisoned;
    else
      for (int lane = 0; lane < 32; ++lane) moved[place][lane] = get(slot, lane).poison;
  }
  if (formula.moved) formula.apply(poison, sources);
  for (int lane : Each{lanes}) {
    if (formula.spread) {
      Cell cells[Formula::kMostSources];
      for (int place = 0; place < Formula::kMostSources; ++place) cells[place] = get(formula.sources[place], lane);
      poison[lane] = formula.spread(cells) & all_bits;
    } else if (wholly >> lane & 1) {
      poison[lane] = all_bits;
    } else if (!formula.moved) {
      poison[lane] = 0;
    }
  }
}

void Registers::check_operands(const Op& op, Mask lanes, const Origins& origins) const {
  for (int slot : op.data) refuse_busy(slot, lanes);
  for (int slot : op.controls) {
    refuse_busy(slot, lanes);
    if (marks_[slot].poisoned & lanes)
      fail("poison", "an address or a control operand is undefined. It comes from %s", origins[marks_[slot].origin]);
  }
}

void Registers::refuse_busy(int slot, Mask lanes) const {
  if (marks_[slot].busy & lanes)
    fail("race",
         "a register is read while the wgmma at %s owns it: "
         "no wgmma.commit_group and wgmma.wait_group have covered that MMA",
         marks_[slot].result->op->place.c_str());
}
