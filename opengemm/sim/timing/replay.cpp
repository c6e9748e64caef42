#include "replay.h"

#include "schedule.h"

namespace {

constexpr int kSchedulers = 4, kWarpMmaColumns = 8;
constexpr double kPassBytes = 128, kMmaBytes = 32;  // of shared memory in a cycle, and of each row of an MMA's operands
constexpr double kStoreBacklog = 400;  // cycles that stores may fall behind before their warp waits; a guess
constexpr double kShortestInterval = 16;

}  // namespace

Replay::Replay(const Trace& trace, const Rates& rates, const Conditions& conditions)
    : trace_(trace),
      rates_(rates),
      conditions_(conditions),
      ctas_(volume(trace.launch.cluster)),
      warps_(trace.clusters[0].warps.size() / ctas_),
      memory_(rates, conditions, trace),
      schedulers_(ctas_ * kSchedulers),
      orders_(trace.code.blocks.size()),
      playing_(std::min<size_t>(trace.launch.clusters_per_site, trace.clusters.size())),
      seat_ends_(playing_.size()),
      stalls_(warps_ * trace.code.ops.size()),
      lifetimes_(warps_) {
  for (const ClusterTrace& cluster : trace.clusters) unstarted_.push_back(&cluster);
  std::sort(unstarted_.begin(), unstarted_.end(), [](auto a, auto b) { return a->index > b->index; });
  for (int count : trace.contributions) signals_.push_back({count});
  for (int seat = 0; seat < int(playing_.size()); ++seat)
    for (int cta = 0; cta < ctas_; ++cta)
      for (int warp = 0; warp < warps_; ++warp) {
        Scheduler* scheduler = &schedulers_[cta * kSchedulers + (seat * warps_ + warp) % kSchedulers];
        players_.push_back({seat, cta, warp, scheduler, std::vector<Value>(trace.code.slots)});
      }
}

Timing Replay::run() {
  // A dependent launch has filled its seats while the previous kernel was ending.
  for (size_t seat = 0; seat < playing_.size(); ++seat) {
    if (trace_.launch.overlaps) launcher_ = {};
    start_cluster(seat, conditions_.first_start);
  }
  while (!turns_.empty()) {
    Player& player = *turns_.top().second;
    turns_.pop();
    play(player);
  }
  if (std::any_of(playing_.begin(), playing_.end(), [](int warps) { return warps; }))
    unsupported("how to time this kernel, in which a warp's lanes wait for different things at once");
  const MemorySystem::Port& port = memory_.ports[0];
  Timing timing{end_,
                products_,
                0,
                memory_.dram.busy,
                std::max({memory_.l2_reads.busy, memory_.l2_writes.busy, port.in.busy, port.out.busy}),
                port.shared.busy};
  for (const Scheduler* one = &schedulers_[0]; one < &schedulers_[0] + kSchedulers; ++one) {
    timing.tensor += one->pipelines[kTensorPipe].busy / kSchedulers;
    timing.issue = std::max(timing.issue, one->issue.busy);
    for (Pipeline pipeline : {kFloatPipe, kLogicPipe, kSpecialPipe, kDoublePipe})
      timing.issue = std::max(timing.issue, one->pipelines[pipeline].busy);
  }
  timing.stalls = stalls_.data(), timing.lifetimes = lifetimes_.data();
  timing.intervals = intervals_.data(), timing.interval_count = intervals_.size();
  return timing;
}

void Replay::start_cluster(int seat, double now) {
  const double start =
      launcher_.take(now, trace_.launch.overlaps ? rates_.dependent_cta_interval : rates_.cta_interval);
  playing_[seat] = ctas_ * warps_;
  for (int place = 0; place < ctas_ * warps_; ++place) {
    Player& player = players_[seat * ctas_ * warps_ + place];
    player = {
        seat,  player.cta, player.index, player.scheduler, std::move(player.values), &unstarted_.back()->warps[place],
        start, start};
    turns_.emplace(start, &player);
  }
  unstarted_.pop_back();
}

void Replay::finish(Player& player) {
  double& seat_end = seat_ends_[player.seat];
  seat_end = std::max(seat_end, player.now), end_ = std::max(end_, player.now);
  if (player.cta == 0) lifetimes_[player.index] += player.now - player.began;
  if (!--playing_[player.seat] && !unstarted_.empty()) start_cluster(player.seat, seat_end + rates_.cta_start);
}

