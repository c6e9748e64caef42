// TMA: copies of a box of a tensor, described by a tensor map.
#include "bulk_copy.h"

namespace {

// As tensor_map.py lays it out. Dimensions are innermost first.
struct TensorMap {
  char magic[8];
  u64 driver_flags, address;
  u64 sizes[5], strides[4];  // the strides are in bytes, from the second dimension on
  u16 box[5];
  u8 steps[5], rank, bits, shared_bits, swizzle_width, swizzle_atom, fills_nan;
  u8 is_small;
  char element[10];  // the name of its type, if that has whole bytes

  bool is_padded() const { return bits != shared_bits; }
};
static_assert(sizeof(TensorMap) == 128);
constexpr u64 kLargeTensorFlag = 1 << 21;

TensorMap read_map(Warp& warp, u64 address) {
  check_alignment(address, 64, "a tensor map");
  if (address >> kWindowShift)
    fail("descriptor", "a tensor map is in local or shared memory; is its parameter __grid_constant__?");
  warp.grid.memory.find(address, sizeof(TensorMap), "a tensor map");
  TensorMap map;
  memcpy(&map, reinterpret_cast<const void*>(address), sizeof map);
  if (Word(map.magic, 8) != "opengemm" || map.rank > 5)
    fail("descriptor", "the tensor map was not made by cuTensorMapEncodeTiled");
  if (map.is_small && map.driver_flags & kLargeTensorFlag && warp.grid.is_strict())
    fail("descriptor",
         "the tensor spans under 128 KiB and has gaps, so on Blackwell the driver's map of it can fault. "
         "After cuTensorMapEncodeTiled, clear bit 21 of the map's second 64-bit word");
  return map;
}

// A box as an array of bytes, and the part of it that lies inside the tensor.
class Box {
 public:
  Box(Warp& warp, int lane, const TensorMap& map, const std::vector<i64>& corner, bool stores);
  Footprint footprint(u32 start) const;
  std::vector<Span> rows_inside() const;

  const TensorMap& map;
  u64 size = 1;  // in global memory, without the padding of sub-byte types
  Memory* buffer = nullptr;

