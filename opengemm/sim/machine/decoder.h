// What an instruction's handler uses to read its modifiers and operands, and to say what it does.
#pragma once
#include <map>
#include <type_traits>

#include "errors.h"
#include "program.h"

using Word = std::string_view;
using Slots = std::vector<int>;

// Such as u32 or bf16x2.
struct Type {
  explicit Type(Word name);
  Word name, element;
  int bits, element_bits;
  bool is_float, is_signed, is_pair;
};

// [base+offset]
struct Address {
  int base;
  u64 offset, mask;
};

struct Predicate {
  int slot;
  bool is_negated;
};

class Decoder {
 public:
  explicit Decoder(Program& program);
  // Modifiers that the handler leaves, like any that it refuses, are an error when the instruction is reached.
  // Words point into the program's listing, so a handler may keep them.
  void decode(Op& op, Word opcode, std::vector<Word> operands);

  Program& program;
  Op* op;
  Word name;  // the start of the opcode, which chose the handler

  // Modifiers. `choices` are separated by spaces, and one that ends in * stands for all that start so.
  Word take(Word choices);  // the first modifier that is among them, or ""
  Word need(Word choices);
  Type need_type();
  bool has(Word choices) const;
  bool took(Word choices) { return !take(choices).empty(); }
  void skip(Word choices);  // drops those that change nothing here
  bool is_plain() const { return modifiers_.empty(); }
  bool name_has(Word part) const { return name.find(part) != Word::npos; }
  [[noreturn]] void refuse() const;

  // Operands.
  int operand_count() const { return operands_.size(); }
  Word operand(int index) const;  // from the end if negative
  Word operand_or(int index, Word fallback) const { return index < operand_count() ? operands_[index] : fallback; }
  Word take_first_operand();
  std::vector<Word> elements(Word operand) const;  // of {a,b}, (a,b), [a,b] or a|b
  int source(Word operand, Word type = "b32");
  Slots sources(Word operand, Word type = "b32");
  Slots data(Word operand, Word type = "b32");  // sources whose poison the instruction passes on
  Slots unchecked(Word operand, Word type = "b32");
  int target(Word operand) const;
  Slots targets(Word operand) const;
  Predicate predicate(Word operand);
  Address address(Word operand);  // with or without its brackets
  i64 integer(Word operand) const;
  int width(int slot) const { return program.slots[slot].bits; }

  // These are marked cold, which makes the handlers that call them quick to compile.

  // Behaviour: target = function(sources), lane by lane and cut to the target's width.
  template <class Function>
  __attribute__((cold)) Formula& compute(int target, const Slots& sources, Function function) {
    Formula& formula = add_formula(target, sources);
    formula.apply = [function, mask = ones(width(target))](Lanes& result, const Lanes* const* operands) {
      // Copies, so that the compiler sees that writing the result cannot change them.
      const Function own_function = function;
      const u64 own_mask = mask;
      const Lanes &a = *operands[0], &b = *operands[1], &c = *operands[2], &d = *operands[3];
#pragma GCC ivdep
      for (int lane = 0; lane < 32; ++lane)
        result[lane] = u64(call(own_function, a[lane], b[lane], c[lane], d[lane])) & own_mask;
    };
    return formula;
  }
  // As above, with the first operand as the target and the others as sources of these types.
  template <class Function>
  Formula& compute(std::initializer_list<Word> types, Function function) {
    return compute(target(operand(0)), sources_of(types), function);
  }

  // Any other behaviour. `run` takes the Group, and may return true to say that it cannot simply go on.
  template <class Run>
  __attribute__((cold)) void runs(Run run) {
    if constexpr (std::is_void_v<std::invoke_result_t<Run, Group&>>)
      op->run = [run](Group& group) { return run(group), false; };
    else op->run = run;
  }
  template <class Run>
  void runs_with_full_warp(Run run) {
    skip("sync aligned");
    op->splits = op->needs_full_warp = true;
    runs(run);
  }
  void does_nothing() { modifiers_.clear(); }

 private:
  template <class Function>
  static auto call(const Function& function, u64 a, u64 b, u64 c, u64 d) {
    if constexpr (std::is_invocable_v<Function, u64>) return function(a);
    else if constexpr (std::is_invocable_v<Function, u64, u64>) return function(a, b);
    else if constexpr (std::is_invocable_v<Function, u64, u64, u64>) return function(a, b, c);
    else return function(a, b, c, d);
  }
  Formula& add_formula(int target, const Slots& sources);
  Slots sources_of(std::initializer_list<Word> types);
  int named_slot(Word operand) const;
  int slot_of(Word operand, Word type);
  [[noreturn]] void refuse_form() const;

  std::vector<Word> modifiers_, operands_;
  std::map<std::pair<u64, int>, int> constants_;
};

// Adds a handler for the opcodes that start with one of `names`. The longest match wins.
struct Instruction {
  Instruction(Word names, void (*handler)(Decoder&));
};
