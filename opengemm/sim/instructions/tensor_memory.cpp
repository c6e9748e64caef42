// Allocation, tcgen05.ld and .st, and the fences and commits that order tcgen05 work.
#include "tensor_memory.h"

#include <bitset>

namespace {

using ColumnSet = std::bitset<TensorMemory::kColumns>;

ColumnSet column_range(u32 start, u32 count) { return ~ColumnSet() >> (TensorMemory::kColumns - count) << start; }

// Which columns of one SM, or of a pair, are taken by any of its CTAs.
struct Columns {
  ColumnSet taken;
  Waits waits;
};

struct ColumnsOfSms {
  explicit ColumnsOfSms(Grid&) {}
  std::map<std::pair<i64, u32>, Columns> by_place;
};

Columns& columns_of(Cta& cta, int size) {
  return cta.grid.state<ColumnsOfSms>().by_place[{cta.cluster.site, cta.rank / size}];
}

// One warp's tcgen05.ld, or its tcgen05.st. The first agent is of those waited for, and the next of those then fenced.
struct TransferQueue : AsyncQueue {
  explicit TransferQueue(Warp& warp) : AsyncQueue(warp) { warp.cluster.new_agent(); }
};

struct Transfers {
  explicit Transfers(Warp& warp) : loads(warp), stores(warp) {}
  TransferQueue loads, stores;
  Clock at_last_fence;  // what it knew at tcgen05.fence::after_thread_sync
};

constexpr char kTensorLoadName[] = "a tcgen05.ld", kTensorStoreName[] = "a tcgen05.st";

// The groups that do this together, or none yet. Hardware may make either CTA wait for the other, so here both do.
std::vector<Group*> with_peer(Group& group, int size, const std::string& request) {
  if (size == 1) return {&group};
  Cta &cta = group.warp.cta, &peer = *pair_of(cta, 2)[~cta.rank & 1];
  TensorMemory &ours = cta.state<TensorMemory>(), &theirs = peer.state<TensorMemory>();
  if (!theirs.waiting_for_peer) {
    ours.waiting_for_peer = &group, ours.request = request;
    group.block(
        [&peer, request] { return text("a warp of CTA %s to run %s too", peer.name.c_str(), request.c_str()); });
    return {};
  }
  if (theirs.request != request)
    fail("tensor-memory", "the CTAs of a pair disagree: %s here, and %s in the other", request.c_str(),
         theirs.request.c_str());
  return {&group, theirs.waiting_for_peer};
}

void release_peer(const std::vector<Group*>& groups) {
  if (groups.size() == 1) return;
  groups[1]->warp.cta.state<TensorMemory>().waiting_for_peer = nullptr;
  groups[1]->wait->end();
}

const Instruction kAllocate("tcgen05.alloc", [](Decoder& d) {
  const int size = need_cta_group(d), count_slot = d.source(d.operand(1));
  const Space space = space_named(d.take("shared::cta"));
  const Address address = d.address(d.operand(0));
  d.skip("b32");
  d.op->cost = 200;
  d.runs_with_full_warp([=](Group& group) {
    Cta& cta = group.warp.cta;
    const u32 count = group.uniform(count_slot, "the column count"), allowed = cta.state<TensorMemory>().may_allocate;
    if (count < 32 || count > TensorMemory::kColumns || count & (count - 1))
      fail("tensor-memory", "the column count must be 32, 64, 128, 256 or 512, not %u", count);
    if (count > allowed)
      fail("tensor-memory", "%u columns cannot be allocated after %s", count,
           allowed ? text("an allocation of %u", allowed).c_str() : "tcgen05.relinquish_alloc_permit");
    const std::vector<Group*> groups = with_peer(group, size, text("tcgen05.alloc of %u columns", count));
    if (groups.empty()) return true;
    Columns& columns = columns_of(cta, size);
    u32 start = 0;
    while ((columns.taken & column_range(start, count)).any()) start += count;
    if (start == TensorMemory::kColumns) {
      const auto reason = [count] { return text("%u free columns of tensor memory", count); };
      columns.waits.push_back(group.block(reason, Then::kRetry));
      return true;
    }
    columns.taken |= column_range(start, count);
    for (Group* one : groups) {
      one->warp.cta.state<TensorMemory>().allocate(start, count, one->warp);
      const Places places(*one, space, address, 4, one->warp.access("tcgen05.alloc", Access::kWrites));
      for (int lane = 0; lane < 32; ++lane) places.store(lane, 0, 4, {start});
    }
    release_peer(groups);
    return false;
  });
});

const Instruction kFree("tcgen05.dealloc", [](Decoder& d) {
  const int size = need_cta_group(d), address = d.source(d.operand(0)), count_slot = d.source(d.operand(1));
  d.skip("b32");
  d.runs_with_full_warp([=](Group& group) {
    Warp& warp = group.warp;
    const u32 start = group.uniform(address, "the address"), count = group.uniform(count_slot, "the column count");
    if (!warp.cta.state<TensorMemory>().has_allocation(start, count))
      fail("tensor-memory", "the CTA has no allocation of %u columns at 0x%x to free", count, start);
    // As atomics, a pair's two do not race.
    Access& access = warp.cluster.log.add(warp.access("tcgen05.dealloc", Access::kWrites | Access::kAtomic));
    for (Cta* cta : pair_of(warp.cta, size))
      cta->state<TensorMemory>().record({access, warp.clock(kAllLanes)}, start, count);
    const std::vector<Group*> groups =
        with_peer(group, size, text("tcgen05.dealloc of %u columns at %u", count, start));
    if (groups.empty()) return true;
    for (Group* one : groups) one->warp.cta.state<TensorMemory>().free(start, count);
    Columns& columns = columns_of(warp.cta, size);
    columns.taken &= ~column_range(start, count);
    wake(columns.waits);
    release_peer(groups);
    return false;
  });
});

const Instruction kRelinquish("tcgen05.relinquish_alloc_permit", [](Decoder& d) {
  need_cta_group(d);
  d.runs_with_full_warp([](Group& group) { group.warp.cta.state<TensorMemory>().may_allocate = 0; });
});

// The lane and the column of the cell of thread t's register i.
std::pair<u32, u32> cell_of(Word shape, u32 t, u32 i) {
  if (shape == "32x32b") return {t, i};
  if (shape == "16x64b") return {t / 4 + 8 * (t % 2), 2 * i + t / 2 % 2};
  if (shape == "16x128b") return {t / 4 + 8 * (i % 2), 4 * (i / 2) + t % 4};
  if (shape == "16x256b") return {t / 4 + 8 * (i / 2 % 2), 8 * (i / 4) + 2 * (t % 4) + i % 2};
  return {t % 16, i};
}

struct Transfer {
  explicit Transfer(Decoder& d);
  void operator()(Group& group) const;

