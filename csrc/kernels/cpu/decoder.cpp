#include "kernels/cpu/decoder.h"

#include "kernels/cpu/codes.h"

namespace torchpq::TORCHPQ_SET {
namespace {

// An entry is copied in pieces of a size known here, of which the last may overlap the one before.
template <class Bits, int64_t piece, bool one_piece>
[[gnu::flatten]] void decode(const Entries& entries, const uint8_t* codes, uint8_t* to) {
  Bits bits{};
  if constexpr (std::is_integral_v<Bits>) bits = entries.format.bits;
  const int64_t size = one_piece ? piece : entries.bytes;
  const uint8_t* own = entries.data;  // the entries of the sub-quantizer in hand
  for_each_code(codes, entries.format.m, bits, [&](int64_t /*sub*/, int64_t code) {
    const auto copy = [&](int64_t at) { std::memcpy(to + at, own + code * size + at, piece); };
    copy(0);
    if constexpr (piece == kVectorBytes) {
      for (int64_t at = piece; at < size - piece; at += piece) copy(at);
    }
    if constexpr (!one_piece) copy(size - piece);
    own += size << bits;
    to += size;
  });
}

}  // namespace

Decoder::Decoder(Entries entries) : entries_(entries) {
  with_constant<4, 8>(entries.format.bits, [&]<class Bits>(Bits /*bits*/) {
    unrolled<std::bit_width(uint64_t{kVectorBytes})>([&](auto power) {
      constexpr int64_t kPiece = int64_t{1} << power;
      if (entries.bytes == kPiece) decode_ = decode<Bits, kPiece, true>;
      if (entries.bytes > kPiece) decode_ = decode<Bits, kPiece, false>;
    });
  });
}

double Decoder::cycles_per_row(CodeFormat format, int64_t entry_bytes) {
  // Once the entries outgrow L2, each is a wait for memory.
  const double per_entry = (format.m * entry_bytes) << format.bits > 1 << 20 ? 3 : 0.5;
  return 5 + static_cast<double>(format.m) * (per_entry + static_cast<double>(entry_bytes) / 32);
}

}  // namespace torchpq::TORCHPQ_SET
