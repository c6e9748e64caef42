// tcgen05.mma and tcgen05.cp. Each takes effect when issued, and owns its memory until a commit after it is seen.
#include "matrices.h"
#include "tensor_memory.h"

namespace {

constexpr int kTensorLanes = TensorMemory::kLanes;

// The types of a kind of MMA, by their codes in an instruction descriptor.
struct MmaKind {
  Word name, inputs[8], results[4];
  bool is_fp4() const { return name.substr(0, 4) == "mxf4"; }
};
constexpr MmaKind kMmaKinds[] = {
    {"f16", {"f16", "bf16"}, {"f16", "f32"}},
    {"tf32", {"", "", "tf32"}, {"", "f32"}},
    {"i8", {"u8", "s8"}, {"", "", "s32"}},
    {"f8f6f4", {"e4m3", "e5m2", "", "e2m3", "e3m2", "e2m1"}, {"f16", "f32"}},
    {"mxf8f6f4", {"e4m3", "e5m2", "", "e2m3", "e3m2", "e2m1"}},
    {"mxf4", {"", "e2m1"}},
    {"mxf4nvf4", {"", "e2m1"}},
};

// An instruction descriptor, decoded. Each pair is of A, and then of B.
struct MmaShape {
  MmaShape(u32 bits, const MmaKind& kind, int ctas, int scales);
  OperandLayout layout(int side) const { return {*formats[side], is_mn_major[side], is_dense}; }

  int m, n;
  SumType result;
  const Format *formats[2], *scale_format;
  bool is_mn_major[2], is_dense, is_negated;
  int scale_ids[2];
};

MmaShape::MmaShape(u32 bits, const MmaKind& kind, int ctas, int scales) : is_dense(kind.is_fp4()) {
  const auto field = [bits](int low, int width = 1) -> int { return bits >> low & ones(width); };
  const auto refuse = [&](const std::string& rule) {
    fail("descriptor", "the instruction descriptor 0x%08x of kind::%s %s", bits, kind.name.data(), rule.c_str());
  };
  const bool is_integer = kind.name == "i8";
  if (field(2) || (is_dense && field(31))) unsupported(field(2) ? "sparse MMAs" : "fp4 MMAs with K = 96");
  if (field(6) || field(31) || (!scales && field(23))) refuse("has reserved bits set");
  if (field(29, 2) && !scales) refuse("has a scale id, and the MMA has no scales");
  m = field(24, 5) << 4, n = field(17, 6) << 3;
  const int step = 8 * ctas * (is_integer && (ctas == 2 || n > 32) ? 2 : 1),
            least_m = scales && ctas == 1 ? 128 : 64 * ctas;
  if (m != least_m && m != 128 * ctas)
    refuse(text("has M = %d; cta_group::%d takes %d", m, ctas, least_m) +
           (least_m < 128 * ctas ? text(" or %d", 128 * ctas) : ""));
  if (n == 0 || n > 256 || n % step) refuse(text("has N = %d, which is not a multiple of %d up to 256", n, step));
  const Word types[] = {kind.inputs[field(7, 3)], kind.inputs[field(10, 3)]};
  if (types[0].empty() || types[1].empty()) refuse(text("has the type codes (%d, %d)", field(7, 3), field(10, 3)));
  const Word sums = scales ? "f32" : kind.results[field(4, 2)];
  if (sums.empty() || (sums == "f16" && (types[0] == "bf16" || types[1] == "bf16")))
    refuse(text("has the result type code %d", field(4, 2)));
  if (kind.name == "f16" && types[0] != types[1]) refuse("mixes f16 with bf16");
  if (is_integer ? field(13, 2) : field(3)) refuse("negates integers, or saturates floats");
  for (int side : {0, 1}) {
    formats[side] = &format_named(types[side]), is_mn_major[side] = field(15 + side);
    if (is_mn_major[side] && formats[side]->bits < 8) refuse(text("makes %s MN-major", types[side].data()));
  }
  if (is_mn_major[1] && formats[1]->bits == 8 && n % (16 * ctas))
    refuse(text("has N = %d; an MN-major 8-bit B needs a multiple of %d", n, 16 * ctas));
  scale_ids[0] = field(29, 2), scale_ids[1] = field(4, 2);
  if (scales && (scale_ids[0] % scales || scale_ids[1] % scales))
    refuse(text("has the scale ids (%d, %d), for %d scale(s) in each row", scale_ids[0], scale_ids[1], scales));
  if (scales && !field(23) && !(kind.name == "mxf4nvf4" && scales == 4)) refuse("must have ue8m0 scales (bit 23)");
  scale_format = &format_named(field(23) ? "ue8m0" : "e4m3");
  result = sum_type(sums, field(3)), is_negated = field(13) != field(14);
}

// One instruction of one thread's pipe, and the accesses that it makes.
struct Issue {
  Issue(Warp& issuer, int lane, const char* what, int cta_count)
      : warp(issuer),
        ctas(pair_of(warp.cta, cta_count)),
        stamp(in_stream(warp.state<Pipes>()[lane].issue(warp, what, Access::kByAsyncProxy))),
        clock(warp.release(only(lane))),
        shared_read{warp.cluster.log.add(stamp), clock},
        read(fenced_touch(warp, stamp, clock)),
        write(fenced_touch(warp, stamp, clock)) {
    write.access.flags |= Access::kWrites;
    for (Cta* cta : ctas) cta->visit(shared_read.access, warp.clock(only(lane)));
  }
  static Access in_stream(Access access) { return access.stream = access.agent, access; }

