// Checksums of the inputs that several ranks must have been given alike.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/python.h"

namespace meshfuser {

// A hash of some memory. It guards against mistakes, not against an adversary.
uint64_t checksum(uintptr_t address, size_t bytes, uint64_t salt);

// A weighted sum of the checksums of some contiguous inputs, modulo 2^64.
class Checksum {
 public:
  void add_term(size_t position, size_t bytes, uint64_t salt, int64_t weight);
  uint64_t operator()(nb::list inputs) const;

 private:
  struct Term {
    size_t position, bytes;
    uint64_t salt, weight;
  };
  std::vector<Term> terms_;
};

}  // namespace meshfuser
