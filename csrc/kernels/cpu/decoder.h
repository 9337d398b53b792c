// Turns a row of codes into the entries that they name, side by side.
#pragma once

#include "kernels/types.h"

namespace torchpq::TORCHPQ_SET {

// Layout of `data`: (format.m, 2**format.bits, bytes).
struct Entries {
  const uint8_t* data;
  CodeFormat format;
  int64_t bytes;
};

class Decoder {
 public:
  explicit Decoder(Entries entries);

  // Writes format.m entries, and nothing beyond them.
  void operator()(const uint8_t* codes, void* to) const {
    decode_(entries_, codes, static_cast<uint8_t*>(to));
  }

  static double cycles_per_row(CodeFormat format, int64_t entry_bytes);

 private:
  Entries entries_;
  void (*decode_)(const Entries& entries, const uint8_t* codes, uint8_t* to) = nullptr;
};

}  // namespace torchpq::TORCHPQ_SET
