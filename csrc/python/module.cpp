#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels/build_info.h"
#include "kernels/plans.h"

#ifndef TORCHPQ_CUDA_ARCHITECTURES
#define TORCHPQ_CUDA_ARCHITECTURES ""
#endif

PYBIND11_MODULE(_C, module) {
  module.attr("compiler") = __VERSION__;
  module.attr("cuda_architectures") = TORCHPQ_CUDA_ARCHITECTURES;
  module.def("instruction_sets", &torchpq::instruction_sets);
  module.def("instruction_set", &torchpq::instruction_set);
  module.def("use_instruction_set", &torchpq::use_instruction_set);

  using torchpq::ScanChoice;
  pybind11::enum_<ScanChoice>(module, "CudaScan")
      .value("fastest", ScanChoice::kFastest)
      .value("exact", ScanChoice::kExact)
      .value("bounded", ScanChoice::kBoundedWherePossible)
      .value("integer", ScanChoice::kIntegerWherePossible);
  module.def("use_cuda_scan", &torchpq::choose_scan);
  module.def("start_counting", &torchpq::start_counting);
  module.def("stop_counting", &torchpq::stop_counting);
}
