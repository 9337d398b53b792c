// Every other source in this folder is compiled once for each instruction set, into a namespace of
// that name. This one is compiled once, and chooses between them.
#include <algorithm>
#include <array>
#include <atomic>
#include <stdexcept>

#include "kernels/adc_scan.h"
#include "kernels/adc_table.h"
#include "kernels/argmax.h"
#include "kernels/build_info.h"
#include "kernels/centroid_means.h"
#include "kernels/hamming_topk.h"
#include "kernels/ivfpq_search.h"
#include "kernels/knn.h"
#include "kernels/l2norm.h"
#include "kernels/lsh_encode.h"
#include "kernels/pack_codes.h"
#include "kernels/pq_decode.h"
#include "kernels/pq_encode.h"
#include "kernels/pq_search.h"
#include "kernels/unpack_codes.h"

namespace torchpq {

// The features tested here are those that setup.py compiles each set with. F16C comes with FMA.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets{"portable"};
#ifdef __x86_64__
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2"))) {
    return sets;
  }
  sets.emplace_back("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
      __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vpopcntdq")) {
    sets.emplace_back("avx512");
  }
#endif
  return sets;
}

namespace {

// An index into instruction_sets().
std::atomic<size_t>& chosen_set() {
  static std::atomic<size_t> chosen = instruction_sets().size() - 1;
  return chosen;
}

}  // namespace

std::string instruction_set() { return instruction_sets()[chosen_set()]; }

void use_instruction_set(const std::string& name) {
  const std::vector<std::string> sets = instruction_sets();
  const auto found = std::ranges::find(sets, name);
  if (found == sets.end()) {
    std::string message = "the instruction set must be one of ";
    for (const std::string& set : sets) message += set + ", ";
    throw std::invalid_argument(message + "got " + name);
  }
  chosen_set() = found - sets.begin();
}

#ifdef __x86_64__
#define TORCHPQ_EACH_SET(apply, op) apply(portable, op) apply(avx2, op) apply(avx512, op)
#else
#define TORCHPQ_EACH_SET(apply, op) apply(portable, op)
#endif
#define TORCHPQ_DECLARE(set, op) \
  namespace set {                \
  op##_kernel op;                \
  }
#define TORCHPQ_ADDRESS(set, op) &set::op,
#define TORCHPQ_DISPATCH(op, Args)                                                  \
  using op##_kernel = void(const CpuContext&, const Args&);                         \
  TORCHPQ_EACH_SET(TORCHPQ_DECLARE, op)                                             \
  void op(CpuContext& context, const Args& args) {                                  \
    std::array{TORCHPQ_EACH_SET(TORCHPQ_ADDRESS, op)}[chosen_set()](context, args); \
  }

// NOLINTBEGIN(misc-const-correctness): the contracts fix the signature.
TORCHPQ_DISPATCH(adc_scan, AdcScan)
TORCHPQ_DISPATCH(adc_table, AdcTable)
TORCHPQ_DISPATCH(argmax, Argmax)
TORCHPQ_DISPATCH(centroid_means, CentroidMeans)
TORCHPQ_DISPATCH(hamming_topk, HammingTopk)
TORCHPQ_DISPATCH(ivfpq_search, IvfpqSearch)
TORCHPQ_DISPATCH(knn, Knn)
TORCHPQ_DISPATCH(l2norm, L2norm)
TORCHPQ_DISPATCH(lsh_encode, LshEncode)
TORCHPQ_DISPATCH(pack_codes, PackCodes)
TORCHPQ_DISPATCH(pq_decode, PqDecode)
TORCHPQ_DISPATCH(pq_encode, PqEncode)
TORCHPQ_DISPATCH(pq_search, PqSearch)
TORCHPQ_DISPATCH(unpack_codes, UnpackCodes)
// NOLINTEND(misc-const-correctness)

}  // namespace torchpq