  bool stores, packs;  // packing takes the low halves of two cells
  Address address;
  Slots slots;
  u32 height;
  std::vector<u32> offsets;  // of the first cell of each register, for each thread
  std::map<u32, u32> runs;   // the length of each run of columns, by its first
};

Transfer::Transfer(Decoder& d) : stores(d.name == "tcgen05.st"), packs(d.took("pack::16b unpack::16b")) {
  d.skip("b32"), d.need("x*");
  const Word shape = d.need("32x32b 16x64b 16x128b 16x256b 16x32bx2");
  address = d.address(d.operand(!stores));
  slots = stores ? d.data(d.operand(-1)) : d.targets(d.operand(0));
  height = shape == "32x32b" ? 32 : 16;
  const u32 second_half = shape == "16x32bx2" ? d.integer(d.operand(stores ? 1 : 2)) : 0;
  std::set<u32> used;
  for (u32 index = 0; index < slots.size(); ++index)
    for (u32 thread = 0; thread < 32; ++thread) {
      const auto [lane, place] = cell_of(shape, thread, index);
      const u32 column = (place << packs) + thread / 16 * second_half;
      offsets.push_back(TensorMemory::offset_of(column, lane));
      used.insert({column, column + packs});
    }
  for (u32 column : used) ++(used.count(column - 1) ? runs.rbegin()->second : runs[column]);
  d.op->cost = 40 + slots.size();
}

void Transfer::operator()(Group& group) const {
  Warp& warp = group.warp;
  Origins& origins = warp.grid.origins;
  const bool strict = warp.grid.is_strict();
  const u32 start = group.uniform(address.base, "the address") + address.offset, column = start & 0xFFFF;
  const u32 lane = strict ? start >> 16 : (start >> 16) % TensorMemory::kLanes, quarter = 32 * (warp.index % 4);
  if (lane % TensorMemory::kBand || lane < quarter || lane + height > quarter + 32)
    fail("out-of-bounds", "warp %d can reach lanes %u to %u of tensor memory, not %u to %u", warp.index, quarter,
         quarter + 31, lane, lane + height - 1);
  TensorMemory& tensor = warp.cta.state<TensorMemory>();
  Transfers& transfers = warp.state<Transfers>();
  TransferQueue &loads = transfers.loads, &queue = stores ? transfers.stores : loads;
  Access access = queue.issue(warp, stores ? kTensorStoreName : kTensorLoadName, Access::kByAsyncProxy | stores);
  access.stream = queue.agent;
  Clock clock = warp.clock(kAllLanes);
  if (stores) clock.advance(loads.agent, loads.issued);  // what it stores comes from its loads, or else they are dead
  clock.advance(warp.agent, warp.epoch);
  const Touch touch = fenced_touch(warp, access, clock);
  for (const auto& [first, count] : runs) tensor.record(touch, column + first, count, lane, height);
  const u32* offset = offsets.data();
  for (int slot : slots)
    for (int thread = 0; thread < 32; ++thread) {
      const u32 first = TensorMemory::offset_of(column, lane) + *offset++,
                second = first + TensorMemory::offset_of(1, 0);
      if (stores) {
        const Cell cell = group.registers.get(slot, thread);
        tensor.memory.store(first, packs ? 2 : 4, cell, origins);
        if (packs) tensor.memory.store(second, 2, cell.upper_half(), origins);
      } else {
        const Cell cell = tensor.memory.load(first, packs ? 2 : 4, origins, *warp.op);
        group.registers.set(slot, thread, packs ? cell.below(tensor.memory.load(second, 2, origins, *warp.op)) : cell);
      }
    }
  // CUTLASS counts on the use of the registers instead of a wait::ld.
  if (!stores && !strict) warp.observe(kAllLanes, loads.agent, loads.issued);
}

const Instruction kTransfer("tcgen05.ld tcgen05.st", [](Decoder& d) { d.runs_with_full_warp(Transfer(d)); });

const Instruction kWaitForTransfers("tcgen05.wait::ld tcgen05.wait::st", [](Decoder& d) {
  d.runs_with_full_warp([stores = d.name_has("::st")](Group& group) {
    Transfers& transfers = group.warp.state<Transfers>();
    const TransferQueue& queue = stores ? transfers.stores : transfers.loads;
    group.warp.observe(kAllLanes, queue.agent, queue.issued);
  });
});

const Instruction kFenceBefore("tcgen05.fence::before_thread_sync", [](Decoder& d) {
  d.runs([](Group& group) {
    Transfers& transfers = group.warp.state<Transfers>();
    for (const TransferQueue* queue : {&transfers.loads, &transfers.stores})
      group.warp.observe(group.active, queue->agent + 1, queue->issued);
  });
});

const Instruction kFenceAfter("tcgen05.fence::after_thread_sync", [](Decoder& d) {
  d.runs([](Group& group) { group.warp.state<Transfers>().at_last_fence.join(group.warp.clock(group.active)); });
});

const Instruction kCommit("tcgen05.commit", [](Decoder& d) {
  need_cta_group(d), d.need("mbarrier::arrive::one"), d.need("b64");
  const Space space = space_named(d.take("shared::cluster"));
  const Address address = d.address(d.operand(0));
  const int mask = d.took("multicast::cluster") ? d.source(d.operand(1), "b16") : -1;
  d.op->cost = 20;
  d.runs([=, what = "a tcgen05.commit"](Group& group) {
    Warp& warp = group.warp;
    for (int lane : Each{group.active}) {
      Pipe& pipe = warp.state<Pipes>()[lane];
      const Access& access = warp.cluster.log.add(pipe.issue(warp, what, Access::kAsynchronous));
      Clock released = warp.release(only(lane));
      released.advance(pipe.agent, pipe.issued);
      const auto [named, offset] = shared_place(warp, group.registers.address(address, lane), space, "tcgen05.commit");
      for (Cta* cta : warp.cluster.ctas_in(mask < 0 ? 1 << named.rank : group.registers[mask][lane])) {
        Mbarrier& barrier = cta->mbarrier(offset, warp, warp.clock(only(lane)));
        cta->visit(access, warp.clock(only(lane)));
        const auto arrive = [&barrier, released, what] {
          barrier.cta.check_running(what);
          barrier.arrive(1, released);
        };
        warp.grid.later(warp, arrive, &pipe.last_due);
      }
    }
  });
});

}  // namespace

