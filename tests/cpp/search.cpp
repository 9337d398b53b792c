// Runs a scripted model that holds an index, with no Python, and prints the ids that it finds.
#include <torch/script.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: search MODEL QUERIES\n";
    return 2;
  }
  torch::jit::Module model = torch::jit::load(argv[1]);
  std::ifstream file(argv[2], std::ios::binary);
  const std::vector<char> saved(std::istreambuf_iterator<char>(file), {});
  const torch::Tensor queries = torch::jit::pickle_load(saved).toTensor();

  const torch::NoGradGuard no_grad;
  const torch::Tensor ids = model.forward({queries}).toTuple()->elements()[1].toTensor().flatten();
  for (int64_t slot = 0; slot < ids.numel(); ++slot) std::cout << ids[slot].item<int64_t>() << '\n';
}
