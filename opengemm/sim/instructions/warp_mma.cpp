// mma.sync: one warp multiplies 16 rows of A by 8 of B, over 32 bytes of K, all from registers.
#include "matrices.h"

namespace {

// The scales of one operand: a register, and which of its bytes and of each four lanes count.
struct ScaleOperand {
  int data;
  Slots selectors;
};

// With .block_scale, each row has `count` scales, for equal parts of K.
struct Scaling {
  int count = 0;
  const Format* format = nullptr;
  ScaleOperand of[2];

  // Two lanes of each four hold A's scales, for rows g and g + 8, and one holds B's.
  void apply(Matrix& matrix, int side, const Registers& registers) const {
    const u32 byte = registers[of[side].selectors[0]][0], thread = registers[of[side].selectors[1]][0];
    if (byte > 3 || byte % count || thread >= (side ? 4 : 2))
      fail("descriptor", "the scales of %c have the selectors (%d, %d), for %d scale(s) in each row", "AB"[side], byte,
           thread, count);
    const u64 code_mask = format->kind == Format::kPowerOfTwo ? 0xFF : 0x7F;
    for (int row = 0; row < matrix.rows; ++row) {
      const Cell cell = registers.get(of[side].data, row % 8 * 4 + (side ? thread : 2 * thread + row / 8));
      if (cell.poison >> 8 * byte & ones(8 * count)) matrix.poison(row, cell.origin);
      for (int k = 0; k < matrix.k; ++k)
        matrix.at(row, k) *= format->decode(cell.value >> 8 * (byte + k * count / matrix.k) & code_mask);
    }
  }
};

Scaling scaling_of(Decoder& d) {
  if (!d.took("block_scale")) return {};
  const Word kind = d.need("kind::mxf8f6f4 kind::mxf4 kind::mxf4nvf4");
  const Word vector = d.take("scale_vec::1X scale_vec::2X scale_vec::4X");
  const auto operand = [&](int first) {
    return ScaleOperand{d.data(d.operand(first))[0], d.sources(d.operand(first + 1), "u16")};
  };
  return {vector.empty() ? (kind == "kind::mxf4" ? 2 : 1) : vector[11] - '0',
          &format_named(d.need("ue8m0 ue4m3") == "ue8m0" ? "ue8m0" : "e4m3"),
          {operand(4), operand(6)}};
}

const Instruction kWarpMma("mma.sync", [](Decoder& d) {
  constexpr int kRows = 16, kColumns = 8;
  const Scaling scaling = scaling_of(d);
  const Word inputs = scaling.count == 0 ? "f16 bf16 tf32 s8 u8" : scaling.count == 1 ? "e4m3 e5m2" : "e2m1";
  const int k = d.integer(d.need("m16n8k8 m16n8k16 m16n8k32 m16n8k64").substr(6));
  d.need("row"), d.need("col");
  const Word result = d.need("f32 s32");
  const SumType type = sum_type(result, d.took("satfinite"));
  const Format *a_format = &format_named(d.need(inputs)), *b_format = &format_named(d.need(inputs));
  d.need(result);
  const Slots targets = d.targets(d.operand(0)), a_slots = d.data(d.operand(1)), b_slots = d.data(d.operand(2));
  const Slots earlier = d.data(d.operand(3), result);
  if (k * a_format->bits != 8 * kMmaRowBytes) d.refuse();
  d.op->cost = 12;
  d.runs_with_full_warp([=](Group& group) {
    Registers& registers = group.registers;
    if (group.warp.trace) {
      for (int target : targets) registers.fill(target, kAllLanes, 0);
      return;
    }
    Matrix a(Matrix::kA, kRows, k), b(Matrix::kB, kColumns, k);
    read_fragments(a, 0, 2, registers, a_slots, *a_format);
    read_fragments(b, 0, 1, registers, b_slots, *b_format);
    if (scaling.count) scaling.apply(a, 0, registers), scaling.apply(b, 1, registers);
    u32 cells[kColumns * kRows], tags[kColumns * kRows] = {};
    const Sums sums{cells, tags, kRows, kRows, kColumns};
    for (int index = 0; index < 4; ++index) read_sums(sums, 0, index, registers, earlier[index], 32);
    multiply_add(sums, type, a, b);
    for (int index = 0; index < 4; ++index) write_sums(sums, 0, index, registers, targets[index], 32);
  });
});

}  // namespace
