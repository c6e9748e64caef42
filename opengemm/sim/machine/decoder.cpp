#include "decoder.h"

namespace {

std::map<Word, void (*)(Decoder&)>& handlers() {
  static std::map<Word, void (*)(Decoder&)> table;
  return table;
}

// Removes and returns what comes before the first `separator`.
Word next_word(Word& rest, char separator) {
  const Word word = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(rest.size(), word.size() + 1));
  return word;
}

std::vector<Word> split(Word rest, char separator) {
  std::vector<Word> words;
  while (!rest.empty()) words.push_back(next_word(rest, separator));
  return words;
}

bool is_among(Word word, Word choices) {
  while (!choices.empty()) {
    const Word choice = next_word(choices, ' '), start = choice.substr(0, choice.size() - 1);
    if (choice.back() == '*' ? word.substr(0, start.size()) == start : word == choice) return true;
  }
  return false;
}

bool is_digit(char letter) { return '0' <= letter && letter <= '9'; }
bool is_number(Word word) {
  return !word.empty() && (word[0] == '-' || is_digit(word[0])) && word.find('+') == Word::npos;
}
bool is_slot(Word word) {
  return word.size() > 1 && word[0] == '%' && word.find_first_not_of("0123456789", 1) == Word::npos;
}
u64 number_in(Word word, int base = 0) { return strtoull(std::string(word).c_str(), nullptr, base); }

// The bit pattern of a PTX constant, as an operand of this type.
u64 literal(Word word, const Type& type) {
  const bool is_f32 = is_among(word, "0f* 0F*"), is_hex = is_f32 || is_among(word, "0d* 0D*");
  const u64 code = is_hex ? number_in(word.substr(2), 16) : number_in(word);
  if (!is_among(type.name, "f32 f64")) return type.bits == 1 ? code != 0 : code & ones(type.bits);
  if (is_hex && is_f32 == (type.bits == 32)) return code;
  const double value = !is_hex  ? strtod(std::string(word).c_str(), nullptr)
                       : is_f32 ? bit_cast<float>(u32(code))
                                : bit_cast<double>(code);
  return type.bits == 32 ? bit_cast<u32>(float(value)) : bit_cast<u64>(value);
}

Slot::Kind slot_kind(Word word) {
  const Word kinds[] = {"register", "constant", "shared", "parameter", "variable"};
  int kind = 0;
  while (kind < Slot::kSpecial && kinds[kind] != word) ++kind;
  return Slot::Kind(kind);
}

}  // namespace

Program::Program(const char* text) : listing(text) {
  Decoder decoder(*this);
  Word place;
  for (Word line : split(listing, '\n')) {
    const Word keyword = next_word(line, ' ');
    const std::vector<Word> words = split(line, ' ');
    if (keyword == "place") {
      place = line;
    } else if (keyword == "bytes") {
      parameter_bytes = number_in(words[0]), static_shared_bytes = number_in(words[1]);
      local_bytes = number_in(words[2]);
    } else if (keyword == "slot") {
      slots.push_back({slot_kind(words[1]), int(number_in(words[0])), number_in(words[2]), words[2]});
    } else {
      Op& op = ops.emplace_back();
      op.opcode = words[0], op.place = place, op.rejoin = number_in(words[2]);
      decoder.op = &op;
      if (words[1] != "-") {
        const Predicate guard = decoder.predicate(words[1]);
        op.guard = guard.slot, op.guard_flip = guard.is_negated ? kAllLanes : 0;
        op.controls.clear();
      }
      decoder.decode(op, words[0], {words.begin() + 3, words.end()});
    }
  }
}

Instruction::Instruction(Word names, void (*handler)(Decoder&)) {
  for (Word name : split(names, ' ')) handlers()[name] = handler;
}

Type::Type(Word word) : name(word) {
  is_pair = word.size() > 2 && word.substr(word.size() - 2) == "x2";
  element = word.substr(0, word.size() - 2 * is_pair);
  is_signed = word[0] == 's';
  is_float = word[0] == 'e' || element == "ue8m0" || word.find('f') != Word::npos;
  if (word == "pred") element_bits = 1;
  else if (word[0] == 'e' || element == "ue8m0") element_bits = element == "e2m1" ? 4 : 8;  // a 6-bit code has a byte
  else element_bits = number_in(element.substr(element.find_first_of("123456789")));
  bits = element_bits << is_pair;
}

Decoder::Decoder(Program& decoded) : program(decoded) {}

void Decoder::decode(Op& decoded, Word opcode, std::vector<Word> operands) {
  op = &decoded, op->operands = operands_ = std::move(operands);
  name = opcode;
  while (!handlers().count(name) && name.find('.') != Word::npos) name = name.substr(0, name.rfind('.'));
  modifiers_ = split(opcode.substr(std::min(opcode.size(), name.size() + 1)), '.');
  try {
    if (!handlers().count(name)) refuse();
    handlers().at(name)(*this);
    if (!modifiers_.empty()) refuse();
  } catch (const Fault& refusal) {
    op->formulas.clear(), op->controls.clear(), op->data.clear();
    op->needs_full_warp = false;
    op->run = [refusal](Group&) -> bool { throw refusal; };
  }
}

