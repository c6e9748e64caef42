#include "trace.h"

#include <math.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace {

constexpr u64 kEnoughInstructions = 6'000'000;  // after which no further cluster starts
constexpr i64 kL1AndSharedBytes = 256 << 10, kSectorBytes = 32, kLineBytes = 128, kBanks = 32;
constexpr double kGoldenRatio = 0.6180339887;  // its multiples spread evenly over 0 to 1

// Sorts them, and gives the end of those that differ.
u64* distinct(u64* first, u64* end) {
  if (!std::is_sorted(first, end)) std::sort(first, end);
  return std::unique(first, end);
}

}  // namespace

Trace::Trace(const Grid& grid, double place, bool is_neighbour)
    : code(grid.program),
      launch(grid.launch),
      traffic(grid.memory.buffers.size()),
      buffers_(grid.memory.buffers.data()),
      place_(place),
      is_neighbour_(is_neighbour) {
  const i64 shared_bytes = launch.clusters_per_site * (grid.program.static_shared_bytes + launch.shared_bytes);
  l1_.assign(volume(launch.cluster), std::vector<Cached>((kL1AndSharedBytes - shared_bytes) / kSectorBytes));
}

std::deque<i64> Trace::sample() const {
  const i64 total = volume(launch.clusters()), waves = (total + launch.sites - 1) / launch.sites;
  i64 stride = waves * kGoldenRatio;
  while (std::gcd(stride, waves) != 1) ++stride;
  std::deque<i64> chosen;
  for (i64 turn = 0; turn < waves; ++turn) {
    const i64 wave = turn * stride % waves, first = wave * launch.sites;
    const double place = fmod(place_ + wave * kGoldenRatio, 1);
    chosen.push_back(place_ < 0 ? turn : first + i64(place * std::min(launch.sites, total - first)));
  }
  if (is_neighbour_) return {(chosen[0] ^ 1) < total ? chosen[0] ^ 1 : chosen[0] - 1};
  return chosen;
}

bool Trace::is_long_enough() const { return instructions > kEnoughInstructions; }

void Trace::start_cluster(Cluster& cluster, i64 index) {
  const std::vector<Warp*> warps = cluster.warps();
  ClusterTrace& started = clusters.emplace_back(ClusterTrace{index, std::vector<WarpTrace>(warps.size())});
  for (size_t place = 0; place < warps.size(); ++place) {
    warps[place]->trace = &started.warps[place];
    started.warps[place].cta = (clusters.size() - 1) * cluster.ctas.size() + warps[place]->cta.rank;
  }
}

std::vector<double> Trace::common_reads(const Trace& neighbour) const {
  const auto is_read = [](const Detail& detail) { return detail.first_sector != 0; };
  std::vector<double> all(traffic.size()), common(traffic.size());
  for (size_t warp = 0; warp < clusters[0].warps.size(); ++warp) {
    const std::deque<Detail>& theirs = neighbour.clusters[0].warps[warp].details;
    auto other = theirs.begin();
    for (const Detail& own : clusters[0].warps[warp].details) {
      if (!is_read(own)) continue;
      all[own.buffer] += own.bytes;
      if ((other = std::find_if(other, theirs.end(), is_read)) == theirs.end()) continue;
      const bool is_same = own.buffer == other->buffer && own.first_sector == other->first_sector;
      if (is_same && count_of(own.ctas) < 2) common[own.buffer] += own.bytes;
      ++other;
    }
  }
  for (size_t buffer = 0; buffer < all.size(); ++buffer) common[buffer] /= std::max(all[buffer], 1.0);
  return common;
}

void Trace::start_block(Group& group, int pc) {
  WarpTrace& own = *group.warp.trace;
  const Block& block = code.blocks[own.blocks.emplace_back(code.ops[pc].block)];
  group.first_detail = own.details.size();
  for (int count = 0; count < block.details; ++count) own.details.emplace_back();
  instructions += block.end - block.first;
}

void Trace::run(Group& group, int pc) {
  warp_ = &group.warp, op_ = &code.ops[pc];
  detail_ = op_->detail < 0 ? &unused_ : &warp_->trace->details[group.first_detail + op_->detail];
  detail_->has_run = true;
}