TensorMemory::TensorMemory(Cta& cta)
    : memory("tensor memory", offset_of(kColumns, 0)),
      cta_(cta),
      history_(memory.name, memory.size, __builtin_ctz(offset_of(0, kBand)), cta.cluster.log, cta.grid.is_strict()) {
  if (cta.grid.trace) memset(memory.data, 0, memory.size), memset(memory.tags, 0, memory.size);  // no MMA will write it
  cta.check_at_exit = [this] {
    for (const auto& [start, held] : allocations_) {
      Fault fault{"tensor-memory", text("the CTA exits without freeing the %u columns allocated here", held.count)};
      throw fault.blame(*held.warp, *held.op);
    }
  };
}

void TensorMemory::record(const Touch& touch, u32 column, u32 count, u32 first_lane, u32 lanes) {
  u32 covered = column;
  for (const auto& [start, held] : allocations_)
    if (start <= covered) covered = std::max(covered, start + held.count);
  if (covered < column + count) {
    std::string list;
    for (const auto& [start, held] : allocations_) list += text(", %u to %u", start, start + held.count - 1);
    fail("out-of-bounds", "%s touches columns %u to %u of tensor memory, and CTA %s has allocated %s",
         touch.access.what, column, column + count - 1, cta_.name.c_str(), list.empty() ? "none" : list.c_str() + 2);
  }
  if (lanes == kLanes) return history_.record(touch, offset_of(column, 0), offset_of(count, 0));
  for (u32 one = column; one < column + count; ++one)
    history_.record(touch, offset_of(one, first_lane), offset_of(0, lanes));
}

