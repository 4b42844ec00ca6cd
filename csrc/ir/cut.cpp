#include "ir/cut.h"

#include <algorithm>
#include <span>

namespace meshfuser {
namespace {

void append(Runs& runs, Size begin, Size end) {
  if (begin >= end) return;
  if (!runs.empty() && runs.back().second == begin) {
    runs.back().second = end;
  } else {
    runs.emplace_back(begin, end);
  }
}

template <class Visit>
void for_each_piece(Size begin, Size length, std::span<const Size> periods, const Visit& visit) {
  if (periods.empty()) return visit(begin, length);
  for (Size offset = 0; offset < length; offset = offset + periods[0]) {
    for_each_piece(begin + offset, minimum(periods[0], length - offset), periods.subspan(1), visit);
  }
}

// The number of elements under each axis and, first, in all. An empty axis counts as one,
// so that a tensor is sharded alike whether or not it has elements.
Shape spans(const Shape& shape) {
  Shape spans(shape.size() + 1, 1);
  for (size_t dim = shape.size(); dim-- > 0;) {
    spans[dim] = spans[dim + 1] * maximum(shape[dim], 1);
  }
  return spans;
}

}  // namespace

Size count(const Runs& runs) {
  Size total = 0;
  for (auto [begin, end] : runs) total = total + (end - begin);
  return total;
}

Runs intersect(const Runs& a, const Runs& b) {
  Runs both;
  for (size_t i = 0, j = 0; i < a.size() && j < b.size(); a[i].second < b[j].second ? ++i : ++j) {
    append(both, maximum(a[i].first, b[j].first), minimum(a[i].second, b[j].second));
  }
  return both;
}

Runs positions_within(const Runs& part, const Runs& whole) {
  Runs positions;
  Size before = 0;
  auto run = whole.begin();
  for (auto [begin, end] : part) {
    for (; run->second < end; ++run) before = before + (run->second - run->first);
    append(positions, before + begin - run->first, before + end - run->first);
  }
  return positions;
}

Runs Cut::owned(Size extent, int64_t parts, int64_t coordinate) const {
  Runs runs;
  require(periods.empty() || extent / std::ranges::min(periods, std::less()) <= kMaxStripes,
          "an axis is cut into at most ", kMaxStripes, " stripes, which one of ", extent,
          " would exceed. Split it in larger blocks");
  for_each_piece(0, extent, periods, [&](Size begin, Size length) {
    const Size size = block.value_or(ceil_div(length, parts));
    const Size first = minimum(coordinate * size, length);
    append(runs, begin + first, begin + first + minimum(size, length - first));
  });
  return runs;
}

Size Cut::share(Size extent, int64_t parts, int64_t coordinate) const {
  if (periods.empty()) {
    const Size size = block.value_or(ceil_div(extent, parts));
    return minimum(size, extent - minimum(coordinate * size, extent));
  }
  const Cut inner{dim, {periods.begin() + 1, periods.end()}, block};
  return extent / periods[0] * inner.share(periods[0], parts, coordinate) +
         inner.share(extent % periods[0], parts, coordinate);
}

Cut Cut::scaled(Size stride) const {
  require(block.has_value(), "a cut without a fixed block cannot be scaled");
  Cut result = *this;
  for (Size& period : result.periods) period = period * stride;
  result.block = *block * stride;
  return result;
}

Cut Cut::repeated(Size period) const {
  Cut result = *this;
  result.periods.insert(result.periods.begin(), maximum(period, 1));
  return result;
}

Cut Cut::normalized(Size extent) const {
  Cut result{dim, {}, block, cause};
  Size span = maximum(extent, 1);
  for (Size period : periods) {
    if (period >= span) continue;
    while (!result.periods.empty() && result.periods.back() % period == 0) result.periods.pop_back();
    result.periods.push_back(span = period);
  }
  if (block) result.block = minimum(*block, span);
  return result;
}

std::optional<Cut> Cut::reshaped(const Shape& from, const Shape& to) const {
  const size_t source = wrap(dim, from.size(), "axis");
  const Shape before = spans(from), after = spans(to);
  const bool empty = std::ranges::count(from, Size()) > 0;
  if (before[0] != after[0] || (empty && std::ranges::count(to, Size()) == 0)) return std::nullopt;

  // Several axes fit only if the cut leaves everything on one rank. Prefer one that resembles the source.
  std::optional<Cut> found;
  for (size_t target = to.size(); target-- > 0;) {
    const Size span = after[target], stride = after[target + 1];
    if (span == before[source] && to[target] == from[source]) return on(target);
    if (!block || (found && (to[found->dim] != 1 || from[source] == 1))) continue;

    Cut flat = repeated(from[source]).scaled(before[source + 1]).normalized(before[0]);
    const auto whole = [&](Size elements) { return elements % stride == 0; };
    const Size first_period = flat.periods.empty() ? before[0] : flat.periods[0];
    if (span % first_period != 0 || !whole(*flat.block) || !std::ranges::all_of(flat.periods, whole))
      continue;
    for (Size& period : flat.periods) period = period / stride;
    flat.block = *flat.block / stride;
    found = flat.on(target).normalized(to[target]);
  }
  return found;
}

}  // namespace meshfuser
