// Runs a scripted model that holds an index, with no Python, and prints the ids that it finds.
#include <torch/script.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: search MODEL INPUT...\n";
    return 2;
  }
  torch::jit::Module model = torch::jit::load(argv[1]);
  std::vector<torch::IValue> inputs;
  for (int i = 2; i < argc; ++i) {
    std::ifstream file(argv[i], std::ios::binary);
    const std::vector<char> saved(std::istreambuf_iterator<char>(file), {});
    inputs.push_back(torch::jit::pickle_load(saved));
  }

  const torch::NoGradGuard no_grad;
  const torch::Tensor ids = model.forward(inputs).toTuple()->elements()[1].toTensor().flatten();
  for (int64_t slot = 0; slot < ids.numel(); ++slot) std::cout << ids[slot].item<int64_t>() << '\n';
}