  Descriptor descriptor(u64 bits, const char* name) const { return {bits, name, true, warp.grid.is_strict()}; }
  u32 column(u32 address, const char* name, u32 alignment = 1) const {
    if (address >> 16) fail("out-of-bounds", "%s must start at lane 0 of tensor memory, not %u", name, address >> 16);
    if (address % alignment && warp.grid.is_strict())
      fail("misaligned", "%s starts at column %u, not a multiple of %u", name, address, alignment);
    return address;
  }

  Warp& warp;
  const std::vector<Cta*> ctas;
  const Access stamp;
  const Clock clock;
  const Touch shared_read, read, write;
};

void read_operand(Matrix& matrix, int first_row, int rows, const Issue& issue, Cta& cta, u64 bits, int side,
                  const MmaShape& shape) {
  const Descriptor descriptor = issue.descriptor(bits, side ? "B" : "A");
  if ((descriptor.swizzle.atom == 32) != (shape.is_mn_major[side] && shape.formats[side] == &kTf32))
    fail("descriptor", "MN-major tf32 needs the swizzle with 32-byte atoms, and nothing else takes it");
  read_matrix(matrix, first_row, rows, cta, descriptor, shape.layout(side), issue.shared_read);
}

// Row m is in lane m, with its 32 bytes across eight columns.
void read_a_from_tensor_memory(Matrix& a, const Issue& issue, Cta& cta, u32 address, const MmaShape& shape) {
  const Format& format = *shape.formats[0];
  if (a.rows != kTensorLanes || format.bits < 8) unsupported("the layout of a 64-row or sub-byte A in tensor memory");
  if (shape.is_mn_major[0]) fail("descriptor", "an A in tensor memory must be K-major");
  TensorMemory& tensor = cta.state<TensorMemory>();
  const u32 column = issue.column(address, "A");
  tensor.record(issue.read, column, 8);
  for (int word = 0; word < 8; ++word)
    for (int row = 0; row < a.rows; ++row) {
      const Cell cell = tensor.memory.load(tensor.offset_of(column + word, row), 4, cta.grid.origins, *issue.warp.op);
      a.set_word(row, word * 32 / format.bits, cell, format);
    }
}

// Row r's scales are in lane r % 32 of each quarter, and column r / 32. Each quarter of D uses its own copy.
void apply_scales(Matrix& matrix, const Issue& issue, Cta& cta, u32 address, int side, int count,
                  const MmaShape& shape) {
  const char* name = side ? "the scales of B" : "the scales of A";
  TensorMemory& tensor = cta.state<TensorMemory>();
  const u32 column = issue.column(address & ones(30), name, 2);  // some kernels repeat the id above
  tensor.record(issue.read, column, (matrix.rows + 31) / 32);
  const Format& format = *shape.scale_format;
  const int block = matrix.k / count;
  const u64 code_mask = format.kind == Format::kPowerOfTwo ? 0xFF : 0x7F;
  for (int row = 0; row < matrix.rows; ++row) {
    const auto copy_in = [&](int quarter) {
      const u32 offset = tensor.offset_of(column + row / 32, 32 * quarter + row % 32) + shape.scale_ids[side];
      const Cell cell = tensor.memory.load(offset, count, cta.grid.origins, *issue.warp.op);
      if (cell.poison) matrix.poison(row, cell.origin);
      return cell;
    };
    const Cell codes = copy_in(side ? 0 : row / 32);
    for (int quarter = 1; side && quarter < 4; ++quarter)
      if (const Cell copy = copy_in(quarter); copy.value != codes.value && !copy.poison && !codes.poison)
        fail("tensor-memory", "%s differ between the four quarters of the lanes", name);
    for (int index = 0; index < count; ++index) {
      const double scale = format.decode(codes.value >> 8 * index & code_mask);
      for (int k = index * block; k < (index + 1) * block; ++k) matrix.at(row, k) *= scale;
    }
  }
}

// Multiplies the sums by `kept`, and names the poison among them.
void keep_sums(const Sums& sums, SumType type, double kept, const Issue& issue, const Memory& memory) {
  for (int column = 0; column < sums.columns; ++column) {
    u32 *cells = sums.cells + column * sums.pitch, *tags = sums.tags + column * sums.pitch;
    if (kept == 0) memset(cells, 0, 4 * sums.rows), memset(tags, 0, 4 * sums.rows);
    const Format& format = type == SumType::kF16 ? kF16 : kF32;
    for (int row = 0; kept != 0 && kept != 1 && row < sums.rows; ++row)
      cells[row] = format.encode(format.decode(cells[row]) * kept);
    if (!is_any(reinterpret_cast<u8*>(tags), 4 * sums.rows)) continue;
    const u8 origin =
        issue.warp.grid.origins.after_read(reinterpret_cast<u8*>(tags), 4 * sums.rows, memory, *issue.warp.op);
    for (int row = 0; row < sums.rows; ++row) tags[row] = tags[row] ? origin * kFourTags : 0;
  }
}

void add_to_accumulator(const Issue& issue, Cta& cta, u32 address, const Matrix& a, const Matrix& b, SumType type,
                        double kept) {
  constexpr int kBand = TensorMemory::kBand;
  TensorMemory& tensor = cta.state<TensorMemory>();
  const bool is_banded = a.rows < kTensorLanes && issue.ctas.size() == 1;
  const u32 first_band = is_banded ? address >> 16 & kBand : 0;
  const u32 column = issue.column(address - (first_band << 16), "the accumulator", 2);
  const auto add_part = [&](u32 lane, int rows, int columns, int first_row, int first_column) {
    tensor.record(issue.write, column, columns, lane, rows);
    const u32 offset = tensor.offset_of(column, lane);
    const Sums sums{reinterpret_cast<u32*>(tensor.memory.data + offset),
                    reinterpret_cast<u32*>(tensor.memory.tags + offset),
                    kTensorLanes,
                    rows,
                    columns,
                    first_row,
                    first_column};
    keep_sums(sums, type, kept, issue, tensor.memory);
    multiply_add(sums, type, a, b);
  };
  if (is_banded)  // 64 rows take every other band of lanes
    for (int band = 0; band < 4; ++band) add_part(2 * kBand * band + first_band, kBand, b.rows, kBand * band, 0);
  else if (a.rows < kTensorLanes)  // in a pair, the second half of N goes to the upper lanes
    for (int half : {0, 1}) add_part(half * a.rows, a.rows, b.rows / 2, 0, half * b.rows / 2);
  else add_part(0, a.rows, b.rows, 0, 0);
  cta.grid.work += 100 + a.rows * b.rows / 200;
}

struct TensorMma {
  explicit TensorMma(Decoder& d);
  void operator()(Group& group) const {
    for (int lane : Each{group.active}) issue_from(group.warp, lane);
  }
  void issue_from(Warp& warp, int lane) const;

