// A warp's registers, and which of them hold no usable value: poison, or the result of an MMA that is still running.
// Poison may be loaded, computed with and thrown away. It is a fault only when it reaches the output or an address.
#pragma once
#include "decoder.h"
#include "memory.h"

// One warp's part of the result of an MMA that is still running.
struct PendingResult {
  const Op* op;
  Slots holders;  // the registers that may stand for a piece of it
};

struct Mark {
  Mask poisoned = 0;
  Mask partly = 0;  // of the poisoned lanes, those whose undefined bits are listed. In the others, all are undefined
  Mask busy = 0;
  u8 origin = 0;
  u16 position = 0;  // in `result`
  PendingResult* result = nullptr;

  void clear(Mask lanes) { poisoned &= ~lanes, busy &= ~lanes; }
};

class Registers {
 public:
  explicit Registers(const Program& program);
  // For another warp of the same launch. Constants stay, and every register is poison.
  void reset(u8 origin);

  const Lanes& operator[](int slot) const { return values_[slot]; }
  Mark& mark(int slot) { return marks_[slot]; }
  bool is_defined(int slot) const { return !marks_[slot].poisoned; }
  u64 address(const Address& address, int lane) const {
    return (values_[address.base][lane] + address.offset) & address.mask;
  }
  Mask true_lanes(int slot) const {
    return lanes_where([&values = values_[slot]](int lane) { return values[lane] & 1; });
  }
  Mask true_lanes(Predicate predicate) const {
    return true_lanes(predicate.slot) ^ (predicate.is_negated ? kAllLanes : 0);
  }
  // The lanes in which `slot` holds what it does in `lane`.
  Mask agreeing(int slot, int lane) const {
    return lanes_where([&values = values_[slot], held = values_[slot][lane]](int one) { return values[one] == held; });
  }

  Cell get(int slot, int lane) const {
    const Mark& mark = marks_[slot];
    if (!(mark.poisoned >> lane & 1)) return {values_[slot][lane]};
    const u64 poison = mark.partly >> lane & 1 ? poison_[slot][lane] : ones(program_.slots[slot].bits);
    return {values_[slot][lane], poison, mark.origin};
  }
  void set(int slot, int lane, const Cell& cell) {
    Mark& mark = marks_[slot];
    values_[slot][lane] = cell.value;
    mark.clear(only(lane));
    if (!cell.poison) return;
    mark.poisoned |= only(lane), mark.partly |= only(lane), mark.origin = cell.origin;
    poison_[slot][lane] = cell.poison;
  }
  // `cell_of(lane)` may not read this register.
  template <class CellOf>
  void set_each(int slot, Mask lanes, CellOf cell_of) {
    Lanes& values = values_[slot];
    marks_[slot].clear(lanes);
    for (int lane : Each{lanes}) {
      const Cell cell = cell_of(lane);
      values[lane] = cell.value;
      if (cell.poison) set(slot, lane, cell);
    }
  }
  // For a caller that gives every lane a defined value.
  Lanes& overwrite(int slot) { return marks_[slot].clear(kAllLanes), values_[slot]; }
  void set(int slot, Mask lanes, const Lanes& values);
  void fill(int slot, Mask lanes, u64 value);
  void set_predicate(int slot, Mask lanes, Mask true_lanes);

  void compute(const Op& op, Mask lanes);
  // For an operation that has no formulas.
  void check_operands(const Op& op, Mask lanes, const Origins& origins) const;
  void refuse_busy(int slot, Mask lanes) const;

 private:
  void compute_with_care(const Op& op, Mask lanes);
  void spread_poison(const Formula& formula, Mask lanes, Lanes& poison, u8& origin) const;

  const Program& program_;
  Zeroed<Lanes> values_, poison_;
  std::vector<Mark> marks_;
};
