#include "grid.h"

#include <algorithm>

#include "trace.h"

namespace {

constexpr int kSlices[] = {30, 300, 3000};  // steps that a warp may run before another gets a turn
constexpr int kBursts[] = {1, 30, 1000};    // turns that stay within a cluster, whose state is then in the CPU's cache
constexpr u64 kLateTurns = 20000;           // work this late ends when all else is blocked, unless something spins
constexpr u64 kDelays[] = {0, 4, 32, 256, kLateTurns};
constexpr u64 kTimeOuts = 200;  // how often every polling thread may give up, with nothing else happening
constexpr u64 kStepsToStartAWarp = 50;
constexpr size_t kCancellable = 4;

// Lists the waiting warps of one cluster, those that poll first.
Fault deadlock(const Cluster& cluster) {
  std::vector<const Wait*> waits;
  for (bool polls : {true, false})
    for (const Warp* warp : cluster.warps())
      for (const auto& group : warp->groups)
        if (group->wait && group->wait->polls == polls) waits.push_back(group->wait.get());
  struct Waiters {
    const Cta* cta;
    std::string why, warps;
    const Warp* last;
  };
  std::vector<Waiters> lines;
  for (const Wait* wait : waits) {
    const Warp& warp = wait->group->warp;
    const std::string why = text("at %s, waits for %s", wait->op->place.c_str(), wait->reason().c_str());
    const auto is_same = [&](const Waiters& one) { return one.cta == &warp.cta && one.why == why; };
    const auto line = std::find_if(lines.begin(), lines.end(), is_same);
    if (line == lines.end()) lines.push_back({&warp.cta, why, text("%d", warp.index), &warp});
    else if (line->last != &warp) line->warps += text(", %d", warp.index), line->last = &warp;
  }
  Fault fault{"deadlock", "no thread can go on."};
  for (const Waiters& line : lines)
    fault.problem += text("\n  CTA %s, warp %s, %s", line.cta->name.c_str(), line.warps.c_str(), line.why.c_str());
  return fault.blame(waits[0]->group->warp, *waits[0]->op);
}

Fault endless_loop(const Cluster& cluster) {
  const Warp* busiest = nullptr;
  for (const Warp* warp : cluster.warps())
    if (!busiest || warp->lately.steps > busiest->lately.steps) busiest = warp;
  Fault fault{"endless-loop", text("this loop does not end: its cluster has run %lu million steps without writing "
                                   "any new part of global memory",
                                   cluster.barren_steps / 1000000)};
  return fault.blame(*busiest, busiest->lately.widest_loop ? *busiest->lately.widest_loop : *busiest->op);
}

}  // namespace

Grid::Grid(const Program& kernel, const Launch& accepted)
    : program(kernel),
      launch(accepted),
      origins(accepted.origins),
      random_state_(scramble(accepted.seed)),
      unset_origin_(origins.add("a register that nothing wrote")) {
  for (const Buffer* buffer = launch.buffers; buffer < launch.buffers + launch.buffer_count; ++buffer)
    memory.buffers.emplace_back(buffer->name, buffer->data, buffer->tags, buffer->size, buffer->is_read_only);
  for (size_t slot = 0; slot < program.slots.size(); ++slot)
    if (program.slots[slot].kind > Slot::kConstant) slots_to_set.push_back(slot);
}

void Grid::record(Trace& into) {
  trace = &into;
  next_in_line_ = into.sample(), next_cluster_ = volume(launch.clusters());
}

bool Grid::run(u64 steps) {
  const i64 sites = trace ? 1 : launch.sites;
  for (i64 index = 0; turn_ == 0 && unstarted_clusters() && index < sites * launch.clusters_per_site; ++index)
    start_cluster(index % sites);
  for (const u64 end = work + steps; work < end;) {
    if (running_.empty() && events_.empty()) return false;
    const bool is_any_ready = !ready_.empty() || (current_ && !current_->ready.empty());
    ++turn_;
    if (!events_.empty() && (!is_any_ready || events_.begin()->first <= turn_)) run_event();
    else if (is_any_ready) run_warp();
    else time_out_polls();
  }
  return true;
}

u64 Grid::address_of(const Slot& variable) const {
  return variable.kind == Slot::kParameter ? reinterpret_cast<u64>(launch.parameters) + variable.value
                                           : launch.variables[variable.value];
}

std::unique_ptr<Registers> Grid::take_registers() {
  if (spare_registers_.empty()) spare_registers_.emplace_back(new Registers(program));
  std::unique_ptr<Registers> registers = std::move(spare_registers_.back());
  spare_registers_.pop_back();
  registers->reset(unset_origin_);
  return registers;
}

void Grid::make_ready(Warp& warp) {
  if (warp.is_ready || !warp.alive) return;
  warp.is_ready = true;
  if (warp.cluster.ready.empty() && &warp.cluster != current_.get()) ready_.push_back(&warp.cluster);
  warp.cluster.ready.push_back(&warp);
}

