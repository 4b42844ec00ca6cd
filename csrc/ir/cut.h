// How one tensor axis is dealt out along one mesh axis.
#pragma once

#include <optional>

#include "ir/symbols.h"

namespace meshfuser {

// Index ranges [begin, end), rising, disjoint and not touching.
using Runs = std::vector<std::pair<Size, Size>>;

Size count(const Runs& runs);
Runs intersect(const Runs& a, const Runs& b);
// Where the indices of `part` lie once the indices of `whole`, which contains them, are packed together.
Runs positions_within(const Runs& part, const Runs& whole);

// Index i of axis `dim` belongs to coordinate (i % periods[0] % periods[1] ...) / block.
// With no block, each piece that the periods leave is chunked by its own length, as DTensor does;
// that differs from a fixed block only where the last piece is short.
//
// On two ranks, block 6 deals 12 indices as 0-5 and 6-11. Period 4 with block 2 deals them as 0 1 4 5 8 9 and
// 2 3 6 7 10 11, which gives each rank half of each of the three parts of a fused QKV weight.
struct Cut {
  int dim = 0;
  std::vector<Size> periods;
  std::optional<Size> block;
  std::string cause;  // the annotation that it came from; no part of its identity

  bool operator==(const Cut& other) const {
    return dim == other.dim && periods == other.periods && block == other.block;
  }

  Runs owned(Size extent, int64_t parts, int64_t coordinate) const;
  // How many indices `owned` gives. It records no condition, however many stripes there are.
  Size share(Size extent, int64_t parts, int64_t coordinate) const;
  Cut on(int other_dim) const { return {other_dim, periods, block, cause}; }
  // The same cut of an axis that has `stride` elements in place of each index.
  Cut scaled(Size stride) const;
  // The same cut within each stretch of `period` indices.
  Cut repeated(Size period) const;
  // The simplest form that deals out `extent` indices in the same way.
  Cut normalized(Size extent) const;
  // The cut of a reshaped tensor that leaves every element on its rank, if there is one. It restates the cut
  // over the flattened tensor, and then looks for an axis whose stride divides its numbers. So block 2 of the
  // last axis of [3, 4] is period 4 and block 2 of [12], and period 2 and block 1 of the first axis of [6,
  // 2].
  std::optional<Cut> reshaped(const Shape& from, const Shape& to) const;
};

}  // namespace meshfuser