void Trace::take_back(Warp& warp, int pc) {
  if (!code.starts_block(pc)) return;
  WarpTrace& own = *warp.trace;
  own.details.resize(own.details.size() - code.blocks[own.blocks.back()].details);
  own.blocks.pop_back();
  detail_ = &unused_;
}

// Each pass serves as many lanes as fill the banks, and one word from each bank.
void Trace::touch_shared(const Cta& cta, Mask lanes, const u64* offsets, u32 size) {
  const u32 width = std::max(size, 4u), together = kLineBytes / width;
  detail_->ctas |= 1 << cta.rank;
  for (u32 first = 0; first < 32; first += together) {
    u64 units[32], *end = units;
    for (int lane : Each{Mask(lanes & ones(together) << first)}) *end++ = offsets[lane] / width;
    u8 depths[kBanks] = {}, deepest = 0;
    end = distinct(units, end);
    for (const u64* unit = units; unit < end; ++unit) deepest = std::max(deepest, ++depths[*unit % together]);
    detail_->passes += deepest;
  }
}

void Trace::touch_global(const Memory& buffer, Mask lanes, const u64* offsets, u32 size) {
  if (op_->detail < 0) return;
  u64 sectors[32], *end = sectors;
  for (int lane : Each{lanes}) *end++ = offsets[lane] / kSectorBytes;
  end = distinct(sectors, end);
  std::vector<Cached>& l1 = l1_[warp_->cta.rank];
  u64 touched = 0, missed = 0, missed_lines = 0, last_touched = -1, last_missed = -1;
  for (const u64* sector = sectors; sector < end; ++sector) {
    const u64 line = *sector * kSectorBytes / kLineBytes, tag = scramble(&buffer - buffers_) + *sector;
    touched += line != std::exchange(last_touched, line);
    Cached& cached = l1[tag % l1.size()];
    if (op_->is_cached && cached.sector == tag && has_arrived(cached.reader)) continue;
    if (op_->is_cached) cached = {tag, warp_->trace->cta};
    ++missed, missed_lines += line != std::exchange(last_missed, line);
  }
  if (op_->kind != Kind::kAsyncCopy) detail_->passes += std::max<u64>(touched, count_of(lanes) * size / kLineBytes);
  shares_by_atomics |= warp_->op->opcode.starts_with("atom") && warp_->op->opcode.find(".add") != std::string::npos;
  if (missed) cross(buffer, sectors[0] * kSectorBytes, missed * kSectorBytes, missed_lines);
}

void Trace::copy_shared(const Cta& cta, u64 bytes) {
  const u16 own = 1 << cta.rank;
  if (!detail_->ctas || (detail_->ctas & -detail_->ctas) == own)
    detail_->passes += align(bytes, kLineBytes) / kLineBytes;
  detail_->ctas |= own;
}

void Trace::copy_global(const Memory& buffer, u64 offset, u64 row_bytes, u64 rows) {
  cross(buffer, offset, rows * align(row_bytes, kSectorBytes), rows * align(row_bytes, kLineBytes) / kLineBytes);
}

// Whether what that CTA asked for is there by now. Those of the first wave all ask at once.
bool Trace::has_arrived(int reader) const {
  return warp_->trace->cta == reader || warp_->trace->cta >= launch.clusters_per_site * volume(launch.cluster);
}

void Trace::cross(const Memory& buffer, u64 offset, u64 bytes, u64 lines) {
  detail_->buffer = &buffer - buffers_, detail_->bytes += bytes, detail_->lines += lines;
  Traffic& total = traffic[detail_->buffer];
  if (op_->kind == Kind::kStore || op_->kind == Kind::kBulkStore) return void(total.written += bytes);
  if (op_->kind == Kind::kPrefetch) return;
  total.read += bytes, detail_->first_sector = 1 + offset / kSectorBytes;
  const auto [first, is_first] =
      first_readers_.try_emplace(scramble(detail_->buffer) + offset / kLineBytes, warp_->trace->cta);
  detail_->is_new |= is_first || !has_arrived(first->second);
}

void Trace::contribute(int& signal, const Cta* owner) {
  if (signal == kNoSignal) signal = contributions.size(), contributions.push_back(0);
  ++contributions[signal], ++detail_->signals;
  warp_->trace->contributions.push_back({signal, owner && owner != &warp_->cta && op_->kind != Kind::kBulkLoad});
}
