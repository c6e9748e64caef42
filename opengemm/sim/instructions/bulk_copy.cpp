// Asynchronous copies of plain bytes, and the groups that stores are waited for in.
#include "bulk_copy.h"

namespace {

// One thread's bulk stores.
struct StoreQueue : AsyncQueue {
  using AsyncQueue::AsyncQueue;
  void write(int number) {
    if (const auto store = unwritten.extract(number)) store.mapped()();
  }
  std::map<int, std::function<void()>> unwritten;
};
using StoreQueues = ForEachLane<StoreQueue>;

void write_span(Memory& buffer, const Span& span, const Payload& payload, const std::optional<Reduction>& reduce) {
  u8* to = buffer.data + span.offset;
  const u8* from = &payload.data[span.start];
  if (!reduce) memcpy(to, from, span.size);
  else
    for (u64 at = 0, bytes = reduce->bytes(); at < span.size; at += bytes)
      store_bytes(to + at, bytes, (*reduce)(load_bytes(to + at, bytes), load_bytes(from + at, bytes)));
  if (!buffer.tags) return;
  u8* tags = buffer.tags + span.offset;
  if (!reduce) memset(tags, 0, span.size);
  if (!payload.tags.empty())
    for (u64 at = 0; at < span.size; ++at) tags[at] = std::max(tags[at], payload.tags[span.start + at]);
}

void note_copy(Warp& warp, const Memory& buffer, u64 address, u64 size) {
  if (warp.trace) warp.grid.trace->copy_global(buffer, address - buffer.address(), size, 1);
}

// It changes nothing that a kernel can see, so it may precede griddepcontrol.wait.
const Instruction kBulkPrefetch("cp.async.bulk.prefetch", [](Decoder& d) {
  d.skip("L2 global L2::cache_hint");
  d.runs([source = d.address(d.operand(0)), size_slot = d.source(d.operand(1))](Group& group) {
    for (int lane : Each{group.active}) {
      const u64 address = group.registers.address(source, lane), size = group.registers[size_slot][lane];
      check_alignment(address, kChunk, "the source of a bulk prefetch");
      check_alignment(size, kChunk, "the size of a bulk prefetch");
      if (size) note_copy(group.warp, group.warp.grid.memory.find(address, size, "a bulk prefetch"), address, size);
    }
  });
});

constexpr const char* kBulkCopyName = "a bulk copy";

Payload read_source(Warp& warp, int lane, Space space, u64 address, u64 size, Cta& destination, u32 signal) {
  if (space == Space::kGlobal) {
    const Memory& buffer = global_buffer(warp, only(lane), address, size, kBulkCopyName);
    note_copy(warp, buffer, address, size);
    Payload payload(size);
    payload.take(0, buffer, address - buffer.address(), size, warp);
    return payload;
  }
  // The source of a copy between CTAs is busy until the destination's mbarrier has been seen to complete.
  const Footprint footprint{shared_place(warp, address, space, kBulkCopyName).offset, size};
  const Clock released = warp.release(only(lane));
  Mbarrier& barrier = destination.mbarrier(signal, warp, released);
  Access& access = barrier.completes(warp, kBulkCopyName, Access::kByAsyncProxy);
  access.epoch = barrier.phase + 1;
  warp.cta.visit(access, warp.clock(only(lane)));
  footprint.record(warp.cta, {access, released});
  return footprint.read(warp);
}

const Instruction kBulkCopy("cp.async.bulk cp.reduce.async.bulk", [](Decoder& d) {
  d.skip("L2::cache_hint noftz");
  const Space to = space_named(d.need("shared::* global")), of = space_named(d.need("shared::cta global"));
  const bool stores = to == Space::kGlobal;
  d.need(stores ? "bulk_group" : "mbarrier::complete_tx::bytes");
  std::optional<Reduction> reduction;
  if (d.name_has("reduce") && stores) reduction.emplace(d.need(kReductions), d.need_type());
  const Address target = d.address(d.operand(0)), source = d.address(d.operand(1));
  const Address signal = stores ? target : d.address(d.operand(3));
  const int size_slot = d.source(d.operand(2));
  const int mask = d.took("multicast::cluster") ? d.source(d.operand(4), "b16") : -1;
  d.runs([=, what = kBulkCopyName](Group& group) {
    Warp& warp = group.warp;
    const Registers& registers = group.registers;
    for (int lane : Each{group.active}) {
      const u64 where = registers.address(target, lane), origin = registers.address(source, lane);
      const u64 size = registers[size_slot][lane];
      check_alignment(where, kChunk, "the destination of a bulk copy");
      check_alignment(origin, kChunk, "the source of a bulk copy");
      check_alignment(size, kChunk, "the size of a bulk copy");
      if (size == 0) continue;
      if (stores) {
        Payload payload = read_for_store(group, lane, what, {shared_place(warp, origin, of, what).offset, size});
        Memory& buffer = global_buffer(warp, only(lane), where, size, what);
        note_copy(warp, buffer, where, size);
        store_later(warp, lane, buffer, {{0, where - buffer.address(), size}}, std::move(payload), reduction);
        continue;
      }
      const auto [cta, start] = shared_place(warp, where, to, what);
      const auto [signalled, offset] = shared_place(warp, registers.address(signal, lane), to, "an mbarrier");
      if (mask < 0 && &signalled != &cta)
        fail("barrier", "%s writes to CTA %s, and signals CTA %s", what, cta.name.c_str(), signalled.name.c_str());
      const Payload payload = read_source(warp, lane, of, origin, size, cta, offset);
      std::vector<Destination> destinations;
      for (Cta* one : warp.cluster.ctas_in(mask < 0 ? 1 << cta.rank : registers[mask][lane]))
        destinations.push_back({one, one});
      deliver_to_shared(warp, lane, what, destinations, {start, size}, offset, payload, size);
    }
  });
});

const Instruction kCommitStores("cp.async.bulk.commit_group", [](Decoder& d) {
  d.runs([](Group& group) {
    StoreQueues& queues = group.warp.state<StoreQueues>();
    for (int lane : Each{group.active & queues.in_use}) queues[lane].commit();
  });
});

const Instruction kWaitForStores("cp.async.bulk.wait_group", [](Decoder& d) {
  d.runs([only_reads = d.took("read"), allowed = d.integer(d.operand(0))](Group& group) {
    StoreQueues& queues = group.warp.state<StoreQueues>();
    for (int lane : Each{group.active & queues.in_use}) {
      StoreQueue& queue = queues[lane];
      const int last = queue.last_awaited(allowed);
      group.warp.observe(only(lane), queue.agent, last);
      while (!only_reads && !queue.unwritten.empty() && queue.unwritten.begin()->first <= last)
        queue.write(queue.unwritten.begin()->first);
    }
  });
});

}  // namespace

