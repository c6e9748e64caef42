// Things that take time to use. All times are in cycles.
#pragma once
#include <algorithm>
#include <utility>
#include <vector>

// It serves requests in the order that they are made.
struct Server {
  // Gives the start.
  double take(double now, double cycles) {
    const double start = std::max(now, free_at);
    free_at = start + cycles, busy += cycles;
    return start;
  }
  double free_at = 0, busy = 0;
};

// Its time can be booked ahead, and what is left between bookings still serves later requests.
class Calendar {
 public:
  // Gives the end.
  double book(double from, double cycles) {
    busy += cycles;
    double end = from + cycles;
    for (size_t page = first_with_room(from / kPage); cycles > 0; page = first_with_room(page)) {
      const double room = kPage - pages_[page].used, taken = std::min(room, cycles);
      pages_[page].used += taken, cycles -= taken;
      if (taken == room) pages_[page].skip = 1;
      end = std::max(end, page * kPage + pages_[page].used);
    }
    return end;
  }
  double busy = 0;

 private:
  static constexpr double kPage = 32;
  struct Page {
    double used = 0;
    size_t skip = 0;  // this many pages from here on are known to be full
  };

  size_t first_with_room(size_t first) {
    size_t page = first;
    while (page < pages_.size() && pages_[page].skip) page += pages_[page].skip;
    if (page >= pages_.size()) pages_.resize(page + 1);
    while (first < page) first += std::exchange(pages_[first].skip, page - first);
    return page;
  }

  std::vector<Page> pages_;
};
