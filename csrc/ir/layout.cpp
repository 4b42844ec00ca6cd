#include "ir/layout.h"

namespace meshfuser {
namespace {

// "@x" for the usual equal chunks; otherwise the formula, as in "@x(%6/3)".
std::string describe(const Cut& cut, int axis, int64_t extent, int64_t parts) {
  const std::string name = "@" + mesh_axis_name(axis);
  if (cut.periods.empty() && (!cut.block || extent == 0 || cut.block->bits == ceil_div(extent, parts).bits))
    return name;
  std::string formula;
  for (const Size& period : cut.periods) formula += str("%", period);
  return str(name, "(", formula, cut.block ? str("/", *cut.block) : "", ")");
}

}  // namespace

Layout::Layout(DeviceMesh mesh, std::vector<Placement> placements)
    : mesh_(std::move(mesh)), placements_(std::move(placements)) {
  require(std::ssize(placements_) == mesh_.ndim(), "a mesh with ", mesh_.ndim(),
          " axes needs as many placements, but got ", placements_.size());
}

Layout Layout::with(int axis, Placement placement) const {
  Layout result = *this;
  result.placements_[wrap(axis, placements_.size(), "mesh axis")] = std::move(placement);
  return result;
}

Layout Layout::within(std::optional<Window> window) const {
  Layout result = *this;
  result.window_ = std::move(window);
  return result;
}

std::vector<Layout::Dealing> Layout::dealings(const Shape& shape, size_t dim, int64_t rank) const {
  std::vector<Dealing> found;
  const auto cuts_dim = [&](const Cut& cut) { return wrap(cut.dim, shape.size(), "axis") == dim; };
  for (size_t axis = 0; axis < placements_.size(); ++axis) {
    const Cut* cut = std::get_if<Cut>(&placements_[axis]);
    if (cut && cuts_dim(*cut)) found.push_back({*cut, mesh_.shape()[axis], mesh_.coordinates(rank)[axis]});
  }
  if (window_ && cuts_dim(window_->cut)) {
    const auto ring = window_->ring;
    const int64_t start = ring ? mesh_.coordinates(rank)[wrap(*ring, mesh_.ndim(), "mesh axis")] : 0;
    found.push_back({window_->cut, window_->parts, (start + window_->step) % window_->parts});
  }
  return found;
}

Runs Layout::runs(const Shape& shape, size_t dim, int64_t rank) const {
  if (!mesh_.contains(rank) || shape.at(dim) <= 0) return {};
  Runs held{{0, shape[dim]}};
  for (const auto& [cut, parts, coordinate] : dealings(shape, dim, rank)) {
    held = intersect(held, cut.owned(shape[dim], parts, coordinate));
  }
  return held;
}

Region Layout::region(const Shape& shape, int64_t rank) const {
  Region region;
  for (size_t dim = 0; dim < shape.size(); ++dim) region.push_back(runs(shape, dim, rank));
  return region;
}

Shape Layout::local_shape(const Shape& shape, int64_t rank) const {
  Shape local(shape.size());
  if (!mesh_.contains(rank)) return local;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const auto found = dealings(shape, dim, rank);
    const Size extent = maximum(shape[dim], 0);
    if (found.size() > 1) {
      local[dim] = count(runs(shape, dim, rank));
    } else {
      local[dim] = found.empty() ? extent : found[0].cut.share(extent, found[0].parts, found[0].coordinate);
    }
  }
  return local;
}

Region Layout::overlap(const Shape& shape, int64_t rank, const Layout& other, int64_t peer) const {
  Region mine = region(shape, rank);
  const Region theirs = other.region(shape, peer);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    mine[dim] = positions_within(intersect(mine[dim], theirs[dim]), mine[dim]);
  }
  return mine;
}

std::vector<Size*> Layout::number_fields() {
  std::vector<Size*> fields;
  const auto add = [&](Cut& cut) {
    for (Size& period : cut.periods) fields.push_back(&period);
    if (cut.block) fields.push_back(&*cut.block);
  };
  for (Placement& placement : placements_) {
    if (Cut* cut = std::get_if<Cut>(&placement)) add(*cut);
  }
  if (window_) add(window_->cut);
  return fields;
}

Shape Layout::numbers() const {
  Layout copy = *this;
  Shape found;
  for (const Size* field : copy.number_fields()) found.push_back(*field);
  return found;
}

Layout Layout::with_numbers(const Shape& numbers) const {
  Layout result = *this;
  size_t next = 0;
  for (Size* field : result.number_fields()) *field = numbers.at(next++);
  return result;
}

bool Layout::equivalent(const Shape& shape, int axis, const Placement& other) const {
  const int64_t parts = mesh_.axis_size(axis);
  if (parts == 1 || at(axis) == other) return true;
  const Cut *a = std::get_if<Cut>(&at(axis)), *b = std::get_if<Cut>(&other);
  if (!a || !b || a->dim != b->dim) return false;
  const Size extent = shape[wrap(a->dim, shape.size(), "axis")];
  for (int64_t coordinate = 0; coordinate < parts; ++coordinate) {
    if (a->owned(extent, parts, coordinate) != b->owned(extent, parts, coordinate)) return false;
  }
  return true;
}

std::string Layout::to_string(const Shape& shape) const {
  std::vector<std::string> dims;
  for (const Size& extent : shape) dims.push_back(str(extent));
  std::string pending;
  for (int axis = -mesh_.ndim(); axis < 0; ++axis) {
    if (const Cut* cut = std::get_if<Cut>(&at(axis))) {
      const size_t dim = wrap(cut->dim, shape.size(), "axis");
      dims[dim] += describe(*cut, axis, shape[dim].bits, mesh_.axis_size(axis));
    } else if (const Partial* partial = std::get_if<Partial>(&at(axis))) {
      pending += str(" ", partial->op, "(", mesh_axis_name(axis), ")");
    }
  }
  if (window_) {
    const std::string start = window_->ring ? mesh_axis_name(*window_->ring) + "+" : "";
    dims[wrap(window_->cut.dim, shape.size(), "axis")] += str("#", start, window_->step, "/", window_->parts);
  }
  return str("[", join(dims), "]", pending);
}

}  // namespace meshfuser
