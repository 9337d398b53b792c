// Hopper's asynchronous product, wgmma, for each size of tile. Inline PTX must spell out every
// accumulator, hence the macros.
#pragma once

#include "kernels/cuda/tensor_cores.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
namespace torchpq::cuda {

// A matrix in shared memory, made of blocks of 8 by 16 bytes. All is in units of 16 bytes: where it
// starts, and how far its blocks lie apart along the axis that is summed and across it.
__device__ inline uint64_t describe(uint32_t start, uint32_t along, uint32_t across) {
  return uint64_t{across} << 32 | (start + (along << 16));
}

// Keeps the compiler from moving a register's uses across this point.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(uint4& value) {
  asm volatile("" : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)::"memory");
}

// From here until they are awaited, neither sums nor operands may be touched.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// All but those of the last kPending commits.
template <int kPending, class Sum, int kSums>
__device__ void await_products(Sum (&sums)[kSums]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  for (Sum& sum : sums) pin(sum);
}

// By each thread that wrote to a tile, before the barrier.
__device__ inline void publish_tile() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// clang-format off
#define TORCHPQ_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TORCHPQ_NAMES_16 TORCHPQ_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TORCHPQ_NAMES_32 TORCHPQ_NAMES_16 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TORCHPQ_NAMES_48 TORCHPQ_NAMES_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TORCHPQ_NAMES_64 TORCHPQ_NAMES_48 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TORCHPQ_NAMES_96 TORCHPQ_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TORCHPQ_NAMES_128 TORCHPQ_NAMES_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// `c` is the constraint.
#define TORCHPQ_BIND_8(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), \
                             c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define TORCHPQ_BIND_16(c, i) TORCHPQ_BIND_8(c, i), TORCHPQ_BIND_8(c, i + 8)
#define TORCHPQ_BIND_32(c, i) TORCHPQ_BIND_16(c, i), TORCHPQ_BIND_16(c, i + 16)
#define TORCHPQ_BIND_48(c, i) TORCHPQ_BIND_32(c, i), TORCHPQ_BIND_16(c, i + 32)
#define TORCHPQ_BIND_64(c, i) TORCHPQ_BIND_32(c, i), TORCHPQ_BIND_32(c, i + 32)
#define TORCHPQ_BIND_96(c, i) TORCHPQ_BIND_64(c, i), TORCHPQ_BIND_32(c, i + 64)
#define TORCHPQ_BIND_128(c, i) TORCHPQ_BIND_64(c, i), TORCHPQ_BIND_64(c, i + 64)

#define TORCHPQ_WGMMA(sums, vectors, inputs, c, types, flags, ...) \
  if constexpr (kSums == sums) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #vectors types \
                 " {" TORCHPQ_NAMES_##sums "}, " inputs ", " flags ";" \
                 : TORCHPQ_BIND_##sums(c, 0) : __VA_ARGS__)

#define TORCHPQ_WGMMA_OF_ANY_SIZE(...) \
  TORCHPQ_WGMMA_BY_SIZE(__VA_ARGS__, "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor))
#define TORCHPQ_WGMMA_BY_SIZE(...) \
  TORCHPQ_WGMMA(8, 16, "{%8,%9,%10,%11}, %12", __VA_ARGS__); \
  TORCHPQ_WGMMA(16, 32, "{%16,%17,%18,%19}, %20", __VA_ARGS__); \
  TORCHPQ_WGMMA(32, 64, "{%32,%33,%34,%35}, %36", __VA_ARGS__); \
  TORCHPQ_WGMMA(48, 96, "{%48,%49,%50,%51}, %52", __VA_ARGS__); \
  TORCHPQ_WGMMA(64, 128, "{%64,%65,%66,%67}, %68", __VA_ARGS__); \
  TORCHPQ_WGMMA(96, 192, "{%96,%97,%98,%99}, %100", __VA_ARGS__); \
  TORCHPQ_WGMMA(128, 256, "{%128,%129,%130,%131}, %132", __VA_ARGS__)

#define TORCHPQ_WGMMA_OF_TILES(c, types, flags) \
  TORCHPQ_WGMMA(8, 16, "%8, %9", c, types, flags, "l"(a), "l"(b)); \
  TORCHPQ_WGMMA(16, 32, "%16, %17", c, types, flags, "l"(a), "l"(b)); \
  TORCHPQ_WGMMA(32, 64, "%32, %33", c, types, flags, "l"(a), "l"(b)); \
  TORCHPQ_WGMMA(64, 128, "%64, %65", c, types, flags, "l"(a), "l"(b))
// clang-format on

// Operand A is in registers. The first flag says whether to add to d.
template <Operands kOperands, class Sum, int kSums>
__device__ void wgmma(Sum (&d)[kSums], uint4 a, uint64_t descriptor) {
  if constexpr (kOperands == Operands::kFloat16) {
    TORCHPQ_WGMMA_OF_ANY_SIZE("+f", "k16.f32.f16.f16", "1, 1, 1, 0");
  } else if constexpr (kOperands == Operands::kBfloat16) {
    TORCHPQ_WGMMA_OF_ANY_SIZE("=f", "k16.f32.bf16.bf16", "0, 1, 1, 0");
  } else if constexpr (kOperands == Operands::kInt8) {
    TORCHPQ_WGMMA_OF_ANY_SIZE("+r", "k32.s32.s8.s8", "1");
  } else if constexpr (kOperands == Operands::kInt8Terms) {
    TORCHPQ_WGMMA_OF_ANY_SIZE("=r", "k32.s32.s8.s8", "0");
  } else {
    TORCHPQ_WGMMA_OF_ANY_SIZE("+r", "k256.s32.b1.b1.and.popc", "1");
  }
}

// For either type of half precision, adding to d or replacing it.
#define TORCHPQ_WGMMA_OF_HALVES(form, flags)            \
  if constexpr (kOperands == Operands::kFloat16) {      \
    if (adds) {                                         \
      form("+f", "k16.f32.f16.f16", "1, 1, 1, " flags); \
    } else {                                            \
      form("=f", "k16.f32.f16.f16", "0, 1, 1, " flags); \
    }                                                   \
  } else if (adds) {                                    \
    form("+f", "k16.f32.bf16.bf16", "1, 1, 1, " flags); \
  } else {                                              \
    form("=f", "k16.f32.bf16.bf16", "0, 1, 1, " flags); \
  }

// The 16 bytes of operand B run across the axis that is summed.
template <Operands kOperands, int kSums>
__device__ void wgmma_transposed(float (&d)[kSums], uint4 a, uint64_t descriptor, bool adds) {
  TORCHPQ_WGMMA_OF_HALVES(TORCHPQ_WGMMA_OF_ANY_SIZE, "1")
}

// Both operands are in shared memory.
template <Operands kOperands, int kSums>
__device__ void wgmma_of_tiles(float (&d)[kSums], uint64_t a, uint64_t b, bool adds) {
  TORCHPQ_WGMMA_OF_HALVES(TORCHPQ_WGMMA_OF_TILES, "0, 0")
}

}  // namespace torchpq::cuda
#endif
