// The operands of MMAs, and their sums.
#pragma once
#include "bulk_copy.h"

constexpr u32 kMmaRowBytes = 32;  // what every MMA takes along K from each row

// Part of an operand: rows of K values, each row with a poison tag.
struct Matrix {
  static constexpr int kMostRows = 256, kLargestK = 64;
  enum Side { kA, kB };  // A is kept by columns, so that the sums of adjacent rows are computed together

  Matrix(Side side, int row_count, int depth)
      : rows(row_count), k(depth), row_pitch(side == kA ? 1 : k), k_pitch(side == kA ? rows : 1) {
    memset(origins, 0, rows);
  }
  double& at(int row, int index) { return values[row * row_pitch + index * k_pitch]; }
  const double& at(int row, int index) const { return values[row * row_pitch + index * k_pitch]; }
  void poison(int row, u8 origin) { origins[row] = std::max(origins[row], origin); }
  // Unpacks 32 bits of codes into the values from `index` on.
  void set_word(int row, int index, const Cell& word, const Format& format) {
    if (word.poison) poison(row, word.origin);
    for (int shift = 0; shift < 32; shift += format.bits) at(row, index++) = format.decode(word.value >> shift);
  }
  void negate();

  const int rows, k, row_pitch, k_pitch;
  u8 origins[kMostRows];
  alignas(32) double values[kMostRows * kLargestK];
};

// From the registers of a warp, for 8 * `halves` rows from `first_row` on.
// Lane 4g + t has word t of each 16 bytes of row g, and then of row g + 8.
void read_fragments(Matrix& matrix, int first_row, int halves, const Registers& registers, const Slots& slots,
                    const Format& format);

// Where a matrix lies in shared memory.
struct Descriptor {
  Descriptor(u64 bits, const char* name, bool for_tcgen05, bool strict);
  u32 k_major_chunk(u32 row, u32 chunk) const {
    return swizzle.apply(start + row % 8 * swizzle.width + row / 8 * stride +
                         chunk * (swizzle.is_none() ? leading : kChunk));
  }
  u32 mn_major_chunk(u32 k, u32 byte) const;

  u32 start, leading, stride;
  Swizzle swizzle;
};

struct OperandLayout {
  const Format& format;
  bool is_mn_major;
  bool is_dense = false;  // otherwise sub-byte types have 16 codes and then a gap in each chunk

  int codes_in_chunk() const { return format.bits < 8 && !is_dense ? 16 : 8 * kChunk / format.bits; }
  int k() const { return codes_in_chunk() * kMmaRowBytes / kChunk; }
};

// Checks and records the reading of these chunks of shared memory.
void touch_chunks(Cta& cta, const u32* chunks, int count, const Touch& touch);
void read_matrix(Matrix& matrix, int first_row, int rows, Cta& cta, const Descriptor& descriptor,
                 const OperandLayout& layout, const Touch& touch);

enum class SumType { kF32, kF16, kS32, kSaturatingS32 };
SumType sum_type(Word name, bool saturates);

constexpr u32 kFourTags = 0x01010101;

// Part of an accumulator, column by column, in 32-bit cells that each have four poison tags.
struct Sums {
  u32 *cells, *tags;
  int pitch;
  int rows, columns;                    // multiples of 16 and of 4
  int first_row = 0, first_column = 0;  // the rows of A and of B that its first cell belongs to
};

// sums += a @ b.T. Each sum is computed in float64 and rounded once.
void multiply_add(const Sums& sums, SumType type, const Matrix& a, const Matrix& b);

// Between 16 rows of the sums and the register at `position` among a warp's, which holds one sum or two of 16 `bits`.
// The tags must be clear before it is read.
void read_sums(const Sums& sums, int first_row, int position, const Registers& registers, int slot, int bits);
void write_sums(const Sums& sums, int first_row, int position, Registers& registers, int slot, int bits);
