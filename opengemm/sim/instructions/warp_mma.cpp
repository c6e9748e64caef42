// mma.sync: one warp multiplies 16 rows of A by 8 of B, over 32 bytes of K, all from registers.
#include "matrices.h"

namespace {

const Instruction kWarpMma("mma.sync", [](Decoder& d) {
  constexpr int kRows = 16, kColumns = 8;
  constexpr Word kInputs = "f16 bf16 tf32 s8 u8";
  const int k = d.integer(d.need("m16n8k8 m16n8k16 m16n8k32").substr(6));
  d.need("row"), d.need("col");
  const Word result = d.need("f32 s32");
  const SumType type = sum_type(result, d.took("satfinite"));
  const Format *a_format = &format_named(d.need(kInputs)), *b_format = &format_named(d.need(kInputs));
  d.need(result);
  const Slots targets = d.targets(d.operand(0)), a_slots = d.data(d.operand(1)), b_slots = d.data(d.operand(2));
  const Slots earlier = d.data(d.operand(3), result);
  if (k * a_format->bits != 8 * kMmaRowBytes) d.refuse();
  d.op->cost = 12;
  d.runs_with_full_warp([=](Group& group) {
    Registers& registers = group.registers;
    Matrix a(Matrix::kA, kRows, k), b(Matrix::kB, kColumns, k);
    read_fragments(a, 0, 2, registers, a_slots, *a_format);
    read_fragments(b, 0, 1, registers, b_slots, *b_format);
    u32 cells[kColumns * kRows], tags[kColumns * kRows] = {};
    const Sums sums{cells, tags, kRows, kRows, kColumns};
    for (int index = 0; index < 4; ++index) read_sums(sums, 0, index, registers, earlier[index], 32);
    multiply_add(sums, type, a, b);
    for (int index = 0; index < 4; ++index) write_sums(sums, 0, index, registers, targets[index], 32);
  });
});

}  // namespace