void Grid::later(Warp& warp, std::function<void()> action, u64* last_due) {
  if (launch.completion == Launch::kEarly) return action();
  const u64 longest = launch.completion == Launch::kLate ? kLateTurns : kDelays[draw(std::size(kDelays))];
  u64 due = turn_ + longest - draw(longest / 2 + 1);
  if (last_due) due = *last_due = std::max(due, *last_due);
  events_.emplace(due, Event{std::move(action), warp.cluster.shared_from_this(), &warp, warp.op});
}

i64 Grid::take_unstarted(size_t place) {
  while (next_in_line_.size() <= place) next_in_line_.push_back(next_cluster_++);
  const i64 index = next_in_line_[place];
  next_in_line_.erase(next_in_line_.begin() + place);
  return index;
}

i64 Grid::cancel_cluster() {
  if (trace && unstarted_clusters()) ++trace->cancelled;
  return unstarted_clusters() ? take_unstarted(draw(std::min<i64>(unstarted_clusters(), kCancellable))) : -1;
}

void Grid::start_cluster(i64 site) {
  const i64 index = take_unstarted(0);
  running_.push_back(std::make_shared<Cluster>(*this, index, site));
  if (trace) trace->start_cluster(*running_.back(), index);
  work += kStepsToStartAWarp * volume(launch.cluster) * running_.back()->ctas[0]->warps.size();
}

void Grid::cluster_exited(Cluster& cluster) {
  running_.erase(std::find(running_.begin(), running_.end(), cluster.shared_from_this()));
  if (suspect_ == &cluster) suspect_ = nullptr;
  cluster.barren_steps = 0;
  if (trace && trace->is_long_enough()) next_in_line_.clear();
  if (unstarted_clusters()) start_cluster(cluster.site);
}

void Grid::run_event() {
  const Event event = std::move(events_.extract(events_.begin()).mapped());
  try {
    event.action();
  } catch (Fault& fault) {
    throw fault.blame(*event.warp, *event.op);
  }
}

void Grid::run_warp() {
  if (!turns_left_ || current_->ready.empty()) choose_cluster();
  --turns_left_;
  std::vector<Warp*>& ready = current_->ready;
  std::swap(ready[draw(ready.size())], ready.back());
  Warp& warp = *ready.back();
  ready.pop_back();
  const u64 work_before = work;
  try {
    warp.is_ready = warp.run(kSlices[draw(std::size(kSlices))]) && warp.alive;
  } catch (Fault& fault) {
    throw fault.blame(warp, *warp.op);
  }
  if (warp.is_ready) ready.push_back(&warp);
  if (warp.alive) count_barren_steps(*current_, work - work_before);
}

// A suspect gets most turns, or a verdict on it would have to wait for every other cluster that loops alike.
void Grid::choose_cluster() {
  if (current_ && !current_->ready.empty()) ready_.push_back(current_.get());
  auto chosen = suspect_ && draw(8) ? std::find(ready_.begin(), ready_.end(), suspect_) : ready_.end();
  if (chosen == ready_.end()) chosen = ready_.begin() + draw(ready_.size());
  std::swap(*chosen, ready_.back());
  current_ = ready_.back()->shared_from_this();
  ready_.pop_back();
  turns_left_ = kBursts[draw(std::size(kBursts))];
}

void Grid::count_barren_steps(Cluster& cluster, u64 steps) {
  const u64 most = launch.most_barren_steps, before = cluster.barren_steps, written = memory.bytes_written();
  cluster.barren_steps = written == bytes_written_ ? before + steps : 0;
  bytes_written_ = written;
  if (!suspect_ || suspect_ == &cluster) suspect_ = cluster.barren_steps > most / 256 ? &cluster : nullptr;
  if (before <= most / 2 && cluster.barren_steps > most / 2)  // by now, it has left the loops that do end
    for (Warp* warp : cluster.warps()) warp->lately = {};
  if (cluster.barren_steps > most) throw endless_loop(cluster);
}

void Grid::time_out_polls() {
  time_outs_ = stalled_at_ == progress ? time_outs_ + 1 : 0;
  stalled_at_ = progress;
  Waits polls;
  for (const auto& cluster : running_)
    for (const Warp* warp : cluster->warps())
      for (const auto& group : warp->groups)
        if (group->wait && group->wait->polls) polls.push_back(group->wait);
  const auto is_waiting = [](const auto& wait) { return wait->group; };
  if (trace && time_outs_ == kTimeOuts && std::any_of(flag_waits.begin(), flag_waits.end(), is_waiting))
    unsupported("how to time CTAs that wait for each other through global memory, since it runs only a few");
  if (time_outs_ == kTimeOuts || polls.empty()) throw deadlock(*running_[0]);
  for (const auto& poll : polls) poll->group->failed_polls.clear(), poll->group->has_timed_out = true;
  wake(polls);
}
