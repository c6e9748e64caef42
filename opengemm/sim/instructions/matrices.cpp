#include "matrices.h"

#include <algorithm>

namespace {

using Doubles = double __attribute__((vector_size(32), aligned(8), may_alias));
using Floats = float __attribute__((vector_size(16), aligned(4), may_alias));
using EightFloats = float __attribute__((vector_size(32), aligned(4), may_alias));
using EightInts = int __attribute__((vector_size(32)));
using EightWords = u32 __attribute__((vector_size(32), aligned(4), may_alias));

// Calls `add(cells, products)` for each vector of adjacent cells in a column. `a` and `b` are laid out as in a Matrix.
template <class Value, class Add>
void for_each_product(const Sums sums, const Value* a, int a_pitch, const Value* b, int depth, Add add) {
  typedef Value Vector __attribute__((vector_size(32), aligned(sizeof(Value)), may_alias));
  constexpr int kLanes = sizeof(Vector) / sizeof(Value);
  for (int column = 0; column < sums.columns; column += 4)
    for (int row = 0; row < sums.rows; row += 2 * kLanes) {
      const Value *from_a = a + row, *from_b = b + column * depth;
      Vector upper[4] = {}, lower[4] = {};
      for (int k = 0; k < depth; ++k, from_a += a_pitch) {
        const Vector* values = reinterpret_cast<const Vector*>(from_a);
#pragma GCC unroll 4
        for (int next = 0; next < 4; ++next) {
          const Value factor = from_b[next * depth + k];
          upper[next] += values[0] * factor, lower[next] += values[1] * factor;
        }
      }
#pragma GCC unroll 4
      for (int next = 0; next < 4; ++next) {
        u32* cells = sums.cells + (column + next) * sums.pitch + row;
        add(cells, upper[next]), add(cells + kLanes, lower[next]);
      }
    }
}

template <class Add>
void add_in_doubles(const Sums& sums, const Matrix& a, const Matrix& b, Add add) {
  for_each_product(sums, &a.at(sums.first_row, 0), a.k_pitch, &b.at(sums.first_column, 0), a.k, add);
}

// 32 products of bytes stay below 2^24, so floats sum them exactly, at twice the rate.
void add_bytes_in_floats(const Sums& sums, const Matrix& a, const Matrix& b) {
  float x[Matrix::kLargestK * Matrix::kMostRows], y[Matrix::kMostRows * Matrix::kLargestK];
  for (int k = 0; k < a.k; ++k) std::copy_n(&a.at(sums.first_row, k), sums.rows, x + k * sums.rows);
  std::copy_n(&b.at(sums.first_column, 0), sums.columns * b.k, y);
  for_each_product(sums, x, sums.rows, y, a.k, [](u32* cells, const EightFloats& products) {
    *reinterpret_cast<EightWords*>(cells) += EightWords(__builtin_convertvector(products, EightInts));
  });
}

void add_to_f32(u32* cells, const Doubles& products) {
  Floats& sums = *reinterpret_cast<Floats*>(cells);
  sums = __builtin_convertvector(Doubles{sums[0], sums[1], sums[2], sums[3]} + products, Floats);
}

__attribute__((noinline)) void add_to_other(SumType type, u32* cells, const Doubles& products) {
  for (int index = 0; index < 4; ++index) {
    const i64 whole = sign_extend(cells[index], 32) + i64(products[index]);
    cells[index] = type == SumType::kF16 ? kF16.encode(kF16.decode(cells[index]) + products[index])
                                         : std::max<i64>(INT32_MIN, std::min<i64>(whole, INT32_MAX));
  }
}

// Writes the codes of one chunk to every `pitch`th of `values`.
void decode_chunk(const u8* chunk, const OperandLayout& layout, double* values, int pitch) {
  const Format& format = layout.format;
  const float* table = format.table.data();
  if (format.bits == 16) {
#pragma GCC unroll 8
    for (int index = 0; index < 8; ++index) values[index * pitch] = table[load_bytes(chunk + 2 * index, 2)];
  } else if (format.bits == 8) {
#pragma GCC unroll 16
    for (int index = 0; index < 16; ++index) values[index * pitch] = table[chunk[index]];
  } else {
    unsigned __int128 codes;
    memcpy(&codes, chunk, kChunk);
    for (int index = 0, count = layout.codes_in_chunk(); index < count; ++index, codes >>= format.bits)
      values[index * pitch] = format.decode(codes);
  }
}

// The quick way for a register of 16-bit values.
void read_defined_pairs(Matrix& matrix, int first_row, int first_k, const Lanes& words, const float* table) {
  const int row_pitch = matrix.row_pitch, k_pitch = matrix.k_pitch;
  double* values = &matrix.at(first_row, first_k);
  for (int row = 0; row < 8; ++row, values += row_pitch)
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair) {
      const u32 word = words[4 * row + pair];
      values[2 * pair * k_pitch] = table[word & 0xFFFF], values[(2 * pair + 1) * k_pitch] = table[word >> 16];
    }
}

