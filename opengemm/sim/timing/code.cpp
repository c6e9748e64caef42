#include "code.h"

#include <algorithm>
#include <utility>

#include "decoder.h"

namespace {

constexpr int kLongestPredicated = 7;  // ptxas puts a guard on so many instructions, and does not jump over them

bool contains(const Op& op, Word part) { return op.opcode.find(part) != std::string::npos; }
bool is_named(const Op& op, std::initializer_list<Word> names) {
  const Word name = Word(op.opcode).substr(0, op.opcode.find('.'));
  return std::find(names.begin(), names.end(), name) != names.end();
}
int integer_in(Word word) { return atoi(std::string(word).c_str()); }

// By the start of the opcode. The first match wins.
const struct {
  Word start;
  Kind kind;
  Queue queue = kCopies;
} kKindsByOpcode[] = {
    {"ld.param", Kind::kFree},
    {"ld", Kind::kLoad},
    {"atom", Kind::kLoad},
    {"st.async", Kind::kRemoteStore},
    {"st", Kind::kStore},
    {"redux", Kind::kShuffle},
    {"red", Kind::kStore},
    {"shfl", Kind::kShuffle},
    {"match", Kind::kShuffle},
    {"mma", Kind::kWarpMma},
    {"bra", Kind::kBranch},
    {"brx", Kind::kBranch},
    {"exit", Kind::kBranch},
    {"cp.async.bulk.prefetch", Kind::kPrefetch},
    {"cp.async.bulk.commit_group", Kind::kCommit, kStores},
    {"cp.async.bulk.wait_group.read", Kind::kWaitForGroups, kStoreReads},
    {"cp.async.bulk.wait_group", Kind::kWaitForGroups, kStores},
    {"cp.async.bulk", Kind::kBulkLoad},
    {"cp.reduce", Kind::kBulkStore},
    {"cp.async.mbarrier", Kind::kArriveLater, kCopies},
    {"cp.async.commit_group", Kind::kCommit, kCopies},
    {"cp.async.wait", Kind::kWaitForGroups, kCopies},
    {"cp.async", Kind::kAsyncCopy},
    {"clusterlaunchcontrol.try_cancel", Kind::kBulkLoad},
    {"wgmma.mma_async", Kind::kWarpgroupMma},
    {"wgmma.commit_group", Kind::kCommit, kMmas},
    {"wgmma.wait_group", Kind::kWaitForGroups, kMmas},
    {"wgmma", Kind::kOrdered},
    {"tcgen05.mma", Kind::kTensorMma},
    {"tcgen05.cp", Kind::kTensorCopy},
    {"tcgen05.commit", Kind::kArriveLater, kMmas},
    {"tcgen05.ld", Kind::kTensorLoad},
    {"tcgen05.st", Kind::kTensorStore},
    {"tcgen05.wait", Kind::kWaitForGroups, kTransfers},
    {"tcgen05", Kind::kOrdered},
    {"mbarrier.try_wait", Kind::kWaitForPhase},
    {"mbarrier.test_wait", Kind::kWaitForPhase},
    {"mbarrier", Kind::kArrive},
    {"bar.warp", Kind::kOrdered},
    {"barrier.cluster", Kind::kClusterBarrier},
    {"bar", Kind::kNamedBarrier},
    {"fence.proxy", Kind::kProxyFence},
    {"fence.mbarrier_init", Kind::kOrdered},
    {"fence", Kind::kFence},
    {"membar", Kind::kFence},
    {"nanosleep", Kind::kSleep},
    {"griddepcontrol.wait", Kind::kWaitForPreviousKernel},
    {"setmaxnreg", Kind::kOrdered},
};

void classify_conversion(const Op& op, Coded& coded) {
  const Word types = Word(op.opcode).substr(op.opcode.rfind('.', op.opcode.rfind('.') - 1) + 1);
  const Type to(types.substr(0, types.find('.'))), of(types.substr(types.find('.') + 1));
  if (!to.is_float && !of.is_float) coded.kind = of.bits >= 32 && !contains(op, ".sat") ? Kind::kFree : Kind::kLogic;
  else if (to.name == "f32" && of.is_float && of.bits == 16) coded.kind = Kind::kHalf;
  else if (to.name == "f32" && !of.is_float && of.bits == 32) coded.kind = Kind::kPack;
  else if (to.is_float && of.is_float && to.element_bits < 32 && of.bits < 64) coded.kind = Kind::kPack;
  else coded.kind = Kind::kConvert;
}

void classify_float_arithmetic(const Op& op, Coded& coded) {
  const bool is_approximate = contains(op, ".approx") || contains(op, ".full");
  const bool divides = is_named(op, {"div", "rcp", "sqrt", "rsqrt"});
  if (is_named(op, {"abs", "neg"})) coded.kind = Kind::kFree;
  else if (contains(op, ".f64")) coded.kind = Kind::kDouble, coded.count = divides && !is_approximate ? 10 : 1;
  else if (is_approximate) coded.kind = Kind::kSpecial;
  else if (divides) coded.kind = Kind::kFloatDivision;
  else if (!is_named(op, {"add", "sub", "mul", "fma", "mad"})) coded.kind = Kind::kLogic;
  else coded.kind = op.opcode.ends_with(".f32") ? Kind::kFloat : Kind::kHalf;
  coded.contends = coded.kind == Kind::kFloat || coded.kind == Kind::kHalf;
}

void classify_arithmetic(const Op& op, const Program& program, Coded& coded) {
  const bool is_wide = op.opcode.ends_with("64");
  const bool by_constant = op.sources.size() > 1 && program.slots[op.sources.back()].kind == Slot::kConstant;
  const bool packs_halves = op.opcode == "mov.b32" && op.sources.size() == 2 && op.sources[0] != op.sources[1];
  if (is_named(op, {"mov", "cvta", "createpolicy"}) && !packs_halves) coded.kind = Kind::kFree;
  else if (is_named(op, {"cvt"}) && !op.formulas.empty()) classify_conversion(op, coded);
  else if (contains(op, ".f") || contains(op, ".bf16")) classify_float_arithmetic(op, coded);
  else if (is_named(op, {"div", "rem"}) && !by_constant) coded.kind = Kind::kIntegerDivision, coded.count += is_wide;
  else if (is_named(op, {"mul", "mad", "div", "rem"})) coded.kind = Kind::kMultiply, coded.count += 2 * is_wide;
  // ptxas makes these on whichever of two units has less to do, so that only their issue counts.
  else if (is_named(op, {"add", "sub", "shl"})) coded.kind = Kind::kFloat, coded.count += is_wide;
  else coded.kind = Kind::kLogic, coded.count += is_wide && !by_constant;
}

Coded classify(const Op& op, const Program& program) {
  Coded coded{.sources = op.sources, .targets = op.targets};
  const auto row = std::find_if(std::begin(kKindsByOpcode), std::end(kKindsByOpcode),
                                [&](const auto& one) { return op.opcode.starts_with(one.start); });
  if (row == std::end(kKindsByOpcode)) return classify_arithmetic(op, program, coded), coded;
  coded.kind = contains(op, "bulk_group") ? Kind::kBulkStore : row->kind, coded.queue = row->queue;
  coded.is_shared = contains(op, ".shared"), coded.is_constant = contains(op, ".nc");
  coded.is_cached = is_named(op, {"ld", "ldu"}) || contains(op, "cp.async.ca");
  for (Word bypass : {".cg", ".volatile", ".relaxed", ".acquire"}) coded.is_cached &= !contains(op, bypass);
  if (coded.kind == Kind::kWaitForGroups) coded.commits = op.operands.empty();
  if ((coded.kind == Kind::kWaitForGroups && !coded.commits) || is_named(op, {"bra"}))
    coded.number = integer_in(op.operands[0]);
  if (coded.kind == Kind::kWarpgroupMma) {
    coded.number = integer_in(Word(op.opcode).substr(op.opcode.find("m64n") + 4));
    coded.is_shared = op.operands[1][0] != '{';
    coded.targets.clear();  // a wait_group hands them back
  }
  return coded;
}

void divide_into_blocks(const Program& program, Code& code) {
  std::vector<bool> starts(code.ops.size() + 1);
  for (size_t pc = 0; pc < code.ops.size(); ++pc) {
    const Op& op = program.ops[pc];
    const Kind kind = code.ops[pc].kind;
    if (kind >= Kind::kBulkLoad) starts[pc] = true;
    if (kind >= Kind::kBulkLoad || kind == Kind::kBranch) starts[pc + 1] = true;
    if (is_named(op, {"bra"})) starts[code.ops[pc].number] = true;
    if (is_named(op, {"brx"}))
      for (size_t at = 0; at != Word::npos; at = op.operands[1].find(',', at + 1))
        starts[integer_in(op.operands[1].substr(at + 1))] = true;
  }
  for (int pc = 0; pc < int(code.ops.size()); ++pc) {
    if (pc == 0 || starts[pc]) code.blocks.push_back({pc});
    Coded& coded = code.ops[pc];
    coded.block = code.blocks.size() - 1, code.blocks.back().end = pc + 1;
    if (coded.kind >= Kind::kLoad) coded.detail = code.blocks.back().details++;
  }
}

// Whether one machine instruction does the work of both.
bool fuses(const Op& first, const Op& second) {
  const auto is_bitwise = [](const Op& op) { return is_named(op, {"and", "or", "xor", "not"}); };
  if (is_bitwise(second)) return is_bitwise(first) || is_named(first, {"setp"});
  if (!is_named(second, {"add", "sub"}) || contains(second, ".rn") || contains(first, ".rn")) return false;
  return is_named(first, {"mul"}) || (!contains(second, ".f") && is_named(first, {"add", "sub", "shl"}));
}

// nvcc cannot see that two pieces of inline PTX compute the same, and ptxas can.
void free_repeats(const Program& program, const Block& block, Code& code) {
  std::map<int, int> values;  // a number for what each slot now holds; at first, its own
  std::map<std::pair<Word, std::vector<int>>, int> computed;
  const auto value_in = [&](int slot) { return values.try_emplace(slot, slot).first->second; };
  int next_value = code.slots;
  for (int pc = block.first; pc < block.end; ++pc) {
    const Op& op = program.ops[pc];
    const bool is_pure = !op.formulas.empty() && op.guard < 0;
    std::vector<int> inputs;
    for (int slot : op.sources) inputs.push_back(value_in(slot));
    int first = next_value;
    if (is_pure && op.is_copy) first = inputs[0];
    else if (is_pure) first = computed.try_emplace({op.opcode, inputs}, next_value).first->second;
    if (first != next_value) code.ops[pc].kind = Kind::kFree;
    next_value += op.targets.size();
    for (int slot : op.targets) values[slot] = first++;
  }
}

// Frees the instructions that ptxas would not keep.
void fold(const Program& program, Code& code) {
  std::vector<std::vector<int>> writers(code.slots), readers(code.slots);
  for (size_t pc = 0; pc < code.ops.size(); ++pc) {
    for (int slot : code.ops[pc].targets) writers[slot].push_back(pc);
    for (int slot : code.ops[pc].sources) readers[slot].push_back(pc);
  }
  std::vector<bool> is_known(code.slots), has_absorbed(code.ops.size());
  for (size_t slot = 0; slot < code.slots; ++slot)
    is_known[slot] = program.slots[slot].kind != Slot::kRegister && program.slots[slot].kind != Slot::kSpecial;
  for (int pc = 0; pc < int(code.ops.size()); ++pc) {
    const Op& op = program.ops[pc];
    Coded& coded = code.ops[pc];
    if (is_named(op, {"bra"}) && coded.number > pc && coded.number - pc <= 1 + kLongestPredicated)
      coded.kind = Kind::kFree;
    if (op.formulas.size() != 1 || writers[coded.targets[0]].size() != 1) continue;
    const std::vector<int>& users = readers[coded.targets[0]];
    const size_t known =
        std::count_if(coded.sources.begin(), coded.sources.end(), [&](int slot) { return is_known[slot]; });
    const auto all_users = [&](auto test) { return std::all_of(users.begin(), users.end(), test); };
    is_known[coded.targets[0]] = known == coded.sources.size();
    const bool is_offset = is_named(op, {"add"}) && !contains(op, ".f") && known &&
                           all_users([&](int user) { return code.ops[user].kind >= Kind::kLoad; });
    // Inline PTX passes a predicate as a number.
    const bool is_flag = is_named(op, {"selp"}) && known == 2 &&
                         all_users([&](int user) { return is_named(program.ops[user], {"setp"}); });
    const bool is_fused = users.size() == 1 && code.ops[users[0]].block == coded.block && !has_absorbed[pc] &&
                          !has_absorbed[users[0]] && fuses(op, program.ops[users[0]]);
    if (is_known[coded.targets[0]] || is_offset || is_flag || is_fused) coded.kind = Kind::kFree;
    if (is_fused) has_absorbed[users[0]] = true;
    if (is_flag)
      for (int user : users) code.ops[user].kind = Kind::kFree;
  }
}

// Arithmetic on loaded values and sums uses the lanes' registers, as that on floats does. Counters and descriptors,
// which are the same in all lanes, have registers of their own.
void mark_arithmetic_on_data(const Program& program, Code& code) {
  std::vector<bool> is_data(code.slots);
  for (bool has_spread = true; std::exchange(has_spread, false);)
    for (size_t pc = 0; pc < code.ops.size(); ++pc) {
      Coded& coded = code.ops[pc];
      const bool takes_data = std::ranges::any_of(coded.sources, [&](int slot) { return is_data[slot]; });
      coded.contends |= takes_data && coded.kind < Kind::kWarpMma;
      if (!takes_data && coded.kind != Kind::kLoad && coded.kind != Kind::kWarpgroupMma) continue;
      for (int slot : program.ops[pc].targets) has_spread |= !is_data[slot], is_data[slot] = true;
    }
}

}  // namespace

Code::Code(const Program& program) : slots(program.slots.size()) {
  for (const Op& op : program.ops) ops.push_back(classify(op, program));
  divide_into_blocks(program, *this);
  fold(program, *this);
  for (const Block& block : blocks) free_repeats(program, block, *this);
  mark_arithmetic_on_data(program, *this);
  for (Coded& coded : ops) {
    std::erase_if(coded.sources, [&](int slot) { return program.slots[slot].kind != Slot::kRegister; });
    std::erase(coded.targets, kSinkSlot);
  }
}
