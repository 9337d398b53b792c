// Finds the list that holds a row.
#pragma once

#include <vector>

#include "kernels/cpu/search/driver.h"

namespace torchpq::TORCHPQ_SET {

class ListFinder {
 public:
  explicit ListFinder(const Lists& lists)
      : shift_(std::bit_width<uint64_t>(lists.rows / (8 * lists.count))) {
    for (int64_t list = 0; list < lists.count; ++list) {
      if (rows_of(lists, list).size() > 0) ends_.push_back(make_key(lists.ends[list], list));
    }
    std::ranges::sort(ends_);
    for (uint32_t place = 0; place < ends_.size(); ++place) {
      firsts_.resize(((key_cost(ends_[place]) - 1) >> shift_) + 1, place);
    }
  }

  // Some list must hold it.
  int64_t operator()(uint32_t row) const {
    const Key* end = &ends_[firsts_[row >> shift_]];
    while (key_cost(*end) <= row) ++end;
    return key_row(*end);
  }

 private:
  uint64_t shift_;
  std::vector<Key> ends_;         // each above its list, ascending
  std::vector<uint32_t> firsts_;  // for each 2**shift rows, the first place in `ends_` to look at
};

}  // namespace torchpq::TORCHPQ_SET
