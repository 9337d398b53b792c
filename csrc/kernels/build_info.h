// All that the pybind11 module needs from the op library.
#pragma once

#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace torchpq {

// The instruction sets that both this build and this processor have, slowest ("portable") first.
std::vector<std::string> instruction_sets();

// The one the CPU kernels use: the fastest, until another is chosen for the whole process.
std::string instruction_set();
void use_instruction_set(const std::string& name);

}  // namespace torchpq
#pragma GCC visibility pop
