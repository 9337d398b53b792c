// Something that a method derives from the codebook before it can scan.
#pragma once

#include <functional>
#include <memory>

#include "kernels/cpu/threads.h"

namespace torchpq::TORCHPQ_SET {

// While it is small, each thread derives its own. That is faster than to wait for a shared one and
// then fetch it from the cache of another core.
template <class Derived>
class FromCodebook {
 public:
  // For Derived(context, arguments...), which takes time in proportion to `values`.
  template <class... Arguments>
  explicit FromCodebook(int64_t values, Arguments... arguments)
      : is_shared_(values > kMostOwnValues), derive_([=](const CpuContext& context) {
          return std::make_shared<const Derived>(context, arguments...);
        }) {}

  // Must precede get(), which any thread may then call.
  void prepare(const CpuContext& context) {
    if (is_shared_) shared_ = derive_(context);
  }

  std::shared_ptr<const Derived> get() const {
    return is_shared_ ? shared_ : derive_(SerialContext());
  }

 private:
  static constexpr int64_t kMostOwnValues = 1 << 17;

  bool is_shared_;
  std::function<std::shared_ptr<const Derived>(const CpuContext&)> derive_;
  std::shared_ptr<const Derived> shared_;
};

}  // namespace torchpq::TORCHPQ_SET