void TensorMemory::allocate(u32 start, u32 count, const Warp& warp) {
  allocations_[start] = {count, &warp, warp.op};
  may_allocate = count;
}

bool TensorMemory::has_allocation(u32 start, u32 count) const {
  return allocations_.count(start) && allocations_.at(start).count == count;
}

void TensorMemory::free(u32 start, u32 count) {
  allocations_.erase(start);
  memset(memory.tags + offset_of(start, 0), cta_.grid.origins.add("tensor memory that was freed"), offset_of(count, 0));
}

Touch fenced_touch(Warp& warp, const Access& access, const Clock& clock) {
  Touch touch{warp.cluster.log.add(access), clock};
  if (!warp.grid.is_strict()) return touch;
  touch.further_check = [&warp, &clock](const Access& earlier) {
    const bool is_transfer = earlier.what == &kTensorLoadName[0] || earlier.what == &kTensorStoreName[0];
    if (!earlier.is(Access::kAsynchronous) || (is_transfer && earlier.warp == &warp)) return;
    const bool lacks_first = is_transfer && !clock.knows(earlier.agent + 1, earlier.epoch);
    if (lacks_first || !earlier.precedes(warp.state<Transfers>().at_last_fence))
      fail("missing-fence", "this shares tensor memory with %s, and no tcgen05.fence::%s", earlier.describe().c_str(),
           lacks_first ? "before_thread_sync follows it" : "after_thread_sync follows the wait for it");
  };
  return touch;
}

int need_cta_group(Decoder& d) { return d.need("cta_group::1 cta_group::2").back() - '0'; }

std::vector<Cta*> pair_of(Cta& cta, int size) {
  if (size == 1) return {&cta};
  const size_t ctas = cta.cluster.ctas.size();
  if (ctas % 2) fail("launch", "cta_group::2 needs clusters of an even size, not %zu", ctas);
  return cta.cluster.ctas_in(3 << (cta.rank & ~1));
}