// Until another warp's turn comes, or this one has to wait for another.
void Replay::play(Player& player) {
  const std::vector<int>& blocks = player.trace->blocks;
  for (; player.block < blocks.size(); player.position = 0) {
    const Block& block = trace_.code.blocks[blocks[player.block]];
    std::vector<int>& order = orders_[blocks[player.block]];
    if (order.empty()) order = schedule(trace_.code, block, rates_);
    for (; player.position < order.size(); ++player.position)
      if (!step(player, order[player.position])) return;
    player.first_detail += block.details;
    const bool jumps = ++player.block < blocks.size() && blocks[player.block] != blocks[player.block - 1] + 1;
    if (jumps && trace_.code.ops[block.end - 1].kind == Kind::kBranch) player.now += rates_.branch;
  }
  finish(player);
}

bool Replay::step(Player& player, int pc) {
  static const Detail kNoDetail{true};
  const Coded& op = trace_.code.ops[pc];
  Value latest;
  for (int slot : op.sources)
    if (player.values[slot].ready > latest.ready) latest = player.values[slot];
  if (op.kind == Kind::kFree) {
    for (int slot : op.targets) player.values[slot] = latest;
    return true;
  }
  const Detail& detail = op.detail < 0 ? kNoDetail : player.trace->details[player.first_detail + op.detail];
  if (!player.has_issued) {
    stall(player, latest.cause, latest.ready);
    const double let_go = mmas_let_go(player, op);
    const bool waits = let_go >= player.now + 1;  // and by then, arithmetic may have put that off again
    if (waits) stall(player, pc, let_go);
    if (waits || (!turns_.empty() && player.now > turns_.top().first))
      return turns_.emplace(player.now, &player), false;
    Scheduler& scheduler = *player.scheduler;
    const bool is_beside = op.contends && player.now - scheduler.stolen < scheduler.wgmmas_end;
    const double cycles = op.count * (1 + is_beside * rates_.beside_mma);
    scheduler.stolen += is_beside * op.count * rates_.mma_delay;
    player.now = scheduler.issue.take(player.now, cycles);
    if (detail.has_run) {
      const bool is_slow = op.kind == Kind::kWarpMma || op.kind > Kind::kBranch;
      const Value result{op.kind < Kind::kFree ? compute(player, op) : perform(player, pc, detail), is_slow ? pc : -1};
      for (int slot : op.targets) player.values[slot] = result;
      if (is_slow && player.cta == 0) ++stalls_[player.index * trace_.code.ops.size() + pc].runs;
    }
    player.now += cycles;
  }
  if (detail.awaited == kNoSignal) return true;
  Signal& awaited = signals_[detail.awaited];
  if ((player.has_issued = awaited.missing)) return awaited.waiters.push_back(&player), false;
  stall(player, pc, awaited.time);
  return true;
}

// When this instruction can go on, as far as the warp's earlier MMAs decide that.
double Replay::mmas_let_go(const Player& player, const Coded& op) const {
  const auto before_last = [&](const std::vector<double>& times, size_t count) {
    return times.size() > count ? times.rbegin()[count] + player.scheduler->stolen : 0;
  };
  if (op.kind == Kind::kWaitForGroups && op.queue == kMmas) return before_last(player.queues[kMmas].ends, op.number);
  const bool queues = op.kind == Kind::kWarpgroupMma || op.kind == Kind::kTensorMma;
  return queues ? before_last(player.mma_starts, rates_.mma_queue - 1) : 0;
}

void Replay::stall(Player& player, int pc, double until) {
  if (until <= player.now) return;
  if (pc >= 0 && player.cta == 0) {
    stalls_[player.index * trace_.code.ops.size() + pc].cycles += until - player.now;
    if (until - player.now >= kShortestInterval) note(player.seat * warps_ + player.index, pc, player.now, until);
  }
  player.now = until;
}

void Replay::note(int track, int pc, double start, double end) {
  if (i64(intervals_.size()) < conditions_.most_intervals) intervals_.push_back({track, pc, start, end});
}

