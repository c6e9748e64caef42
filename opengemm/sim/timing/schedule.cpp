#include "schedule.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace {

struct Node {
  int pc;
  Unit cost;
  std::vector<std::pair<int, double>> followers;  // and how long after this one each may start
  int unplaced = 0;                               // of those that it follows
  double height = 0, earliest = 0;                // the longest way from its start to the block's end
};

Unit expected_cost(const Coded& op, const Rates& rates) {
  if (op.kind < Kind::kFree) {
    const Unit& unit = rates.unit(op.kind);
    return {op.count * unit.latency, op.count * unit.interval};
  }
  if (op.kind == Kind::kLoad) return {op.is_shared ? rates.shared_latency : rates.l2_latency, rates.shared_interval};
  if (op.kind == Kind::kTensorLoad) return {rates.tensor_latency, rates.shared_interval};
  if (op.kind == Kind::kAsyncCopy) return {rates.l2_latency, rates.shared_interval};
  return {0, op.kind == Kind::kFree ? 0 : rates.shared_interval};
}

// Each memory is one more register, which stores write and loads read.
int memory_of(const Coded& op) {
  if (op.kind == Kind::kTensorLoad || op.kind == Kind::kTensorStore) return -3;
  return op.kind < Kind::kLoad || op.kind == Kind::kAsyncCopy || op.is_constant ? 0 : op.is_shared ? -1 : -2;
}

std::vector<Node> dependencies(const Code& code, const Block& block, const Rates& rates) {
  struct Uses {
    int writer = -1;
    std::vector<int> readers;
  };
  std::unordered_map<int, Uses> uses;
  std::vector<Node> nodes;
  for (int pc = block.first; pc < block.end; ++pc) {
    const Coded& op = code.ops[pc];
    const int own = nodes.size();
    nodes.push_back({pc, expected_cost(op, rates)});
    const auto follow = [&](int earlier, double delay) {
      if (earlier >= 0 && earlier != own) nodes[earlier].followers.emplace_back(own, delay), ++nodes[own].unplaced;
    };
    const auto read = [&](int slot) {
      Uses& of_slot = uses[slot];
      if (of_slot.writer >= 0) follow(of_slot.writer, nodes[of_slot.writer].cost.latency);
      of_slot.readers.push_back(own);
    };
    const auto write = [&](int slot) {
      Uses& of_slot = uses[slot];
      follow(std::exchange(of_slot.writer, own), 0);
      for (int reader : std::exchange(of_slot.readers, {})) follow(reader, 0);
    };
    for (int slot : op.sources) read(slot);
    for (int slot : op.targets) write(slot);
    if (const int memory = memory_of(op)) op.targets.empty() ? write(memory) : read(memory);
    for (int earlier = 0; op.kind == Kind::kBranch && earlier < own; ++earlier) follow(earlier, 0);
  }
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    node->height = node->cost.latency;
    for (const auto& [follower, delay] : node->followers)
      node->height = std::max(node->height, delay + nodes[follower].height);
  }
  return nodes;
}

}  // namespace

// Of those that can start soonest, the one with the longest way ahead goes next.
std::vector<int> schedule(const Code& code, const Block& block, const Rates& rates) {
  std::vector<Node> nodes = dependencies(code, block, rates);
  std::vector<int> order, ready;
  for (size_t index = 0; index < nodes.size(); ++index)
    if (!nodes[index].unplaced) ready.push_back(index);
  double now = 0, free_at[kPipelines] = {};
  const auto pipeline = [&](const Node& node) -> double& { return free_at[pipeline_of(code.ops[node.pc].kind)]; };
  const auto rank = [&](int index) {
    const Node& node = nodes[index];
    const double start = node.cost.interval ? std::max({now, node.earliest, pipeline(node)}) : 0;
    return std::tuple(start, -node.height, index);
  };
  while (!ready.empty()) {
    const auto best = std::min_element(ready.begin(), ready.end(), [&](int a, int b) { return rank(a) < rank(b); });
    const Node& node = nodes[*best];
    const double start = std::max(std::get<0>(rank(*best)), node.earliest);
    ready.erase(best), order.push_back(node.pc);
    if (node.cost.interval) now = start + 1, pipeline(node) = start + node.cost.interval;
    for (const auto& [follower, delay] : node.followers) {
      nodes[follower].earliest = std::max(nodes[follower].earliest, start + delay);
      if (!--nodes[follower].unplaced) ready.push_back(follower);
    }
  }
  return order;
}
