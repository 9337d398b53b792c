// From a Search to the Problems that the scans take. docs/cuda-kernels.md describes the steps.
#pragma once

#include <functional>

#include "kernels/cuda/search/problem.cuh"

namespace torchpq::cuda {

Problem unfiltered_problem(const Search& args);

inline bool is_filtered(const Filter& filter) {
  return !filter.conditions.empty() || filter.exclusion.width > 0 || filter.centroids != nullptr;
}

// Calls scan(job, its queries) for each batch of a filtered search. `width` is that of a query, in
// elements.
void for_filtered_batches(CudaContext& context, const Search& args, int64_t width, bool may_gather,
                          const std::function<void(const Job&, const Search&)>& scan);

// For plans.h. It waits for the GPU.
void tally_gathered(const Job& job);

}  // namespace torchpq::cuda
