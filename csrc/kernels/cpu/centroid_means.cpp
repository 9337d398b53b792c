// Each cluster is summed by one thread, in float64 and in row order, so the bits always repeat.
#include "kernels/centroid_means.h"

#include <array>
#include <vector>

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
        stride_(round_up(args.dsub, kPiece)),
        sums_(subs.size() * clusters.size() * stride_),
        totals_(subs.size() * clusters.size()) {}

  template <class T>
  void add_rows(const T* x) {
    for (int64_t first = 0; first < args_.rows; first += kRows) {
      for (int64_t sub = subs_.begin; sub < subs_.end; ++sub) {
        add_members(x, sub, {first, std::min(first + kRows, args_.rows)});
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
            total > 0 ? static_cast<float>(sums_[slot * stride_ + i] / total) : 0;
      }
    }
  }

 private:
  static constexpr int64_t kRows = 256;
  static constexpr int64_t kPiece = std::min<int64_t>(4, kLanes / 2);

  template <class T>
  void add_members(const T* x, int64_t sub, Range rows) {
    const int64_t dsub = args_.dsub;
    std::array<int64_t, kRows> members;
    int64_t count = 0;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      members[count] = row * args_.m + sub;
      const auto place = static_cast<uint64_t>(args_.labels[members[count]] - clusters_.begin);
      count += place < static_cast<uint64_t>(clusters_.size());
    }
    for (int64_t i = 0; i < count; ++i) {
      constexpr int64_t kAhead = 6;
      prefetch(x + members[std::min(i + kAhead, count - 1)] * dsub,
               std::min<int64_t>(dsub * int64_t{sizeof(T)}, 512));
      const int64_t at = members[i];
      const int64_t slot =
          (sub - subs_.begin) * clusters_.size() + args_.labels[at] - clusters_.begin;
      const double weight = args_.weights != nullptr ? args_.weights[at] : 1;
      totals_[slot] += weight;
      double* sum = &sums_[slot * stride_];
      for (int64_t j = 0; j < dsub; j += kPiece) {
        using Doubles = Vector<double, kPiece>;
        const F32 values = load_floats(x + at * dsub + j, std::min(kPiece, dsub - j));
        const auto wide = __builtin_convertvector(load<Vector<float, kPiece>>(&values), Doubles);
        store(sum + j, load<Doubles>(sum + j) + weight * wide);
      }
    }
  }

  const CentroidMeans& args_;
  Range subs_;
  Range clusters_;
  int64_t stride_;
  std::vector<double> sums_;  // (subs, clusters, stride)
  std::vector<double> totals_;
};

}  // namespace

void centroid_means(CpuContext& context, const CentroidMeans& args) {
  constexpr int64_t kMaxSums = 1 << 18;
  const int64_t threads = threads_for(context, static_cast<double>((args.rows + args.k) * args.m) *
                                                   static_cast<double>(8 + args.dsub / 2));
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