// This and the functions below give when the result is there.
double Replay::compute(Player& player, const Coded& op) {
  const Unit& unit = rates_.unit(op.kind);
  const double behind = op.kind == Kind::kWarpMma ? player.scheduler->stolen : 0;
  Server& pipeline = player.scheduler->pipelines[pipeline_of(op.kind)];
  const double start = pipeline.take(player.now - behind, op.count * unit.interval) + behind;
  const int pc = &op - trace_.code.ops.data();
  stall(player, op.kind == Kind::kWarpMma ? pc : -1, start);
  if (op.kind == Kind::kWarpMma && player.cta == 0) products_ += kWarpMmaColumns * rates_.mma_column / kSchedulers;
  if (op.kind == Kind::kWarpMma && player.scheduler == &schedulers_[0])
    note(kTensorTrack, pc, start, start + unit.interval);
  if (op.kind == Kind::kShuffle) return memory_.ports[player.cta].shared.book(start, 1) + unit.latency - 1;
  return start + op.count * unit.latency;
}

double Replay::access(Player& player, const Coded& op, const Detail& detail) {
  const int pc = &op - trace_.code.ops.data();
  player.now = player.scheduler->pipelines[kMemoryPipe].take(player.now, rates_.shared_interval);
  const double passed = memory_.ports[player.cta].shared.book(player.now, detail.passes);
  const bool is_remote = detail.ctas & ~(1 << player.cta);
  double end = passed + (detail.ctas ? rates_.shared_latency : rates_.l1_latency) + is_remote * rates_.remote;
  double accepted = passed - rates_.shared_latency;  // a short queue lies before the banks
  if (detail.bytes && op.kind == Kind::kStore) {
    const double sent = memory_.write(passed, detail, player.cta);
    accepted = std::max(accepted, sent - kStoreBacklog), end = sent;
    end_ = std::max(end_, end);
  } else if (detail.bytes) {
    end = memory_.read(passed, detail, 1 << player.cta);
  }
  stall(player, pc, accepted);
  return end;
}

double Replay::copy(Player& player, int pc, const Detail& detail) {
  MemorySystem::Port& own = memory_.ports[player.cta];
  const Kind kind = trace_.code.ops[pc].kind;
  const double start = own.tma.take(player.now, detail.lines * rates_.sm_read_line);
  const double passes = detail.passes * rates_.tma_shared_share;
  double end = own.tma.free_at;
  if (kind == Kind::kPrefetch) {
    if (detail.bytes) memory_.prefetch(start, detail);
  } else if (kind == Kind::kBulkStore) {
    end = std::max({end, own.shared.book(start, passes), memory_.write(start, detail, player.cta)});
    player.queues[kStoreReads].last = std::max(start, end - kStoreBacklog);
    end_ = std::max(end_, end);
    player.queues[kStores].last = end += rates_.tma_latency + rates_.l2_latency;
  } else {
    end += rates_.l2_latency;
    if (detail.bytes) end = std::max(end, memory_.read(start, detail, detail.ctas));
    const double first_write = std::max(start, end - detail.passes * kPassBytes / rates_.sm_read_bytes);
    for (int cta : Each{detail.ctas}) end = std::max(end, memory_.ports[cta].shared.book(first_write, passes));
    end += rates_.tma_latency;
  }
  if (player.cta == 0 && kind != Kind::kPrefetch) note(kCopyTrack, pc, player.now, end);
  stall(player, pc, player.now + (kind == Kind::kBulkStore ? rates_.tma_store : rates_.tma_issue));
  return end;
}

// Each warp has a quarter of the tensor cores, and a quarter of the reading is put down to it.
void Replay::multiply_as_warpgroup(Player& player, int pc) {
  const Coded& op = trace_.code.ops[pc];
  Server& tensor = player.scheduler->pipelines[kTensorPipe];
  const double stolen = player.scheduler->stolen,
               start = tensor.take(player.now - stolen, op.number * rates_.mma_column);
  const double passes = (op.number + 64 * op.is_shared) * kMmaBytes / kPassBytes / kSchedulers;
  const double read = memory_.ports[player.cta].shared.book(start + stolen, passes) - stolen;
  player.scheduler->wgmmas_end = tensor.free_at = std::max({tensor.free_at, read, start + rates_.mma_least});
  player.mma_starts.push_back(start), player.queues[kMmas].last = tensor.free_at + rates_.mma_latency;
  if (player.cta == 0) products_ += op.number * rates_.mma_column / kSchedulers;
  if (player.scheduler == &schedulers_[0]) note(kTensorTrack, pc, start + stolen, tensor.free_at + stolen);
}

