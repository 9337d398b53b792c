// What each kernel of storage.h does for one item, on either device. Items may run in any order or
// all at once, so both devices put every row in the same place.
#pragma once

#include "kernels/storage.h"

#ifdef __CUDACC__
#define TORCHPQ_STEP __device__ inline
#else
#define TORCHPQ_STEP inline
#endif

namespace torchpq::steps {

TORCHPQ_STEP bool is_within(int64_t index, int64_t size) { return index >= 0 && index < size; }

// How many of `count` ascending values are below `bound`.
template <class T>
TORCHPQ_STEP int64_t count_below(const T* values, int64_t count, int64_t bound) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if (values[middle] < bound) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// SplitMix64's finaliser, so that runs and strides of ids scatter as hashes do.
TORCHPQ_STEP uint64_t scattered(int64_t id) {
  auto bits = static_cast<uint64_t>(id);
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Walks the slots of an id, for one lap at most. A negative id has none.
class Probe {
 public:
  TORCHPQ_STEP Probe(const IdMap& map, int64_t id) : map_(map), left_(id < 0 ? 0 : map.size) {
    if (left_ > 0) at_ = static_cast<int64_t>(scattered(id) % static_cast<uint64_t>(map.size));
  }

  TORCHPQ_STEP bool has_slot() const { return left_ > 0; }

  TORCHPQ_STEP void advance() {
    --left_;
    at_ = at_ + 1 < map_.size ? at_ + 1 : 0;
  }

  TORCHPQ_STEP int64_t read() const { return map_.is_wide ? *slot<int64_t>() : *slot<int32_t>(); }

  // Fails if another thread has changed the slot since it was `seen`. On the CPU there is none.
  TORCHPQ_STEP bool replace([[maybe_unused]] int64_t seen, int64_t value) const {
#ifdef __CUDA_ARCH__
    using Wide = unsigned long long;
    if (map_.is_wide) return atomicCAS(slot<Wide>(), Wide(seen), Wide(value)) == Wide(seen);
    return atomicCAS(slot<int>(), int(seen), int(value)) == int(seen);
#else
    if (map_.is_wide) {
      *slot<int64_t>() = value;
    } else {
      *slot<int32_t>() = static_cast<int32_t>(value);
    }
    return true;
#endif
  }

 private:
  template <class Slot>
  TORCHPQ_STEP Slot* slot() const {
    return static_cast<Slot*>(map_.slots) + at_;
  }

  IdMap map_;
  int64_t left_;
  int64_t at_ = 0;
};

TORCHPQ_STEP void enter(const IdMap& map, int64_t id, int64_t row) {
  for (Probe probe(map, id); probe.has_slot(); probe.advance()) {
    const int64_t seen = probe.read();
    if (seen < 0 && probe.replace(seen, row)) return;
  }
}

// No slot ever becomes empty again, so other threads cannot hide the row's slot meanwhile.
TORCHPQ_STEP void erase(const IdMap& map, int64_t id, int64_t row) {
  for (Probe probe(map, id); probe.has_slot(); probe.advance()) {
    const int64_t seen = probe.read();
    if (seen == row) probe.replace(seen, IdMap::kErased);
    if (seen == row || seen == IdMap::kEmpty) return;
  }
}

// Returns which of the misses to count, or -1.
TORCHPQ_STEP int find_id(const FindIds& args, int64_t item) {
  const int64_t id = args.ids[item];
  for (Probe probe(args.map, id); probe.has_slot(); probe.advance()) {
    const int64_t row = probe.read();
    if (row == IdMap::kEmpty) break;
    if (is_within(row, args.rows) && args.held[row] == id) {
      args.found[item] = row;
      return -1;
    }
  }
  args.found[item] = -1;
  return id == -1 ? 0 : 1;
}

// Among lists `first`, `first + step` and so on.
TORCHPQ_STEP int64_t list_of(const ListsOf& args, int64_t item, int64_t first, int64_t step) {
  const int64_t row = args.rows[item];
  int64_t found = 0;
  for (int64_t list = first; list < args.lists; list += step) {
    const int64_t start = args.starts[list];
    const int64_t end = args.ends[list];
    found |= start <= row && row < end ? list : 0;
  }
  return found;
}

TORCHPQ_STEP int64_t key_at(const SortFew& args, int64_t item) {
  return args.are_wide ? static_cast<const int64_t*>(args.keys)[item]
                       : static_cast<const int32_t*>(args.keys)[item];
}

// How many of keys `first`, `first + step` and so on come before the item's.
TORCHPQ_STEP int64_t keys_before(const SortFew& args, int64_t item, int64_t first, int64_t step) {
  const int64_t own = key_at(args, item);
  int64_t count = 0;
  for (int64_t other = first; other < args.count; other += step)
    count += other < item ? key_at(args, other) <= own : key_at(args, other) < own;
  return count;
}

TORCHPQ_STEP void put_key(const SortFew& args, int64_t item, int64_t place) {
  args.order[place] = item;
  if (args.are_wide) {
    static_cast<int64_t*>(args.sorted)[place] = key_at(args, item);
  } else {
    static_cast<int32_t*>(args.sorted)[place] = static_cast<int32_t>(key_at(args, item));
  }
}

// new_ends must start as a copy of ends. Returns whether the row overflows.
TORCHPQ_STEP bool place_row(const PlaceRows& args, int64_t item) {
  const int64_t list = args.joined[item];
  const int64_t origin = args.order == nullptr ? item : args.order[item];
  if (!is_within(list, args.lists) || !is_within(origin, args.count)) return true;
  const int64_t row = args.ends[list] + item - count_below(args.joined, item, list);
  args.rows[origin] = row;
  if (item + 1 == args.count || args.joined[item + 1] != list) args.new_ends[list] = row + 1;
  return row >= args.limits[list];
}

// new_ends must start as a copy of ends. The n-th row to leave a list sees to the n-th of its tail.
TORCHPQ_STEP void vacate_row(const VacateRows& args, int64_t item) {
  const int64_t list = args.left[item];
  args.tails[item] = args.targets[item] = -1;
  if (!is_within(list, args.lists)) return;
  const int64_t first = count_below(args.rows, args.count, args.starts[list]);
  const int64_t last = count_below(args.rows, args.count, args.ends[list]);
  const int64_t new_end = args.ends[list] - (last - first);
  if (item == first) args.new_ends[list] = new_end;

  const int64_t tail = new_end + (item - first);
  const int64_t below = count_below(args.rows, args.count, tail);
  const bool leaves = below < args.count && args.rows[below] == tail;
  const int64_t unmoved =
      below - count_below(args.rows, args.count, new_end);  // earlier in the tail
  const int64_t hole = item - unmoved;
  args.tails[item] = tail;
  args.targets[item] = leaves || !is_within(hole, args.count) ? tail : args.rows[hole];
}

TORCHPQ_STEP void write_id(const WriteRows& args, int64_t item) {
  const int64_t row = args.targets[item];
  const int64_t id = args.ids == nullptr ? -1 : args.ids[item];
  if (!is_within(row, args.rows) || args.held[row] == id) return;
  erase(args.map, args.held[row], row);
  enter(args.map, id, row);
  args.held[row] = id;
}

}  // namespace torchpq::steps
