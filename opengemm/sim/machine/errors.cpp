#include "errors.h"

#include <stdarg.h>
#include <stdio.h>

#include "cluster.h"

namespace {

// Ends `arguments`.
std::string formatted(const char* format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  std::string result(vsnprintf(nullptr, 0, format, arguments), ' ');
  vsnprintf(result.data(), result.size() + 1, format, again);
  va_end(again);
  va_end(arguments);
  return result;
}

}  // namespace

std::string text(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  return formatted(format, arguments);
}

void fail(const char* kind, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  throw Fault{kind, formatted(format, arguments)};
}

void unsupported(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  throw Fault{"unsupported", formatted(format, arguments)};
}

Fault& Fault::blame(const Warp& culprit, const Op& instruction) {
  if (op) return *this;
  op = &instruction, warp = culprit.index;
  for (int axis = 0; axis < 3; ++axis) cta[axis] = culprit.cta.id[axis];
  return *this;
}