  int ctas, scales = 0;  // in each row of an operand
  const MmaKind* kind = nullptr;
  bool a_is_in_shared;
  Address target, a_operand, scale_addresses[2];
  int b_operand, shape_slot, accumulates;
  Slots disabled_lanes;
  double kept;
};

TensorMma::TensorMma(Decoder& d) : ctas(need_cta_group(d)) {
  const Word kind_name = d.need("kind::*").substr(6);
  for (const MmaKind& known : kMmaKinds) kind = known.name == kind_name ? &known : kind;
  if (!kind) d.refuse();
  d.take("collector::a::*");  // a cache of A, which changes no result
  if (d.took("block_scale")) {
    const Word vector = d.take("scale_vec::1X scale_vec::2X scale_vec::4X block16 block32");
    scales =
        vector.substr(0, 1) == "s" ? vector[11] - '0' : (kind->is_fp4() ? 64 : 32) / (vector == "block16" ? 16 : 32);
  }
  a_is_in_shared = d.operand(1)[0] != '[';
  target = d.address(d.operand(0)), a_operand = d.address(d.operand(1));
  b_operand = d.source(d.operand(2), "b64"), shape_slot = d.source(d.operand(3));
  int next = 4;
  for (int side = 0; scales && side < 2; ++side) scale_addresses[side] = d.address(d.operand(next++));
  if (d.operand(next)[0] == '{') disabled_lanes = d.sources(d.operand(next++));
  accumulates = d.source(d.operand(next), "pred");
  kept = 1.0 / (1 << d.integer(d.operand_or(next + 1, "0")));
}

void TensorMma::issue_from(Warp& warp, int lane) const {
  const Registers& registers = *warp.registers;
  for (int slot : disabled_lanes)
    if (registers[slot][lane]) unsupported("tcgen05.mma with disabled output lanes");
  const MmaShape shape(registers[shape_slot][lane], *kind, ctas, scales);
  if (scales && shape.m / ctas != kTensorLanes)
    unsupported("where the scales are for a block-scaled MMA with cta_group::2 and M = 128");
  const Issue issue(warp, lane, "a tcgen05.mma", ctas);
  const int k = shape.layout(0).k(), b_rows = shape.n / ctas;
  if (warp.trace) {
    warp.grid.trace->detail().amount += shape.n * std::max(shape.m, kTensorLanes) / ctas / kTensorLanes;
    for (Cta* cta : issue.ctas)
      warp.grid.trace->copy_shared(*cta, (b_rows + a_is_in_shared * shape.m / ctas) * kMmaRowBytes);
    return;
  }
  Matrix whole_b(Matrix::kB, shape.n, k), scaled_b(Matrix::kB, shape.n, k);
  for (int part = 0; part < ctas; ++part)
    read_operand(whole_b, part * b_rows, b_rows, issue, *issue.ctas[part], registers[b_operand][lane], 1, shape);
  for (Cta* cta : issue.ctas) {
    Matrix a(Matrix::kA, shape.m / ctas, k);
    if (a_is_in_shared) read_operand(a, 0, a.rows, issue, *cta, registers.address(a_operand, lane), 0, shape);
    else read_a_from_tensor_memory(a, issue, *cta, registers.address(a_operand, lane), shape);
    if (scales) {
      memcpy(scaled_b.values, whole_b.values, shape.n * k * sizeof(double));
      memcpy(scaled_b.origins, whole_b.origins, shape.n);
      apply_scales(a, issue, *cta, registers.address(scale_addresses[0], lane), 0, scales, shape);
      apply_scales(scaled_b, issue, *cta, registers.address(scale_addresses[1], lane), 1, scales, shape);
    }
    if (shape.is_negated) a.negate();
    add_to_accumulator(issue, *cta, registers.address(target, lane), a, scales ? scaled_b : whole_b, shape.result,
                       kept * registers[accumulates][lane]);
  }
}

const Instruction kTensorMma("tcgen05.mma", [](Decoder& d) { d.runs(TensorMma(d)); });

const Instruction kCopyToTensorMemory("tcgen05.cp", [](Decoder& d) {
  const int ctas = need_cta_group(d), source = d.source(d.operand(1), "b64");
  const Word shape = d.need("32x128b 128x128b 128x256b");
  const int rows = shape == "32x128b" ? 32 : kTensorLanes, in_row = shape == "128x256b" ? 2 : 1;  // chunks
  if (rows == 32) d.need("warpx4");
  const Address target = d.address(d.operand(0));
  d.op->cost = 50 * ctas;
  d.runs([=](Group& group) {
    Warp& warp = group.warp;
    for (int thread : Each{group.active}) {
      const Issue issue(warp, thread, "a tcgen05.cp", ctas);
      issue.write.access.flags |= Access::kOvertakesReads;  // PTX orders it before later MMAs, not after earlier ones
      const Descriptor descriptor = issue.descriptor(group.registers[source][thread], "the source");
      const u32 column = issue.column(group.registers.address(target, thread), "the target of tcgen05.cp", 4);
      u32 chunks[2 * kTensorLanes];
      for (int index = 0; index < rows * in_row; ++index)
        chunks[index] = descriptor.k_major_chunk(index / in_row, index % in_row);
      for (Cta* cta : issue.ctas) {
        if (warp.trace) {
          warp.grid.trace->copy_shared(*cta, rows * in_row * kChunk);
          continue;
        }
        TensorMemory& tensor = cta->state<TensorMemory>();
        touch_chunks(*cta, chunks, rows * in_row, issue.shared_read);
        tensor.record(issue.write, column, 4 * in_row);
        for (int word = 0; word < 4 * in_row; ++word)
          for (int lane = 0; lane < kTensorLanes; ++lane) {
            const u32 from = chunks[(lane & (rows - 1)) * in_row + word / 4] + 4 * (word % 4);
            const Cell cell = cta->shared.load(from, 4, warp.grid.origins, *warp.op);
            tensor.memory.store(tensor.offset_of(column + word, lane), 4, cell, warp.grid.origins);
          }
      }
    }
  });
});

}  // namespace
