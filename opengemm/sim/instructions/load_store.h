// What the instructions that load and store have in common.
#pragma once
#include "addresses.h"

constexpr Word kScopes = "cta cluster gpu sys";
constexpr Word kCacheHints = "nc weak ca cg cs cv lu wb wt L1::* L2::*";

// Of one register of a vector. A 128-bit one is two of 64.
inline int element_bytes(const Type& type) { return std::min(type.bits, 64) / 8; }

// After an atomic or volatile write: whoever reads it learns what this thread had released.
void publish_flags(Group& group, const Places& places, bool releases);
// After an atomic or volatile read into `targets`. Returns true, having put the group to sleep, if it is spinning.
bool observe_flags(Group& group, const Places& places, const Slots& targets);