// Calls `act(lane, place)` with the place of each lane's sum number `index`.
template <class Act>
void for_each_sum(const Sums& sums, int first_row, int index, Act act) {
  const int pitch = sums.pitch, first = (8 * (index / 4) + index % 2) * pitch + first_row + 8 * (index / 2 % 2);
  for (int pair = 0; pair < 4; ++pair)
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) act(4 * row + pair, first + 2 * pair * pitch + row);
}

}  // namespace

void Matrix::negate() {
  for (int index = 0; index < rows * k; ++index) values[index] = -values[index];
}

void read_fragments(Matrix& matrix, int first_row, int halves, const Registers& registers, const Slots& slots,
                    const Format& format) {
  const int in_word = 32 / format.bits;
  for (int index = 0; index < 2 * halves; ++index) {
    const int row = first_row + 8 * (index % halves), word = 4 * (index / halves);
    if (in_word == 2 && registers.is_defined(slots[index])) {
      read_defined_pairs(matrix, row, 2 * word, registers[slots[index]], format.table.data());
      continue;
    }
    for (int lane = 0; lane < 32; ++lane)
      matrix.set_word(row + lane / 4, (word + lane % 4) * in_word, registers.get(slots[index], lane), format);
  }
}

Descriptor::Descriptor(u64 bits, const char* name, bool for_tcgen05, bool strict)
    : start((bits & ones(14)) << 4), leading((bits >> 16 & ones(14)) << 4), stride((bits >> 32 & ones(14)) << 4) {
  constexpr u64 kReservedBits = u64(3) << 14 | u64(3) << 30 | u64(0xFF) << 53;
  const auto refuse = [&](const std::string& rule) {
    fail("descriptor", "the descriptor of %s, 0x%016lx, %s", name, bits, rule.c_str());
  };
  const int mode = for_tcgen05 ? bits >> 61 : bits >> 62 << 1;
  if (mode > 1 && mode % 2) refuse(text("has the illegal swizzle mode %d", mode));
  if (for_tcgen05 && (bits >> 46 & 7) != 1) refuse("must have 0b001 in bits 46 to 48");
  if (strict && bits & kReservedBits) refuse("has reserved bits set");
  if (bits >> 49 & (for_tcgen05 ? 15 : 7))
    unsupported("what a base offset or an absolute leading offset does in the descriptor 0x%016lx", bits);
  if (mode) swizzle = mode == 1 ? Swizzle{128, 32} : Swizzle{256u >> mode / 2};
}

u32 Descriptor::mn_major_chunk(u32 k, u32 byte) const {
  const u32 along_mn = swizzle.is_none() ? stride : leading, along_k = swizzle.is_none() ? leading : stride;
  const int width_shift = __builtin_ctz(swizzle.width), depth_shift = 7 - __builtin_ctz(swizzle.atom);
  return swizzle.apply(start + (byte & ones(width_shift)) + (byte >> width_shift) * along_mn +
                       (k & ones(depth_shift)) * swizzle.width + (k >> depth_shift) * along_k);
}

void touch_chunks(Cta& cta, const u32* chunks, int count, const Touch& touch) {
  u32 least = ~0u, greatest = 0;
  for (int index = 0; index < count; ++index)
    least = std::min(least, chunks[index]), greatest = std::max(greatest, chunks[index]);
  cta.check_bounds(least, greatest + kChunk, touch.access.what);
  for (int index = 0; index < count; ++index) cta.history.record(touch, chunks[index], kChunk);
}