 private:
  struct Axis {
    i64 inside = 1;           // how many of its elements. Those of the first axis are bytes
    u64 pitch, global_pitch;  // in the box, and in the tensor
  } axes_[5] = {};
  u64 first_in_box_ = 0, first_address_;
};

Box::Box(Warp& warp, int lane, const TensorMap& tensor, const std::vector<i64>& corner, bool stores)
    : map(tensor), first_address_(tensor.address) {
  const char* what = stores ? "a TMA store" : "a TMA load";
  if (corner.size() != map.rank)
    fail("descriptor", "%s has %zu dimensions, and its map %d", what, corner.size(), map.rank);
  const int unit = map.is_padded() ? 128 : 128 / map.bits;
  if (corner[0] % unit)
    fail("misaligned", "%s starts at element %ld of a row, not a multiple of %d", what, corner[0], unit);
  u64 extent = 1;
  bool is_outside = false;
  for (int axis = 0; axis < map.rank; ++axis) {
    const i64 step = axis ? map.steps[axis] : 1, stride = axis ? map.strides[axis - 1] : 1, bits = axis ? 8 : map.bits;
    const auto steps_over = [step](i64 distance) { return distance > 0 ? (distance + step - 1) / step : 0; };
    const i64 start = corner[axis] * bits / 8, length = steps_over(map.box[axis] * bits / 8);
    // Hopper writes all of a row's last 16 bytes, wherever in them the row ends.
    const i64 end = align(map.sizes[axis] * bits / 8, stores && axis == 0 ? kChunk : 1);
    const i64 low = steps_over(-start), high = std::min(length, steps_over(end - start));
    axes_[axis] = {high - low, size, u64(step * stride)};
    is_outside |= high <= low;
    first_in_box_ += low * size, first_address_ += u64(start + low * step) * stride;
    extent += u64(high - low - 1) * step * stride, size *= length;
  }
  if (is_outside) return;
  buffer = &global_buffer(warp, only(lane), first_address_, extent, what);
  const u64 rows = axes_[1].inside * axes_[2].inside * axes_[3].inside * axes_[4].inside;
  if (warp.trace) warp.grid.trace->copy_global(*buffer, first_address_ - buffer->address(), axes_[0].inside, rows);
}

Footprint Box::footprint(u32 start) const {
  check_alignment(start, 128, "the shared address of a TMA copy");
  const Swizzle swizzle{map.swizzle_width, map.swizzle_atom};
  const u32 row = map.box[0] * map.shared_bits / 8;
  if (!swizzle.is_none() && row != swizzle.width)
    unsupported("the layout of a box whose rows (%u bytes) are narrower than its swizzle", row);
  return {start, size * map.shared_bits / map.bits, swizzle};
}

std::vector<Span> Box::rows_inside() const {
  if (!buffer) return {};
  std::vector<Span> rows{{first_in_box_, first_address_ - buffer->address(), u64(axes_[0].inside)}};
  for (const Axis* axis = axes_ + 1; axis < axes_ + map.rank; ++axis)
    for (size_t index = 0, count = rows.size() * (axis->inside - 1); index < count; ++index)
      rows.push_back({rows[index].start + axis->pitch, rows[index].offset + axis->global_pitch, rows[index].size});
  return rows;
}

// Each 16 elements of 4 or 6 bits take 16 bytes of shared memory.
Payload padded(Warp& warp, const Payload& packed, int bits) {
  const size_t used = 2 * bits, chunks = packed.data.size() / used;
  Payload spread(chunks * kChunk);
  memset(spread.data.data(), kGarbage, spread.data.size());
  const u8 origin = warp.grid.origins.add(text("the unused bytes that a 16U%d_ALIGN16B load leaves in each 16", bits));
  spread.tags.assign(spread.data.size(), origin);
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    memcpy(&spread.data[chunk * kChunk], &packed.data[chunk * used], used);
    if (packed.tags.empty()) memset(&spread.tags[chunk * kChunk], 0, used);
    else memcpy(&spread.tags[chunk * kChunk], &packed.tags[chunk * used], used);
  }
  return spread;
}

// What a load leaves in shared memory, before swizzling.
Payload read_box(Warp& warp, const Box& box) {
  constexpr u16 kNanOfEveryType = 0x7FF7;
  Payload payload(box.size);
  if (box.map.fills_nan)
    for (u64 at = 0; at < box.size; at += 2) store_bytes(&payload.data[at], 2, kNanOfEveryType);
  const bool rounds = box.map.element == kTf32.name;
  for (const Span& row : box.rows_inside()) {
    payload.take(row.start, *box.buffer, row.offset, row.size, warp);
    if (rounds)
      for (u64 at = row.start; at < row.start + row.size; at += 4)
        store_bytes(&payload.data[at], 4, kTf32.encode(as_f32(load_bytes(&payload.data[at], 4))));
  }
  if (box.map.is_padded()) return padded(warp, payload, box.map.bits);
  return payload;
}

void store_box(Group& group, int lane, const Box& box, u32 start, const std::vector<i64>& corner, Word operation) {
  for (i64 coordinate : corner)
    if (coordinate < 0)
      fail("illegal-instruction", "a TMA store cannot start at negative coordinates, such as %ld", coordinate);
  if (box.map.is_padded() && box.map.bits == 4) fail("descriptor", "a tensor map of 16U4_ALIGN16B is for loads only");
  if (box.map.is_padded()) unsupported("TMA stores of 16U6_ALIGN16B");
  Payload payload = read_for_store(group, lane, "a TMA store", box.footprint(start));
  std::optional<Reduction> reduction;
  if (!operation.empty() && box.map.bits < 8) fail("descriptor", "a packed type cannot be reduced");
  if (!operation.empty()) reduction.emplace(operation, Type(box.map.element));
  if (box.buffer) store_later(group.warp, lane, *box.buffer, box.rows_inside(), std::move(payload), reduction);
}

