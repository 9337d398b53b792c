// Both ways of scanning add a row's entries in the order of the sub-quantizers: the same bits.
#include "kernels/codec.h"
#include "kernels/cpu/buffer.h"
#include "kernels/cpu/codes.h"
#include "kernels/cpu/floats.h"
#include "kernels/cpu/simd/transpose.h"
#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// The tables of up to kLanes queries of one batch, and the rows to score with them.
struct Job {
  int64_t first_entry;
  int64_t queries;
  const uint8_t* codes;
  Range rows;
  float* scores;  // of the first query, from row 0
};

float widen(float value) { return value; }

template <class T>
float widen(T value) {
  return load_floats(&value, 1)[0];
}

class JobRunner {
 public:
  JobRunner(const AdcScan& args, bool in_lanes)
      : args_(args), entries_(args.format.m << args.format.bits), in_lanes_(in_lanes) {
    // Converting a table repays itself only if most of it will be read.
    if (in_lanes) {
      lanes_ = Buffer<F32>(round_up(entries_, kLanes));
    } else if (args.table.dtype != Dtype::kFloat32 && 16 * args.rows >= 1 << args.format.bits &&
               entries_ <= 1 << 20) {
      converted_ = Buffer<float>(entries_);
    }
  }

  void run(const Job& job) {
    if (in_lanes_) return scan_in_lanes(job);
    if (converted_.data() == nullptr) {
      return with_type(args_.table, [&](const auto* table) { scan(job, table + job.first_entry); });
    }
    copy_floats(args_.table, job.first_entry, entries_, converted_.data());
    scan(job, converted_.data());
  }

 private:
  template <class T>
  void scan(const Job& job, const T* table) const {
    with_constant<4, 8>(args_.format.bits, [&](auto bits) {
      for (int64_t row = job.rows.begin; row < job.rows.end; row += kRowsAtOnce) {
        const auto sums = sum_entries<float>(
            job.codes, args_.format, bits, row, job.rows.end,
            [=](auto sub, auto code) { return widen((table + (sub << bits))[code]); });
        for (int64_t i = 0; i < kRowsAtOnce && row + i < job.rows.end; ++i)
          job.scores[row + i] = sums[i];
      }
    });
  }

  // With one query in each lane, one lookup serves them all.
  void scan_in_lanes(const Job& job) {
    std::array<F32, kLanes> square{};
    for (int64_t first = 0; first < entries_; first += kLanes) {
      with_type(args_.table, [&](const auto* table) {
        for (int64_t query = 0; query < job.queries; ++query) {
          square[query] =
              load_floats(table + job.first_entry + query * entries_ + first, entries_ - first);
        }
      });
      transpose_words(square.data(), kVectorBytes, kLanes, &lanes_[first], 1);
    }
    std::array<F32, kLanes> by_query;
    for (int64_t first = job.rows.begin; first < job.rows.end; first += kLanes) {
      with_constant<4, 8>(args_.format.bits, [&](auto bits) {
        for (int64_t i = 0; i < kLanes; i += kRowsAtOnce) {
          const auto sums = sum_entries<F32>(job.codes, args_.format, bits, first + i, job.rows.end,
                                             [=, table = lanes_.data()](auto sub, auto code) {
                                               return (table + (sub << bits))[code];
                                             });
          std::ranges::copy(sums, &square[i]);
        }
      });
      transpose_words(square.data(), kVectorBytes, job.queries, by_query.data(), 1);
      for (int64_t query = 0; query < job.queries; ++query) {
        store_first(job.scores + query * args_.rows + first, by_query[query], job.rows.end - first);
      }
    }
  }

  const AdcScan& args_;
  int64_t entries_;
  bool in_lanes_;
  Buffer<F32> lanes_;
  Buffer<float> converted_;
};

}  // namespace

void adc_scan(const CpuContext& context, const AdcScan& args) {
  constexpr int64_t kMaxLaneEntries = 1 << 17;
  const int64_t entries = args.format.m << args.format.bits;
  const int64_t ksub = int64_t{1} << args.format.bits;
  const bool in_lanes = args.queries >= 4 && args.rows >= 2 * ksub && entries <= kMaxLaneEntries;
  const int64_t group = in_lanes ? kLanes : 1;
  const int64_t groups = ceil_div(args.queries, group);
  const int64_t tables = args.batches * groups;
  const int64_t threads = threads_for(
      context, static_cast<double>(tables * args.rows) * static_cast<double>(args.format.m));
  const int64_t parts =
      std::clamp<int64_t>(args.rows / (4 * ksub), 1, ceil_div(4 * threads - 3, tables));

  run_workers(context, threads, tables * parts, [&](Queue& queue) {
    JobRunner runner(args, in_lanes);
    for (int64_t item = 0; queue.take(item);) {
      const int64_t batch = item / parts / groups;
      const int64_t query = item / parts % groups * group;
      runner.run({(args.table_of[batch] * args.queries + query) * entries,
                  std::min(group, args.queries - query),
                  args.codes + args.codes_of[batch] * args.rows * args.format.bytes(),
                  Range{0, args.rows}.part(item % parts, parts),
                  args.scores + (batch * args.queries + query) * args.rows});
    }
  });
}

}  // namespace torchpq::TORCHPQ_SET