void read_matrix(Matrix& matrix, int first_row, int rows, Cta& cta, const Descriptor& descriptor,
                 const OperandLayout& layout, const Touch& touch) {
  // A line is a row, or if the matrix is MN-major a column.
  const bool by_rows = !layout.is_mn_major;
  const int in_chunk = layout.codes_in_chunk(), used_bytes = in_chunk * layout.format.bits / 8;
  const int lines = by_rows ? rows : matrix.k, in_line = (by_rows ? matrix.k : rows) / in_chunk;
  u32 chunks[Matrix::kMostRows * kMmaRowBytes / kChunk], *next = chunks;
  for (int line = 0; line < lines; ++line)
    for (int index = 0; index < in_line; ++index)
      *next++ = by_rows ? descriptor.k_major_chunk(line, index) : descriptor.mn_major_chunk(line, index * kChunk);
  touch_chunks(cta, chunks, next - chunks, touch);
  next = chunks;
  for (int line = 0; line < lines; ++line)
    for (int index = 0; index < in_line; ++index) {
      const int row = first_row + (by_rows ? line : index * in_chunk), k = by_rows ? index * in_chunk : line;
      const u8 *data = cta.shared.data + *next, *tags = cta.shared.tags + *next++;
      decode_chunk(data, layout, &matrix.at(row, k), by_rows ? matrix.k_pitch : matrix.row_pitch);
      if (!(load_bytes(tags, 8) | (used_bytes > 8 ? load_bytes(tags + used_bytes - 8, 8) : 0))) continue;
      const u8 origin = cta.grid.origins.after_read(tags, used_bytes, cta.shared, *touch.access.op);
      for (int byte = 0; byte < used_bytes; ++byte)
        if (tags[byte]) matrix.poison(by_rows ? row : row + 8 * byte / layout.format.bits, origin);
    }
}

SumType sum_type(Word name, bool saturates) {
  if (name == "s32") return saturates ? SumType::kSaturatingS32 : SumType::kS32;
  return name == "f16" ? SumType::kF16 : SumType::kF32;
}

void multiply_add(const Sums& sums, SumType type, const Matrix& a, const Matrix& b) {
  if (type == SumType::kF32) add_in_doubles(sums, a, b, [](u32* to, const Doubles& more) { add_to_f32(to, more); });
  else if (type == SumType::kS32) add_bytes_in_floats(sums, a, b);
  else add_in_doubles(sums, a, b, [type](u32* to, Doubles more) { add_to_other(type, to, more); });

  const u8 *of_rows = a.origins + sums.first_row, *of_columns = b.origins + sums.first_column;
  if (!is_any(of_rows, sums.rows) && !is_any(of_columns, sums.columns)) return;
  for (int column = 0; column < sums.columns; ++column)
    for (int row = 0; row < sums.rows; ++row) {
      u32& tags = sums.tags[column * sums.pitch + row];
      tags = std::max(tags, std::max(of_rows[row], of_columns[column]) * kFourTags);
    }
}

void read_sums(const Sums& sums, int first_row, int position, const Registers& registers, int slot, int bits) {
  u32 *cells = sums.cells, *tags = sums.tags;
  const Lanes& values = registers[slot];
  const u64 mask = ones(bits);
  for (int shift = 0, index = position << (bits == 16); shift < 32; shift += bits, ++index) {
    for_each_sum(sums, first_row, index, [&](int lane, int place) { cells[place] = values[lane] >> shift & mask; });
    if (registers.is_defined(slot)) continue;
    for_each_sum(sums, first_row, index, [&](int lane, int place) {
      const Cell cell = registers.get(slot, lane);
      if (cell.poison >> shift & mask) tags[place] = cell.origin * kFourTags;
    });
  }
}

void write_sums(const Sums& sums, int first_row, int position, Registers& registers, int slot, int bits) {
  const u32 *cells = sums.cells, *tags = sums.tags;
  Lanes& values = registers.overwrite(slot);
  for (int shift = 0, index = position << (bits == 16); shift < 32; shift += bits, ++index) {
    u32 any_tag = 0;
    if (shift) for_each_sum(sums, first_row, index, [&](int lane, int place) { values[lane] |= cells[place] << 16; });
    else for_each_sum(sums, first_row, index, [&](int lane, int place) { values[lane] = cells[place]; });
    for_each_sum(sums, first_row, index, [&](int, int place) { any_tag |= tags[place]; });
    if (!any_tag) continue;
    for_each_sum(sums, first_row, index, [&](int lane, int place) {
      const u64 poison = registers.get(slot, lane).poison | ones(bits) << shift;
      if (tags[place]) registers.set(slot, lane, Cell{values[lane], poison, u8(tags[place])});
    });
  }
}
