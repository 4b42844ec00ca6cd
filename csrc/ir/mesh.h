// Device meshes, and the parallel types that name their axes.
#pragma once

#include <optional>

#include "ir/symbols.h"

namespace meshfuser {

// The types after `stream` tune a kernel within one GPU. They are recorded and have no effect.
enum class ParallelType {
  serial,
  mesh_x,
  mesh_y,
  mesh_z,
  stream,
  grid_x,
  grid_y,
  grid_z,
  block_x,
  block_y,
  block_z,
  vectorize,
  unroll,
  unswitch,
  mma,
  tma,
};

// Mesh axes count from the end: x is -1, y is -2 and z is -3.
std::optional<int> mesh_axis(ParallelType type);
std::string mesh_axis_name(int axis);

// An n-D array of distinct ranks. The default one has no axes and stands for "no mesh":
// every rank has the whole tensor.
class DeviceMesh {
 public:
  DeviceMesh() = default;
  DeviceMesh(std::vector<int64_t> ranks, Integers shape);

  const std::vector<int64_t>& ranks() const { return ranks_; }
  const Integers& shape() const { return shape_; }
  int ndim() const { return static_cast<int>(shape_.size()); }
  int64_t axis_size(int axis) const { return shape_[wrap(axis, shape_.size(), "mesh axis")]; }

  bool contains(int64_t rank) const;
  Integers coordinates(int64_t rank) const;
  // The ranks whose coordinates differ from `rank`'s only along `axes`, in mesh order.
  std::vector<int64_t> peers(int64_t rank, const std::vector<int>& axes) const;

  bool operator==(const DeviceMesh&) const = default;
  std::string to_string() const;

 private:
  Integers coordinates_at(int64_t position) const;

  std::vector<int64_t> ranks_;
  Integers shape_;
};

}  // namespace meshfuser