Word Decoder::take(Word choices) {
  for (auto modifier = modifiers_.begin(); modifier != modifiers_.end(); ++modifier) {
    const Word word = *modifier;
    if (is_among(word, choices)) return modifiers_.erase(modifier), word;
  }
  return "";
}

Word Decoder::need(Word choices) {
  const Word word = take(choices);
  if (word.empty()) refuse();
  return word;
}

Type Decoder::need_type() {
  return Type(
      need("pred b8 b16 b32 b64 b128 s8 s16 s32 s64 u8 u16 u32 u64 s16x2 u16x2 "
           "f16 f32 f64 bf16 tf32 f16x2 bf16x2 f32x2"));
}

bool Decoder::has(Word choices) const {
  for (Word modifier : modifiers_)
    if (is_among(modifier, choices)) return true;
  return false;
}

void Decoder::skip(Word choices) {
  while (took(choices)) continue;
}

void Decoder::refuse() const { unsupported("the instruction %s", op->opcode.c_str()); }
void Decoder::refuse_form() const { unsupported("this form of %s", op->opcode.c_str()); }

Word Decoder::operand(int index) const {
  if (index < 0) index += operand_count();
  if (index < 0 || index >= operand_count()) refuse_form();
  return operands_[index];
}

Word Decoder::take_first_operand() {
  const Word first = operand(0);
  operands_.erase(operands_.begin());
  return first;
}

std::vector<Word> Decoder::elements(Word operand) const {
  if (operand.find_first_of("{([") != 0) return split(operand, '|');
  std::vector<Word> found;
  for (size_t end = 1, start = 1, depth = 0; end < operand.size(); ++end) {
    if (end + 1 == operand.size() || (operand[end] == ',' && depth == 0))
      found.push_back(operand.substr(start, end - start)), start = end + 1;
    depth += (operand[end] == '{') - (operand[end] == '}');
  }
  return found;
}

int Decoder::slot_of(Word operand, Word type_name) {
  if (!is_number(operand)) return op->sources.emplace_back(named_slot(operand));
  const Type type(type_name);
  const u64 value = literal(operand, type);
  const auto [found, is_new] = constants_.try_emplace({value, type.bits}, program.slots.size());
  if (is_new) program.slots.push_back({Slot::kConstant, type.bits, value});
  return op->sources.emplace_back(found->second);
}

int Decoder::source(Word operand, Word type) { return op->controls.emplace_back(slot_of(operand, type)); }

Slots Decoder::unchecked(Word operand, Word type) {
  Slots slots;
  for (Word element : elements(operand)) slots.push_back(slot_of(element, type));
  return slots;
}

Slots Decoder::sources(Word operand, Word type) {
  const Slots slots = unchecked(operand, type);
  for (int slot : slots) op->controls.push_back(slot);
  return slots;
}

Slots Decoder::data(Word operand, Word type) {
  const Slots slots = unchecked(operand, type);
  for (int slot : slots) op->data.push_back(slot);
  return slots;
}

Slots Decoder::sources_of(std::initializer_list<Word> types) {
  if (operand_count() != 1 + int(types.size())) refuse_form();
  Slots slots;
  for (Word type : types) slots.push_back(source(operand(1 + slots.size()), type));
  return slots;
}

int Decoder::target(Word operand) const { return op->targets.emplace_back(named_slot(operand)); }

int Decoder::named_slot(Word operand) const {
  if (!is_slot(operand)) unsupported("the operand %.*s of %s", int(operand.size()), operand.data(), op->opcode.c_str());
  return number_in(operand.substr(1));
}

Slots Decoder::targets(Word operand) const {
  Slots slots;
  for (Word element : elements(operand)) slots.push_back(target(element));
  return slots;
}

Predicate Decoder::predicate(Word operand) {
  const bool is_negated = operand[0] == '!';
  return {source(operand.substr(is_negated), "pred"), is_negated};
}

Address Decoder::address(Word operand) {
  if (operand[0] == '[') operand = operand.substr(1, operand.size() - 2);
  const size_t sign = std::min(operand.size(), operand.find_first_of("+-", 1));
  const int base = source(operand.substr(0, sign), "b64");
  const Word offset = operand.substr(sign + (operand.substr(sign, 1) == "+"));
  return {base, offset.empty() ? 0 : u64(integer(offset)), ones(width(base))};
}

i64 Decoder::integer(Word operand) const {
  if (!is_number(operand)) refuse();
  return number_in(operand);
}

Formula& Decoder::add_formula(int target, const Slots& sources) {
  if (sources.size() > Formula::kMostSources || op->formulas.size() == Formula::kMostSources) refuse_form();
  Formula& formula = op->formulas.emplace_back();
  formula.target = target;
  for (size_t index = 0; index < sources.size(); ++index) formula.sources[index] = sources[index];
  return formula;
}
