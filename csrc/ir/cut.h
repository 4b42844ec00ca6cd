// How one tensor axis is dealt out along one mesh axis.
#pragma once

#include <optional>

#include "ir/base.h"

namespace meshfuser {

// Index ranges [begin, end), rising, disjoint and not touching.
using Runs = std::vector<std::pair<int64_t, int64_t>>;

int64_t count(const Runs& runs);
Runs intersect(const Runs& a, const Runs& b);
// Where the indices of `part` lie once the indices of `whole`, which contains them, are packed together.
Runs positions_within(const Runs& part, const Runs& whole);

// Index i of axis `dim` belongs to coordinate (i % periods[0] % periods[1] ...) / block.
// With no block, each piece that the periods leave is chunked by its own length, as DTensor does;
// that differs from a fixed block only where the last piece is short.
struct Cut {
  int dim = 0;
  std::vector<int64_t> periods;
  std::optional<int64_t> block;
  std::string cause;  // the annotation that it came from; no part of its identity

  bool operator==(const Cut& other) const {
    return dim == other.dim && periods == other.periods && block == other.block;
  }

  Runs owned(int64_t extent, int64_t parts, int64_t coordinate) const;
  Cut on(int other_dim) const { return {other_dim, periods, block, cause}; }
  // The same cut of an axis that has `stride` elements in place of each index.
  Cut scaled(int64_t stride) const;
  // The same cut within each stretch of `period` indices.
  Cut repeated(int64_t period) const;
  // The simplest form that deals out `extent` indices in the same way.
  Cut normalized(int64_t extent) const;
  // The cut of a reshaped tensor that leaves every element on its rank, if there is one.
  std::optional<Cut> reshaped(const Shape& from, const Shape& to) const;
};

}  // namespace meshfuser
