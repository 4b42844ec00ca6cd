#include "ir/mesh.h"

#include <algorithm>
#include <set>

namespace meshfuser {

std::optional<int> mesh_axis(ParallelType type) {
  if (type == ParallelType::mesh_x) return -1;
  if (type == ParallelType::mesh_y) return -2;
  if (type == ParallelType::mesh_z) return -3;
  return std::nullopt;
}

std::string mesh_axis_name(int axis) { return -3 <= axis && axis < 0 ? str("xyz"[-axis - 1]) : str(axis); }

DeviceMesh::DeviceMesh(std::vector<int64_t> ranks, Integers shape)
    : ranks_(std::move(ranks)), shape_(std::move(shape)) {
  require(!ranks_.empty() && !shape_.empty(), "a DeviceMesh needs at least one rank and one axis");
  require(ranks_.size() <= kMaxRanks, "a DeviceMesh has at most ", kMaxRanks, " ranks, but got ",
          ranks_.size());
  int64_t size = 1;
  for (int64_t extent : shape_) size = (size * maximum(extent, 0)).bits;
  require(size == std::ssize(ranks_), "a DeviceMesh of shape [", join(shape_), "] needs ", size,
          " ranks, but got ", ranks_.size());
  std::set<int64_t> seen;
  for (int64_t rank : ranks_) {
    require(rank >= 0, "a DeviceMesh holds ranks, which start at 0, but got ", rank);
    require(seen.insert(rank).second, "a DeviceMesh holds each rank once, but got rank ", rank, " twice");
  }
}

bool DeviceMesh::contains(int64_t rank) const {
  return ranks_.empty() || std::ranges::find(ranks_, rank) != ranks_.end();
}

Integers DeviceMesh::coordinates_at(int64_t position) const {
  Integers coordinates(shape_.size());
  for (size_t axis = shape_.size(); axis-- > 0; position /= shape_[axis]) {
    coordinates[axis] = position % shape_[axis];
  }
  return coordinates;
}

Integers DeviceMesh::coordinates(int64_t rank) const {
  if (!contains(rank)) throw std::runtime_error(str("rank ", rank, " is not in ", to_string()));
  return coordinates_at(std::ranges::find(ranks_, rank) - ranks_.begin());
}

std::vector<int64_t> DeviceMesh::peers(int64_t rank, const std::vector<int>& axes) const {
  const Integers mine = coordinates(rank);
  std::vector<int64_t> peers;
  for (int64_t position = 0; position < std::ssize(ranks_); ++position) {
    Integers theirs = coordinates_at(position);
    for (int axis : axes) {
      const size_t free = wrap(axis, shape_.size(), "mesh axis");
      theirs[free] = mine[free];
    }
    if (theirs == mine) peers.push_back(ranks_[position]);
  }
  return peers;
}

std::string DeviceMesh::to_string() const {
  if (shape_.empty()) return "DeviceMesh{}";
  std::vector<std::string> items;
  for (int64_t rank : ranks_) items.push_back(str(rank));
  for (size_t axis = shape_.size(); axis-- > 0;) {
    std::vector<std::string> rows;
    for (auto row = items.begin(); row != items.end(); row += shape_[axis]) {
      rows.push_back(str("{", join(std::vector(row, row + shape_[axis]), " "), "}"));
    }
    items = std::move(rows);
  }
  return "DeviceMesh" + items[0];
}

}  // namespace meshfuser
