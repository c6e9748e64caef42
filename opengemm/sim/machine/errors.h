// What ends a launch. The kinds are those of errors.py.
#pragma once
#include <string>

#include "values.h"

#define LIKE_PRINTF(position) __attribute__((cold, format(printf, position, position + 1)))

struct Op;
class Warp;

struct Fault {
  const char* kind;
  std::string problem;
  // Filled in on the way out, by whoever knows them.
  const Op* op = nullptr;
  i64 cta[3] = {};
  int warp = 0;

  Fault& blame(const Warp& warp, const Op& op);
};

LIKE_PRINTF(1) std::string text(const char* format, ...);
[[noreturn]] LIKE_PRINTF(2) void fail(const char* kind, const char* format, ...);
// The format completes "the simulator does not know".
[[noreturn]] LIKE_PRINTF(1) void unsupported(const char* format, ...);

inline void check_alignment(u64 address, u64 alignment, const char* what) {
  if (address & (alignment - 1))
    fail("misaligned", "%s needs a multiple of %lu bytes, and has 0x%lx", what, alignment, address);
}
