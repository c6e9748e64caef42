// A kernel in the form that a warp runs: a flat list of operations on numbered slots.
#pragma once
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "values.h"

struct Group;

constexpr u32 kReservedSharedBytes = 1024;  // the system's, at the start of each CTA's shared memory

// Registers, constants and addresses all live in slots, so that every operand is read in the same way.
struct Slot {
  enum Kind { kRegister, kConstant, kShared, kParameter, kVariable, kSpecial };
  Kind kind;
  int bits;
  u64 value;              // a constant, an offset, or the number of a device variable
  std::string_view name;  // of a special register
};
constexpr int kZeroSlot = 0, kSinkSlot = 1;

// The value of one register, as a function of up to four others in the same lane.
struct Formula {
  static constexpr int kMostSources = 4;
  int target;
  int sources[kMostSources] = {kZeroSlot, kZeroSlot, kZeroSlot, kZeroSlot};
  std::function<void(Lanes& result, const Lanes* const* sources)> apply;
  // Any poison in a source poisons the whole result, unless one of these says better.
  int moved = 0;  // the function only moves the bits of this many first sources, so their poison moves alike
  std::function<u64(const Cell* sources)> spread;
};

struct Op {
  int guard = -1;
  Mask guard_flip = 0;  // all lanes for @!p
  int cost = 1;         // in steps of the work limit
  // It has either formulas, or a function that returns true if the group cannot simply go on.
  std::vector<Formula> formulas;
  std::function<bool(Group&)> run;
  std::vector<int> controls;  // what `run` reads and needs defined
  std::vector<int> data;      // what it reads and passes the poison of on
  bool is_copy = false;
  bool splits = false;           // it can jump or block, so lanes that skip it part from those that run it
  bool needs_full_warp = false;  // `run` is called once all 32 lanes have gathered
  int rejoin;                    // where lanes that part here meet again, or -1
  std::string opcode, place;
  // For timing.
  std::vector<std::string_view> operands;
  std::vector<int> sources, targets;
};

struct Program {
  // From the text that ptx/lowering.py writes.
  explicit Program(const char* listing);

  const std::string listing;  // names point into it
  std::vector<Slot> slots;
  std::vector<Op> ops;
  u64 parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
};
