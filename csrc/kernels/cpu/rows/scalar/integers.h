// The method for scalar codes: it rules rows out by the product of their integers, as they are
// stored, with a query that is rounded to bytes. docs/cpu-kernels.md proves the bound.
#pragma once

#include "kernels/cpu/search/exact.h"

namespace torchpq::TORCHPQ_SET {

class IntegerMethod final : public Method {
 public:
  IntegerMethod(const VectorSearch& search, const Vectors& vectors, const Method& finer,
                const ScalarCodes& stored, const Search& args)
      : search(search), vectors(vectors), finer(finer), stored(stored), args(args) {}

  const char* name() const override { return "integers"; }
  Cycles cycles() const override;
  std::unique_ptr<Scanner> scanner() const override;

  const VectorSearch& search;
  const Vectors& vectors;
  const Method& finer;  // for lists in which bytes rule out too little; it needs no preparing
  const ScalarCodes& stored;
  const Search& args;
};

}  // namespace torchpq::TORCHPQ_SET
