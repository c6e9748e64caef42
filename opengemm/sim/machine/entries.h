// What the functions that Python calls have in common.
#pragma once
#include "grid.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

struct Run {
  Grid grid;
  Fault fault;
  std::string origins;
};
