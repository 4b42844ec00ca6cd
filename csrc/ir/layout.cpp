#include "ir/layout.h"

namespace meshfuser {
namespace {

Region everything(const Shape& shape) {
  Region region;
  for (int64_t extent : shape) region.push_back(extent > 0 ? Runs{{0, extent}} : Runs{});
  return region;
}

// "@x" for the usual equal chunks; otherwise the formula, as in "@x(%6/3)".
std::string describe(const Cut& cut, int axis, int64_t extent, int64_t parts) {
  const std::string name = "@" + mesh_axis_name(axis);
  if (cut.periods.empty() && (!cut.block || extent == 0 || cut.block == ceil_div(extent, parts))) return name;
  std::string formula;
  for (int64_t period : cut.periods) formula += str("%", period);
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

Region Layout::region(const Shape& shape, int64_t rank) const {
  if (!mesh_.contains(rank)) return Region(shape.size());
  Region region = everything(shape);
  const Shape coordinates = mesh_.coordinates(rank);
  for (size_t axis = 0; axis < placements_.size(); ++axis) {
    if (const Cut* cut = std::get_if<Cut>(&placements_[axis])) {
      const size_t dim = wrap(cut->dim, shape.size(), "axis");
      region[dim] = intersect(region[dim], cut->owned(shape[dim], mesh_.shape()[axis], coordinates[axis]));
    }
  }
  if (window_) {
    const size_t dim = wrap(window_->cut.dim, shape.size(), "axis");
    const int64_t start =
        window_->ring ? coordinates[wrap(*window_->ring, coordinates.size(), "mesh axis")] : 0;
    const int64_t chunk = (start + window_->step) % window_->parts;
    region[dim] = intersect(region[dim], window_->cut.owned(shape[dim], window_->parts, chunk));
  }
  return region;
}

Shape Layout::local_shape(const Shape& shape, int64_t rank) const {
  Shape local;
  for (const Runs& runs : region(shape, rank)) local.push_back(count(runs));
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

bool Layout::equivalent(const Shape& shape, int axis, const Placement& other) const {
  const int64_t parts = mesh_.axis_size(axis);
  if (parts == 1 || at(axis) == other) return true;
  const Cut *a = std::get_if<Cut>(&at(axis)), *b = std::get_if<Cut>(&other);
  if (!a || !b || a->dim != b->dim) return false;
  const int64_t extent = shape[wrap(a->dim, shape.size(), "axis")];
  for (int64_t coordinate = 0; coordinate < parts; ++coordinate) {
    if (a->owned(extent, parts, coordinate) != b->owned(extent, parts, coordinate)) return false;
  }
  return true;
}

std::string Layout::to_string(const Shape& shape) const {
  std::vector<std::string> dims;
  for (int64_t extent : shape) dims.push_back(str(extent));
  std::string pending;
  for (int axis = -mesh_.ndim(); axis < 0; ++axis) {
    if (const Cut* cut = std::get_if<Cut>(&at(axis))) {
      const size_t dim = wrap(cut->dim, shape.size(), "axis");
      dims[dim] += describe(*cut, axis, shape[dim], mesh_.axis_size(axis));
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