void Payload::take(u64 start, const Memory& memory, u64 offset, u64 size, Warp& warp) {
  memcpy(&data[start], memory.data + offset, size);
  if (!memory.tags || !is_any(memory.tags + offset, size)) return;
  const u8 origin = warp.grid.origins.after_read(memory.tags + offset, size, memory, *warp.op);
  tags.resize(data.size());
  for (u64 at = 0; at < size; ++at) tags[start + at] = memory.tags[offset + at] ? origin : 0;
}

void Footprint::record(Cta& cta, const Touch& touch) const {
  // A swizzle keeps each chunk within its own 128 bytes.
  const u64 dense = swizzle.is_none() ? size : size / 128 * 128;
  if (dense) {
    cta.check_bounds(start, start + dense, touch.access.what);
    cta.history.record(touch, start, dense);
  }
  for (u64 at = dense; at < size; at += kChunk) {
    const u32 chunk = swizzle.apply(start + at);
    cta.check_bounds(chunk, chunk + kChunk, touch.access.what);
    cta.history.record(touch, chunk, kChunk);
  }
  cta.grid.work += 50 + size / 256;
  if (cta.grid.trace) cta.grid.trace->copy_shared(cta, size);
}

Payload Footprint::read(Warp& warp) const {
  Payload payload(size);
  for (u64 at = 0; at < size; at += kChunk) payload.take(at, warp.cta.shared, swizzle.apply(start + at), kChunk, warp);
  return payload;
}

void Footprint::write(Cta& cta, const Payload& payload) const {
  for (u64 at = 0; at < size; at += kChunk) {
    const u32 chunk = swizzle.apply(start + at);
    memcpy(cta.shared.data + chunk, &payload.data[at], kChunk);
    if (payload.tags.empty()) memset(cta.shared.tags + chunk, 0, kChunk);
    else memcpy(cta.shared.tags + chunk, &payload.tags[at], kChunk);
  }
}

void deliver_to_shared(Warp& warp, int lane, const char* what, const std::vector<Destination>& destinations,
                       const Footprint& footprint, u32 signal, const Payload& payload, u64 counted) {
  const Clock released = warp.release(only(lane));
  for (const auto [cta, signalled] : destinations) {
    Mbarrier& barrier = signalled->mbarrier(signal, warp, released);
    Access& access = barrier.completes(warp, what, Access::kWrites | Access::kByAsyncProxy);
    cta->visit(access, warp.clock(only(lane)));
    footprint.record(*cta, {access, released});
    footprint.write(*cta, payload);
    barrier.deliver_later(warp, counted, released, access);
  }
}

Payload read_for_store(Group& group, int lane, const char* what, const Footprint& footprint) {
  Warp& warp = group.warp;
  Access& access = warp.cluster.log.add(warp.state<StoreQueues>()[lane].issue(warp, what, Access::kByAsyncProxy));
  warp.cta.visit(access, warp.clock(only(lane)));
  const Clock released = warp.release(only(lane));
  Touch touch{access, released};
  if (group.active == only(lane) && warp.grid.is_strict())
    touch.further_check = [&warp](const Access& earlier) {
      if (earlier.warp == &warp && earlier.is(Access::kBySeveralLanes) && earlier.number >= warp.first_unshared_access)
        fail("race", "one lane sends what the others wrote in %s, with no __syncwarp between the two",
             earlier.describe().c_str());
    };
  footprint.record(warp.cta, touch);
  return footprint.read(warp);
}

void store_later(Warp& warp, int lane, Memory& buffer, std::vector<Span> spans, Payload payload,
                 const std::optional<Reduction>& reduction) {
  Origins& origins = warp.grid.origins;
  for (const Span& span : spans) {
    const u8 origin =
        payload.tags.empty() ? 0 : origins.after_read(&payload.tags[span.start], span.size, buffer, *warp.op);
    buffer.admit(span.offset, span.size, origin, origins);
  }
  StoreQueue& queue = warp.state<StoreQueues>()[lane];
  queue.unwritten[queue.issued] = [&buffer, spans = std::move(spans), payload = std::move(payload), reduction] {
    for (const Span& span : spans) write_span(buffer, span, payload, reduction);
  };
  warp.grid.later(warp, [&queue, number = queue.issued] { queue.write(number); });
}
