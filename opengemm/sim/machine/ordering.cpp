#include "ordering.h"

#include "warp.h"

void Clock::advance(int agent, int epoch) {
  if (epoch <= at(agent, kVisible)) return;
  if (size_t(agent) * kRows >= epochs_.size()) epochs_.resize(align(agent + 1, 8) * kRows);
  int* known = &epochs_[agent * kRows];
  known[kVisible] = epoch, known[kDone] = std::max(epoch, known[kDone]);
}

void Clock::join(const Clock& other) {
  const size_t size = other.epochs_.size();
  if (epochs_.size() < size) epochs_.resize(size);
#pragma GCC ivdep
  for (size_t index = 0; index < size; ++index) epochs_[index] = std::max(epochs_[index], other.epochs_[index]);
}

void Clock::keep_common(const Clock& other) {
  const size_t size = std::min(epochs_.size(), other.epochs_.size());
  epochs_.resize(size);
#pragma GCC ivdep
  for (size_t index = 0; index < size; ++index) epochs_[index] = std::min(epochs_[index], other.epochs_[index]);
}

void Clock::set_row(Row row, const Clock& source, Row source_row) {
  epochs_.resize(std::max(epochs_.size(), source.epochs_.size()));
  for (size_t agent = 0; agent < epochs_.size() / kRows; ++agent)
    epochs_[agent * kRows + row] = source.at(agent, source_row);
}

std::string Access::describe() const { return text("%s at %s by %s", what, op->place.c_str(), warp->name().c_str()); }

Access& AccessLog::add(const Access& access) {
  if (next_number_ == UINT32_MAX) throw std::bad_alloc();
  if (next_number_ / kInBlock == blocks_.size()) blocks_.emplace_back(new Access[kInBlock]);
  Access& added = (*this)[next_number_] = access;
  added.number = next_number_++;
  return added;
}

History::History(const char* name, u32 size, int unit_shift, AccessLog& log, bool strict)
    : name_(name),
      page_shift_(unit_shift + kUnitsInPageShift),
      log_(log),
      strict_(strict),
      pages_((size >> page_shift_) + 1, Page{unit_shift}) {}

const Access* History::last_write(u32 offset) {
  const Page& page = pages_[offset >> page_shift_];
  const u32 number = page.writes.empty() ? 0 : page.writes[(offset & ones(page_shift_)) >> page.unit_shift];
  return number ? &log_[number] : nullptr;
}

void History::record_range(const Touch& touch, u32 offset, u32 size) {
  while (size) {
    const u32 within = offset & ones(page_shift_), part = std::min(size, (1u << page_shift_) - within);
    record_in_page(touch, pages_[offset >> page_shift_], within, part);
    offset += part, size -= part;
  }
}

void History::record_in_page(const Touch& touch, Page& page, u32 offset, u32 size) {
  if (page.writes.empty()) page.writes.resize(1 << kUnitsInPageShift);
  if ((offset | size) & ones(page.unit_shift)) refine(page, __builtin_ctz(offset | size));
  const u32 first = offset >> page.unit_shift, end = (offset + size) >> page.unit_shift;
  const Access& access = touch.access;
  const auto check_all = [&](const Table& table) {
    for (u32 unit = first, previous = 0; unit < end; ++unit)
      if (table[unit] != previous) check_once(previous = table[unit], touch);
  };
  check_all(page.writes);
  Table* own = access.is(Access::kWrites) ? &page.writes : nullptr;
  for (Reads& reads : page.reads) {
    if (access.is(Access::kWrites)) check_all(reads.table);
    else if (reads.agent == access.agent) own = &reads.table;
  }
  if (!own) own = &page.reads.emplace_back(Reads{access.agent, Table(page.writes.size())}).table;
  for (u32 unit = first, number = access.number; unit < end; ++unit) (*own)[unit] = number;
}

void History::refine(Page& page, int unit_shift) {
  const int shift = page.unit_shift - unit_shift;
  const auto repeat = [shift](Table& table) {
    Table finer(table.size() << shift);
    for (size_t unit = 0; unit < finer.size(); ++unit) finer[unit] = table[unit >> shift];
    table.swap(finer);
  };
  repeat(page.writes);
  for (Reads& reads : page.reads) repeat(reads.table);
  page.unit_shift = unit_shift;
}

void History::check(const Access& earlier, const Touch& touch) const {
  const Access& access = touch.access;
  const auto report = [&](const char* kind, const char* reason) {
    const auto verb = [](const Access& one) { return one.is(Access::kWrites) ? "writes" : "reads"; };
    fail(kind, "%s %s %s that %s %s, and %s", access.what, verb(access), name_, earlier.describe().c_str(),
         verb(earlier), reason);
  };
  const bool may_overtake = strict_ && access.is(Access::kOvertakesReads) && !earlier.is(Access::kWrites);
  if (earlier.stream != kNoStream && earlier.stream == access.stream && !may_overtake) return;
  if (earlier.is(Access::kAtomic) && access.is(Access::kAtomic)) return;
  const bool was_asynchronous = earlier.is(Access::kAsynchronous);
  if (!earlier.precedes(touch.clock))
    report("race", was_asynchronous ? "this thread has not seen it complete" : "no barrier orders the two");
  const bool lacks_fence = access.is(Access::kAsyncProxy) && !earlier.precedes(touch.clock, kFenced);
  if (earlier.is(Access::kWrites) && !earlier.is(Access::kAsyncProxy)) {
    if (!earlier.precedes(touch.clock, kVisible))
      report("missing-fence", "only a .relaxed arrival, with no fence before it, orders the two");
    if (lacks_fence && (strict_ || !access.is(Access::kWrites)))
      report("missing-fence", "no proxy fence (fence.proxy.async) comes between the two");
  }
  if (touch.further_check) touch.further_check(earlier);
  else if (strict_ && lacks_fence && !was_asynchronous)
    report("missing-fence",
           "no proxy fence (fence.proxy.async) comes between the two, so the read may still be in flight");
}