// With a multicast `mask`, or with -1.
std::vector<Destination> destinations_of(Cta& cta, Cta& signalled, i64 mask, bool in_pairs) {
  if (mask < 0 && (signalled.rank | in_pairs) != (cta.rank | in_pairs))
    fail("barrier", "a TMA load into CTA %s cannot signal an mbarrier of CTA %s", cta.name.c_str(),
         signalled.name.c_str());
  if (mask < 0) return {{&cta, &signalled}};
  std::vector<Destination> destinations;
  for (Cta* one : cta.cluster.ctas_in(mask))
    destinations.push_back({one, in_pairs ? &cta.cluster.cta((one->rank & ~1) | (signalled.rank & 1)) : one});
  return destinations;
}

std::vector<i64> corner_at(const Registers& registers, const Slots& slots, int lane) {
  std::vector<i64> corner;
  for (int slot : slots) corner.push_back(sign_extend(registers[slot][lane], 32));
  return corner;
}

// Only its time matters.
const Instruction kTensorPrefetch("cp.async.bulk.prefetch.tensor", [](Decoder& d) {
  d.does_nothing();
  const std::vector<Word> tensor = d.elements(d.operand(0));
  d.runs([map_address = d.address(tensor.front()), corner_slots = d.sources(tensor.back())](Group& group) {
    for (int lane : Each{group.warp.trace ? group.active : 0}) {
      const TensorMap map = read_map(group.warp, group.registers.address(map_address, lane));
      const Box traced(group.warp, lane, map, corner_at(group.registers, corner_slots, lane), false);
    }
  });
});

const Instruction kTensorCopy("cp.async.bulk.tensor cp.reduce.async.bulk.tensor", [](Decoder& d) {
  d.skip("L2::cache_hint tile"), d.need("1d 2d 3d 4d 5d");
  const Space to = space_named(d.need("shared::* global"));
  const bool stores = to == Space::kGlobal;
  d.need(stores ? "shared::cta" : "global"), d.need(stores ? "bulk_group" : "mbarrier::complete_tx::bytes");
  const std::vector<Word> tensor = d.elements(d.operand(!stores));
  const Address map_address = d.address(tensor.front()), shared = d.address(d.operand(stores));
  const Address signal = stores ? shared : d.address(d.operand(2));
  const Slots corner_slots = d.sources(tensor.back());
  const int mask = d.took("multicast::cluster") ? d.source(d.operand(3), "b16") : -1;
  const bool in_pairs = d.take("cta_group::*") == "cta_group::2";
  const Word operation = d.name_has("reduce") ? d.need(kReductions) : "";
  d.runs([=, what = stores ? "a TMA store" : "a TMA load"](Group& group) {
    Warp& warp = group.warp;
    const Registers& registers = group.registers;
    for (int lane : Each{group.active}) {
      const std::vector<i64> corner = corner_at(registers, corner_slots, lane);
      const TensorMap map = read_map(warp, registers.address(map_address, lane));
      const Box box(warp, lane, map, corner, stores);
      const auto [cta, start] =
          shared_place(warp, registers.address(shared, lane), stores ? Space::kSharedCta : to, what);
      if (stores) {
        store_box(group, lane, box, start, corner, operation);
        continue;
      }
      const auto [signalled, offset] = shared_place(warp, registers.address(signal, lane), to, "an mbarrier");
      const auto destinations = destinations_of(cta, signalled, mask < 0 ? -1 : registers[mask][lane], in_pairs);
      const Footprint footprint = box.footprint(start);
      cta.check_bounds(start, start + footprint.size, what);
      deliver_to_shared(warp, lane, what, destinations, footprint, offset, read_box(warp, box), box.size);
    }
  });
});

}  // namespace
