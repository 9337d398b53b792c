// Each cluster is summed by one thread, in float64 and in row order, so the bits always repeat.
#include <array>
#include <vector>

#include "kernels/codec.h"
#include "kernels/cpu/buffer.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// The sums of some clusters of some sub-quantizers.
class ClusterSums {
 public:
  ClusterSums(const CentroidMeans& args, Range subs, Range clusters)
      : args_(args),
        subs_(subs),
        clusters_(clusters),
        converted_(args.dsub),
        sums_(subs.size() * clusters.size() * args.dsub),
        totals_(subs.size() * clusters.size()) {}

  template <class T>
  void add_rows(const T* x) {
    // Few enough rows to stay in cache for all sub-quantizers, with enough members to prefetch.
    const int64_t rows = std::min(kMaxRows, 64 * args_.k / clusters_.size());
    for (int64_t first = 0; first < args_.rows; first += rows) {
      for (int64_t sub = subs_.begin; sub < subs_.end; ++sub) {
        add_members(x, sub, {first, std::min(first + rows, args_.rows)});
      }
    }
  }

  void write() const {
    for (int64_t slot = 0; slot < std::ssize(totals_); ++slot) {
      const int64_t cluster = (subs_.begin + slot / clusters_.size()) * args_.k + clusters_.begin +
                              slot % clusters_.size();
      const double total = totals_[slot];
      args_.totals[cluster] = static_cast<float>(total);
      for (int64_t i = 0; i < args_.dsub; ++i) {
        args_.means[cluster * args_.dsub + i] =
            total > 0 ? static_cast<float>(sums_[slot * args_.dsub + i] / total) : 0;
      }
    }
  }

 private:
  static constexpr int64_t kMaxRows = 2048;

  template <class T>
  void add_members(const T* x, int64_t sub, Range rows) {
    const int64_t first_slot = (sub - subs_.begin) * clusters_.size() - clusters_.begin;
    std::array<int64_t, kMaxRows> members;
    int64_t count = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      members[count] = row * args_.m + sub;
      const auto place = static_cast<uint64_t>(args_.labels[members[count]] - clusters_.begin);
      count += place < static_cast<uint64_t>(clusters_.size());
    }
    with_constant<2, 4, 8>(args_.dsub, [&](auto dsub) {
      for (int64_t i = 0; i < count; ++i) {
        constexpr int64_t kAhead = 6;
        if (dsub >= 16) {
          prefetch(x + members[std::min(i + kAhead, count - 1)] * dsub,
                   std::min<int64_t>(dsub * int64_t{sizeof(T)}, 512));
        }
        const int64_t at = members[i];
        const int64_t slot = first_slot + args_.labels[at];
        const double weight = args_.weights != nullptr ? args_.weights[at] : 1;
        totals_[slot] += weight;
        add_weighted(as_floats(x + at * dsub), dsub, weight, &sums_[slot * dsub]);
      }
    });
  }

  static void add_weighted(const float* values, auto count, double weight, double* sums) {
    for (int64_t i = 0; i < count; ++i) sums[i] += weight * values[i];
  }

  template <class T>
  const float* as_floats(const T* values) {
    if constexpr (std::is_same_v<T, float>) return values;
    for_each_vector(args_.dsub, [&](int64_t i, auto lanes) {
      store(&converted_[i], load_floats(values + i, lanes));
    });
    return converted_.data();
  }

  const CentroidMeans& args_;
  Range subs_;
  Range clusters_;
  Buffer<float> converted_;
  std::vector<double> sums_;  // (subs, clusters, dsub)
  std::vector<double> totals_;
};

}  // namespace

void centroid_means(const CpuContext& context, const CentroidMeans& args) {
  constexpr int64_t kMaxSums = 1 << 18;
  const int64_t threads = threads_for(context, static_cast<double>((args.rows + args.k) * args.m) *
                                                   (8 + static_cast<double>(args.dsub) / 2));
  const int64_t sums_per_sub = args.k * (args.dsub + 4);
  const int64_t sub_parts = std::min(args.m, std::max(threads, args.m * sums_per_sub / kMaxSums));
  const int64_t cluster_parts =
      std::min(args.k, std::max(ceil_div(threads, sub_parts), sums_per_sub / kMaxSums));
  run_workers(context, threads, sub_parts * cluster_parts, [&](Queue& queue) {
    for (int64_t item = 0; queue.take(item);) {
      ClusterSums sums(args, Range{0, args.m}.part(item / cluster_parts, sub_parts),
                       Range{0, args.k}.part(item % cluster_parts, cluster_parts));
      with_type(args.x, [&](const auto* x) { sums.add_rows(x); });
      sums.write();
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
