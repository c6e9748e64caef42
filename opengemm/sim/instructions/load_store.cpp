// ld, st, and the loads and stores of 8x8 matrices.
#include "load_store.h"

namespace {

Word take_order(Decoder& d) {
  d.skip(kCacheHints), d.skip(kScopes), d.skip("mmio v2 v4 v8");
  return d.take("volatile relaxed acquire release");
}

const Instruction kLoad("ld ldu", [](Decoder& d) {
  const bool is_ordered = !take_order(d).empty();
  const Type type = d.need_type();
  const Space space = take_space(d);
  const Slots targets = d.targets(d.operand(0));
  const Address address = d.address(d.operand(1));
  const int bytes = element_bytes(type), size = bytes * targets.size();
  const u64 sign = u64(type.is_signed) << (8 * bytes - 1), mask = ones(d.width(targets[0]));
  const auto extend = [sign, mask](u64 bits) { return sign ? ((bits ^ sign) - sign) & mask : bits; };
  const Slot base = d.program.slots[address.base];
  const u64 start = base.value + address.offset;
  if (base.kind == Slot::kParameter && i64(address.offset) >= 0 && start + size <= d.program.parameter_bytes)
    return d.runs([=](Group& group) {
      const u8* from = group.warp.grid.launch.parameters + start;
      for (int target : targets)
        group.registers.fill(target, group.active, extend(load_bytes(from, bytes))), from += bytes;
    });
  d.runs([=](Group& group) {
    const Access access = group.warp.access("a load", is_ordered ? Access::kAtomic : Access::kReads);
    const Places places(group, space, address, size, access);
    for (size_t index = 0; index < targets.size(); ++index)
      group.registers.set_each(targets[index], group.active, [&](int lane) {
        const Cell cell = places.load(lane, index * bytes, bytes);
        return Cell{extend(cell.value), extend(cell.poison), cell.origin};
      });
    return is_ordered && observe_flags(group, places, targets);
  });
});

const Instruction kStore("st", [](Decoder& d) {
  const Word order = take_order(d);
  const Type type = d.need_type();
  const Space space = take_space(d);
  const Address address = d.address(d.operand(0));
  const Slots sources = d.data(d.operand(1), type.name);
  const int bytes = element_bytes(type);
  d.runs([=](Group& group) {
    const Access access = group.warp.access("a store", Access::kWrites | (order.empty() ? 0 : Access::kAtomic));
    const Places places(group, space, address, bytes * sources.size(), access);
    for (size_t index = 0; index < sources.size(); ++index)
      for (int lane : Each{group.active})
        places.store(lane, index * bytes, bytes, group.registers.get(sources[index], lane));
    if (!order.empty()) publish_flags(group, places, order == "release");
  });
});

// The quick way for ldmatrix. Returns false, having done nothing, if the matrix has poison.
bool load_defined_matrix(const Places& places, int first_row, bool is_transposed, Registers& registers, int slot) {
  u16 rows[8][8];
  for (int row = 0; row < 8; ++row) {
    if (!places.is_defined(first_row + row, sizeof rows[row])) return false;
    memcpy(rows[row], places.pointer(first_row + row), sizeof rows[row]);
  }
  Lanes& values = registers.overwrite(slot);
  if (is_transposed)
    for (int lane = 0; lane < 32; ++lane)
      values[lane] = rows[lane % 4 * 2][lane / 4] | u64(rows[lane % 4 * 2 + 1][lane / 4]) << 16;
  else
    for (int lane = 0; lane < 32; ++lane) values[lane] = load_bytes(reinterpret_cast<u8*>(rows) + 4 * lane, 4);
  return true;
}

// Lane 8i + r gives the address of row r of matrix i. Lane t holds elements 2(t % 4) and the next of row t / 4.
const Instruction kMoveMatrices("ldmatrix stmatrix", [](Decoder& d) {
  d.need("m8n8"), d.need("b16");
  const int count = d.need("x1 x2 x4")[1] - '0';
  const bool is_transposed = d.took("trans"), stores = d.name == "stmatrix";
  const Space space = space_named(d.take("shared shared::cta"));
  const Address address = d.address(d.operand(!stores));
  const Slots slots = stores ? d.data(d.operand(1)) : d.targets(d.operand(0));
  if (int(slots.size()) != count) d.refuse();
  d.runs_with_full_warp([=](Group& group) {
    const Access access =
        stores ? group.warp.access("an stmatrix", Access::kWrites) : group.warp.access("an ldmatrix", Access::kReads);
    const Places places(group.warp, ones(8 * count), space, address, 16, access, 16);
    for (int matrix = 0; matrix < count; ++matrix) {
      if (!stores && load_defined_matrix(places, 8 * matrix, is_transposed, group.registers, slots[matrix])) continue;
      for (int lane = 0; lane < 32; ++lane) {
        const int slot = slots[matrix], quad = lane / 4, pair = lane % 4;
        const int row = 8 * matrix + (is_transposed ? 2 * pair : quad), start = is_transposed ? 2 * quad : 4 * pair;
        if (stores) {
          const Cell both = group.registers.get(slot, lane);
          places.store(row, start, is_transposed ? 2 : 4, both);
          if (is_transposed) places.store(row + 1, start, 2, both.upper_half());
        } else {
          const Cell first = places.load(row, start, is_transposed ? 2 : 4);
          group.registers.set(slot, lane, is_transposed ? first.below(places.load(row + 1, start, 2)) : first);
        }
      }
    }
  });
});

}  // namespace

void publish_flags(Group& group, const Places& places, bool releases) {
  Warp& warp = group.warp;
  const Clock released = releases ? warp.release(group.active) : warp.at_last_fence;
  if (!released.is_empty())
    for (int lane : Each{group.active}) warp.cluster.flags[places.pointer(lane)].join(released);
  ++warp.grid.progress;
  wake(warp.grid.flag_waits);
}

bool observe_flags(Group& group, const Places& places, const Slots& targets) {
  Warp& warp = group.warp;
  u64 observation = 0;
  for (int lane : Each{group.active}) {
    const auto flag = warp.cluster.flags.find(places.pointer(lane));
    if (flag != warp.cluster.flags.end()) warp.acquire(group.active, flag->second);
    observation = scramble(observation + reinterpret_cast<u64>(places.pointer(lane)));
    for (int target : targets) observation = scramble(observation + group.registers[target][lane]);
  }
  if (group.active != group.lanes || !group.is_spinning(observation)) return false;
  const auto reason = [name = places.memory(first_lane(group.active)).name] {
    return text("a word of %s to change", name);
  };
  warp.grid.flag_waits.emplace_back(group.block(reason))->polls = true;
  return true;
}
