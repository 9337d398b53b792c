// Product and scalar quantization: codes, lookup tables, and the steps of k-means.
#pragma once

#include "kernels/context.h"
#include "kernels/types.h"

namespace torchpq {

// The codeword nearest to each sub-vector, by float32 sums of squared differences. Ties go to the
// lowest codeword, a NaN distance never wins, and 0 stands where all are NaN.
// k-means assigns through this kernel, with any ksub and 32 bits a code: an int32 array.
struct PqEncode {
  Floats x;  // (rows, m * dsub)
  int64_t rows;
  Codebook codebook;
  CodeFormat format;  // 1 to 16 bits, or 32
  uint8_t* codes;     // (rows, format.bytes())
};

void pq_encode(CpuContext& context, const PqEncode& args);
void pq_encode(CudaContext& context, const PqEncode& args);

// Each row less the centroid of its list.
struct Residuals {
  const float* x;          // (rows, width)
  const float* centroids;  // (any, width)
  const int32_t* lists;    // (rows), all in range
  int64_t rows;
  int64_t width;     // >= 1
  float* residuals;  // (rows, width)
};

void residuals(CpuContext& context, const Residuals& args);
void residuals(CudaContext& context, const Residuals& args);

// Copies codewords, so their dtype does not matter.
struct PqDecode {
  const uint8_t* codes;  // (rows, format.bytes())
  int64_t rows;
  CodeFormat format;
  const uint8_t* codebook;  // (m, 2**bits, codeword_bytes)
  int64_t codeword_bytes;   // even
  uint8_t* decoded;         // (rows, m, codeword_bytes)
};

void pq_decode(CpuContext& context, const PqDecode& args);
void pq_decode(CudaContext& context, const PqDecode& args);

// An index outside [0, 2**bits) throws on the CPU. CUDA, which cannot tell the host, clamps it.
struct PackCodes {
  const int64_t* indices;  // (rows, m)
  int64_t rows;
  CodeFormat format;
  uint8_t* codes;  // (rows, format.bytes())
};

void pack_codes(CpuContext& context, const PackCodes& args);
void pack_codes(CudaContext& context, const PackCodes& args);

// The inverse of pack_codes. Padding bits are ignored.
struct UnpackCodes {
  const uint8_t* codes;  // (rows, format.bytes())
  int64_t rows;
  CodeFormat format;
  int64_t* indices;  // (rows, m)
};

void unpack_codes(CpuContext& context, const UnpackCodes& args);
void unpack_codes(CudaContext& context, const UnpackCodes& args);

// The score of each sub-vector of each query against each of its codewords.
struct AdcTable {
  const float* queries;  // (count, m * dsub)
  int64_t count;
  Codebook codebook;
  Metric metric;
  float* table;  // (count, m, ksub)
};

void adc_table(CpuContext& context, const AdcTable& args);
void adc_table(CudaContext& context, const AdcTable& args);

// From a flat index over broadcast dimensions to the flat batch of one operand.
struct BatchMap {
  static constexpr int kMaxDims = 16;
  int dims = 0;  // innermost first
  int64_t sizes[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};

  constexpr int64_t operator[](int64_t batch) const {
    int64_t own = 0;
    for (int dim = 0; dim < dims; ++dim) {
      own += batch % sizes[dim] * strides[dim];
      batch /= sizes[dim];
    }
    return own;
  }
};

// For each query and row, the float32 sum of the table entries that the row's codes name.
// Broadcasting copies nothing: batch b reads table batch table_of[b] and codes batch codes_of[b].
struct AdcScan {
  Floats table;          // (table batches, queries, m, 2**bits)
  const uint8_t* codes;  // (codes batches, rows, format.bytes())
  int64_t batches;
  BatchMap table_of;
  BatchMap codes_of;
  int64_t queries;
  int64_t rows;
  CodeFormat format;
  float* scores;  // (batches, queries, rows)
};

void adc_scan(CpuContext& context, const AdcScan& args);
void adc_scan(CudaContext& context, const AdcScan& args);

// The update of m side-by-side k-means problems. The bits of the result depend on neither threads
// nor scheduling. A cluster of no weight gets zeros; a label outside [0, k) is skipped.
struct CentroidMeans {
  Floats x;      // (rows, m, dsub), finite
  int64_t rows;  // may be 0
  int64_t m;
  int64_t dsub;
  int64_t k;
  const int32_t* labels;  // (rows, m)
  const float* weights;   // (rows, m), finite and >= 0, or null for ones
  float* means;           // (m, k, dsub)
  float* totals;          // (m, k): the weight of each cluster
};

void centroid_means(CpuContext& context, const CentroidMeans& args);
void centroid_means(CudaContext& context, const CentroidMeans& args);

// Each row gets the scale max|x| / (2**(bits - 1) - 1), times the one of kClippings that leaves the
// least squared error if it has 4 bits. Integers are the nearest, ties to even. A row that is not
// finite gets zeros and a scale of NaN.
struct SqEncode {
  static constexpr int kClippings = 8;
  static constexpr float clipping(int i) { return 1 - static_cast<float>(i) / 16; }

  Floats x;  // (rows, format.m)
  int64_t rows;
  CodeFormat format;
  uint8_t* codes;  // (rows, format.bytes())
  float* scales;   // (rows)
};

void sq_encode(CpuContext& context, const SqEncode& args);
void sq_encode(CudaContext& context, const SqEncode& args);

struct SqDecode {
  ScalarCodes stored;
  int64_t rows;
  int64_t step;    // row i of the result is the stored row i * step
  float* decoded;  // (rows, format.m)
};

void sq_decode(CpuContext& context, const SqDecode& args);
void sq_decode(CudaContext& context, const SqDecode& args);

}  // namespace torchpq