void Replay::multiply_in_tensor_memory(Player& player, int pc, const Detail& detail) {
  const bool multiplies = trace_.code.ops[pc].kind == Kind::kTensorMma;
  const double start = std::max(player.now, player.scheduler->pipelines[kTensorPipe].free_at);
  const double cycles = detail.amount * rates_.mma_column;
  double end = start + (multiplies ? std::max(cycles, rates_.mma_least) : rates_.tensor_copy);
  for (int cta : Each{detail.ctas}) end = std::max(end, memory_.ports[cta].shared.book(start, detail.passes));
  for (int cta : Each{detail.ctas})
    for (int quarter = 0; quarter < kSchedulers; ++quarter) {
      Server& tensor = schedulers_[cta * kSchedulers + quarter].pipelines[kTensorPipe];
      tensor.busy += cycles, tensor.free_at = end;
    }
  if (multiplies) player.mma_starts.push_back(start);
  player.queues[kMmas].last = end + (count_of(detail.ctas) > 1 ? rates_.mma_pair_latency : rates_.mma_latency);
  if (detail.ctas & 1) note(kTensorTrack, pc, start, end), products_ += cycles;
}

double Replay::perform(Player& player, int pc, const Detail& detail) {
  const Coded& op = trace_.code.ops[pc];
  const auto extend = [&](Queue queue, double end) {
    return player.queues[queue].last = std::max(player.queues[queue].last, end);
  };
  const auto commit = [&](Queue queue) { player.queues[queue].ends.push_back(player.queues[queue].last); };
  switch (op.kind) {
    case Kind::kLoad:
    case Kind::kStore: return access(player, op, detail);
    case Kind::kAsyncCopy: return extend(kCopies, access(player, op, detail));
    case Kind::kTensorLoad:
    case Kind::kTensorStore: {
      const double cycles = std::max(op.targets.size(), op.sources.size() - 1) * rates_.tensor_register;
      return extend(kTransfers, player.scheduler->transfers.take(player.now, cycles) + cycles + rates_.tensor_latency);
    }
    case Kind::kBulkLoad: signal(player, detail, copy(player, pc, detail)); break;
    case Kind::kBulkStore:
    case Kind::kPrefetch: copy(player, pc, detail); break;
    case Kind::kRemoteStore: {
      const double sent = memory_.ports[player.cta].out.book(player.now, detail.amount / rates_.sm_write_bytes);
      stall(player, pc, sent - kStoreBacklog), signal(player, detail, sent + rates_.phase_wake);
      break;
    }
    case Kind::kWarpgroupMma: multiply_as_warpgroup(player, pc); break;
    case Kind::kTensorMma:
    case Kind::kTensorCopy: multiply_in_tensor_memory(player, pc, detail); break;
    case Kind::kArriveLater:
      signal(player, detail, std::max(player.now + rates_.phase_wake, player.queues[op.queue].last));
      break;
    case Kind::kCommit:
      commit(op.queue);
      if (op.queue == kStores) commit(kStoreReads);
      break;
    case Kind::kWaitForGroups: {
      if (op.commits) commit(op.queue);
      const std::vector<double>& ends = player.queues[op.queue].ends;
      if (int(ends.size()) > op.number) stall(player, pc, ends.rbegin()[op.number]);
      break;
    }
    case Kind::kArrive: signal(player, detail, player.now + rates_.phase_wake); break;
    case Kind::kWaitForPhase: player.now += rates_.phase_test; break;
    case Kind::kNamedBarrier: signal(player, detail, player.now + rates_.named_barrier); break;
    case Kind::kClusterBarrier: signal(player, detail, player.now + rates_.cluster_barrier); break;
    case Kind::kProxyFence: stall(player, pc, player.now + rates_.proxy_fence); break;
    case Kind::kFence: stall(player, pc, player.now + rates_.fence); break;
    case Kind::kSleep: stall(player, pc, player.now + detail.amount * conditions_.cycles_per_ns); break;
    case Kind::kWaitForPreviousKernel: stall(player, pc, conditions_.previous_kernel_ends); break;
    default: break;
  }
  return player.now;
}

void Replay::signal(Player& player, const Detail& detail, double time) {
  for (int count = 0; count < detail.signals; ++count) {
    const Contribution& part = player.trace->contributions[player.contribution++];
    Signal& signal = signals_[part.signal];
    signal.time = std::max(signal.time, time + part.is_remote * rates_.remote);
    if (--signal.missing) continue;
    for (Player* waiter : std::exchange(signal.waiters, {})) turns_.emplace(std::max(waiter->now, signal.time), waiter);
  }
}
