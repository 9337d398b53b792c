// One thread changes the id map: it waits on memory, and locked writes would wait one at a time.
#include <cstring>

#include "kernels/cpu/threads.h"
#include "kernels/storage_steps.h"

namespace torchpq::TORCHPQ_SET {
namespace {

constexpr int64_t kCyclesPerMiss = 100;

}  // namespace

void map_ids(const CpuContext& /*context*/, const MapIds& args) {
  for (int64_t row = 0; row < args.rows; ++row) steps::enter(args.map, args.held[row], row);
}

void find_ids(const CpuContext& context, const FindIds& args) {
  std::fill_n(args.misses, 2, 0);
  for_each_range(context, args.count, 2 * kCyclesPerMiss, [&](Range items) {
    int64_t misses[2] = {};
    for (int64_t item = items.begin; item < items.end; ++item) {
      if (const int miss = steps::find_id(args, item); miss >= 0) ++misses[miss];
    }
    for (const int miss : {0, 1}) std::atomic_ref(args.misses[miss]) += misses[miss];
  });
}

void lists_of(const CpuContext& context, const ListsOf& args) {
  for_each_item(context, args.count, args.lists,
                [&](int64_t item) { args.found[item] = steps::list_of(args, item, 0, 1); });
}

void sort_few(const CpuContext& context, const SortFew& args) {
  for_each_item(context, args.count, args.count, [&](int64_t item) {
    steps::put_key(args, item, steps::keys_before(args, item, 0, 1));
  });
}

void place_rows(const CpuContext& /*context*/, const PlaceRows& args) {
  std::copy_n(args.ends, args.lists, args.new_ends);
  int64_t overflows = 0;
  for (int64_t item = 0; item < args.count; ++item) {
    if (steps::place_row(args, item)) ++overflows;
  }
  *args.overflows = overflows;
}

void vacate_rows(const CpuContext& context, const VacateRows& args) {
  std::copy_n(args.ends, args.lists, args.new_ends);
  for_each_item(context, args.count, 200, [&](int64_t item) { steps::vacate_row(args, item); });
}

void write_rows(const CpuContext& context, const WriteRows& args) {
  for (int64_t item = 0; item < args.count; ++item) steps::write_id(args, item);
  for (int64_t number = 0; number < args.column_count; ++number) {
    const ColumnWrite& write = args.columns[number];
    for_each_item(context, args.count, kCyclesPerMiss + write.bytes / 8, [&](int64_t item) {
      if (!steps::is_within(args.targets[item], args.rows)) return;
      uint8_t* target = write.column + args.targets[item] * write.bytes;
      if (write.values == nullptr) {
        std::memset(target, 0, write.bytes);
      } else {
        std::memmove(target, write.values + item * write.bytes, write.bytes);
      }
    });
  }
}

}  // namespace torchpq::TORCHPQ_SET
