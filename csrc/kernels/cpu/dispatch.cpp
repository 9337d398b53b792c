// Every other source in this folder is compiled once for each instruction set, into a namespace of
// that name. This one is compiled once, and chooses between them.
#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "kernels/attention.h"
#include "kernels/build_info.h"
#include "kernels/codec.h"
#include "kernels/gradients.h"
#include "kernels/quantizer.h"
#include "kernels/rowwise.h"
#include "kernels/search.h"
#include "kernels/storage.h"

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
#define TORCHPQ_EACH_SET(apply, ...) \
  apply(portable, __VA_ARGS__) apply(avx2, __VA_ARGS__) apply(avx512, __VA_ARGS__)
#else
#define TORCHPQ_EACH_SET(apply, ...) apply(portable, __VA_ARGS__)
#endif
#define TORCHPQ_DECLARE(set, op, ...)      \
  namespace set {                          \
  void op(const CpuContext&, __VA_ARGS__); \
  }
#define TORCHPQ_ADDRESS(set, op) &set::op,
#define TORCHPQ_DEFINE(op, arguments, ...)                                                       \
  TORCHPQ_EACH_SET(TORCHPQ_DECLARE, op, __VA_ARGS__)                                             \
  void op(CpuContext& context, __VA_ARGS__) {                                                    \
    void (*kernels[])(const CpuContext&, __VA_ARGS__) = {TORCHPQ_EACH_SET(TORCHPQ_ADDRESS, op)}; \
    kernels[chosen_set()] arguments;                                                             \
  }
#define TORCHPQ_DISPATCH(op, Args) TORCHPQ_DEFINE(op, (context, args), const Args& args)
#define TORCHPQ_DISPATCH_SEARCH(Rows) \
  TORCHPQ_DEFINE(search, (context, args, rows), const Search& args, const Rows& rows)

// NOLINTBEGIN(misc-const-correctness): the contracts fix the signature.
TORCHPQ_DISPATCH(adc_scan, AdcScan)
TORCHPQ_DISPATCH(adc_table, AdcTable)
TORCHPQ_DISPATCH(aim_codewords, AimCodewords)
TORCHPQ_DISPATCH(argmax, Argmax)
TORCHPQ_DISPATCH(centroid_means, CentroidMeans)
TORCHPQ_DISPATCH(codebook_gradients, CodebookGradients)
TORCHPQ_DISPATCH(find_ids, FindIds)
TORCHPQ_DISPATCH(find_revivals, FindRevivals)
TORCHPQ_DISPATCH(finish_stage, FinishStage)
TORCHPQ_DISPATCH(join_exact_tokens, JoinExactTokens)
TORCHPQ_DISPATCH(l2norm, L2norm)
TORCHPQ_DISPATCH(lists_of, ListsOf)
TORCHPQ_DISPATCH(sort_few, SortFew)
TORCHPQ_DISPATCH(lsh_encode, LshEncode)
TORCHPQ_DISPATCH(map_ids, MapIds)
TORCHPQ_DISPATCH(move_codewords, MoveCodewords)
TORCHPQ_DISPATCH(normalize, Normalize)
TORCHPQ_DISPATCH(pack_codes, PackCodes)
TORCHPQ_DISPATCH(place_rows, PlaceRows)
TORCHPQ_DISPATCH(pq_attention, PqAttention)
TORCHPQ_DISPATCH(pq_decode, PqDecode)
TORCHPQ_DISPATCH(pq_encode, PqEncode)
TORCHPQ_DISPATCH(query_gradients, QueryGradients)
TORCHPQ_DISPATCH(refine, Refinement)
TORCHPQ_DISPATCH(residuals, Residuals)
TORCHPQ_DISPATCH(rotate, Rotate)
TORCHPQ_DISPATCH(row_products, RowProducts)
TORCHPQ_DISPATCH(sq_decode, SqDecode)
TORCHPQ_DISPATCH(sq_encode, SqEncode)
TORCHPQ_DISPATCH(start_stages, StartStages)
TORCHPQ_DISPATCH(summarize_stages, SummarizeStages)
TORCHPQ_DISPATCH(take_rows, TakeRows)
TORCHPQ_DISPATCH(turn_queries, TurnQueries)
TORCHPQ_DISPATCH(unpack_codes, UnpackCodes)
TORCHPQ_DISPATCH(vacate_rows, VacateRows)
TORCHPQ_DISPATCH(write_rows, WriteRows)
TORCHPQ_DISPATCH_SEARCH(Bits)
TORCHPQ_DISPATCH_SEARCH(FineVectors)
TORCHPQ_DISPATCH_SEARCH(Points)
TORCHPQ_DISPATCH_SEARCH(PqCodes)
TORCHPQ_DISPATCH_SEARCH(ScalarCodes)
// NOLINTEND(misc-const-correctness)

}  // namespace torchpq
