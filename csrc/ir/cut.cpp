#include "ir/cut.h"

#include <algorithm>
#include <span>

namespace meshfuser {
namespace {

void append(Runs& runs, int64_t begin, int64_t end) {
  if (begin >= end) return;
  if (!runs.empty() && runs.back().second == begin) {
    runs.back().second = end;
  } else {
    runs.emplace_back(begin, end);
  }
}

template <class Visit>
void for_each_piece(int64_t begin, int64_t length, std::span<const int64_t> periods, const Visit& visit) {
  if (periods.empty()) return visit(begin, length);
  for (int64_t offset = 0; offset < length; offset += periods[0]) {
    for_each_piece(begin + offset, std::min(periods[0], length - offset), periods.subspan(1), visit);
  }
}

// The number of elements under each axis and, first, in all. An empty axis counts as one,
// so that a tensor is sharded alike whether or not it has elements.
Shape spans(const Shape& shape) {
  Shape spans(shape.size() + 1, 1);
  for (size_t dim = shape.size(); dim-- > 0;) {
    spans[dim] = multiply(spans[dim + 1], std::max<int64_t>(shape[dim], 1));
  }
  return spans;
}

}  // namespace

int64_t count(const Runs& runs) {
  int64_t total = 0;
  for (auto [begin, end] : runs) total += end - begin;
  return total;
}

Runs intersect(const Runs& a, const Runs& b) {
  Runs both;
  for (size_t i = 0, j = 0; i < a.size() && j < b.size(); a[i].second < b[j].second ? ++i : ++j) {
    append(both, std::max(a[i].first, b[j].first), std::min(a[i].second, b[j].second));
  }
  return both;
}

Runs positions_within(const Runs& part, const Runs& whole) {
  Runs positions;
  int64_t before = 0;
  auto run = whole.begin();
  for (auto [begin, end] : part) {
    for (; run->second < end; ++run) before += run->second - run->first;
    append(positions, before + begin - run->first, before + end - run->first);
  }
  return positions;
}

Runs Cut::owned(int64_t extent, int64_t parts, int64_t coordinate) const {
  Runs runs;
  require(periods.empty() || size_t(extent / std::ranges::min(periods)) <= kMaxStripes,
          "an axis is cut into at most ", kMaxStripes, " stripes, which one of ", extent,
          " would exceed. Split it in larger blocks");
  for_each_piece(0, extent, periods, [&](int64_t begin, int64_t length) {
    const int64_t size = block.value_or(ceil_div(length, parts));
    const int64_t first = std::min(multiply(coordinate, size), length);
    append(runs, begin + first, begin + first + std::min(size, length - first));
  });
  return runs;
}

Cut Cut::scaled(int64_t stride) const {
  require(block.has_value(), "a cut without a fixed block cannot be scaled");
  Cut result = *this;
  for (int64_t& period : result.periods) period = multiply(period, stride);
  result.block = multiply(*block, stride);
  return result;
}

Cut Cut::repeated(int64_t period) const {
  Cut result = *this;
  result.periods.insert(result.periods.begin(), std::max<int64_t>(period, 1));
  return result;
}

Cut Cut::normalized(int64_t extent) const {
  Cut result{dim, {}, block, cause};
  int64_t span = std::max<int64_t>(extent, 1);
  for (int64_t period : periods) {
    if (period >= span) continue;
    while (!result.periods.empty() && result.periods.back() % period == 0) result.periods.pop_back();
    result.periods.push_back(span = period);
  }
  if (block && *block > span) result.block = span;
  return result;
}

std::optional<Cut> Cut::reshaped(const Shape& from, const Shape& to) const {
  const size_t source = wrap(dim, from.size(), "axis");
  const Shape before = spans(from), after = spans(to);
  const bool empty = std::ranges::count(from, 0) > 0;
  if (before[0] != after[0] || (empty && std::ranges::count(to, 0) == 0)) return std::nullopt;

  // Several axes fit only if the cut leaves everything on one rank. Prefer one that resembles the source.
  std::optional<Cut> found;
  for (size_t target = to.size(); target-- > 0;) {
    const int64_t span = after[target], stride = after[target + 1];
    if (span == before[source] && to[target] == from[source]) return on(target);
    if (!block || (found && (to[found->dim] != 1 || from[source] == 1))) continue;

    Cut flat = repeated(from[source]).scaled(before[source + 1]).normalized(before[0]);
    const auto whole = [&](int64_t elements) { return elements % stride == 0; };
    const int64_t first_period = flat.periods.empty() ? before[0] : flat.periods[0];
    if (span % first_period != 0 || !whole(*flat.block) || !std::ranges::all_of(flat.periods, whole))
      continue;
    for (int64_t& period : flat.periods) period /= stride;
    *flat.block /= stride;
    found = flat.on(target).normalized(to[target]);
  }
  return found;
}

}  // namespace meshfuser
