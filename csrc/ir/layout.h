// Which rank holds which part of a tensor. All shard arithmetic is here and in cut.h.
#pragma once

#include <variant>

#include "ir/cut.h"
#include "ir/mesh.h"

namespace meshfuser {

struct Replicate {
  bool operator==(const Replicate&) const = default;
};

// The value is the reduction, by `op`, of what the ranks along the mesh axis hold.
struct Partial {
  std::string op;
  std::string cause;
  bool operator==(const Partial& other) const { return op == other.op; }
};

using Placement = std::variant<Replicate, Partial, Cut>;

// A set of elements: the product of one set of indices per axis.
using Region = std::vector<Runs>;

// One of the `parts` chunks that a stream loop works through. The cut deals indices out to steps instead
// of ranks. In a ring, a rank starts at its own coordinate along that mesh axis.
struct Window {
  Cut cut;
  int64_t parts;
  std::optional<int> ring;
  int64_t step = 0;
  bool operator==(const Window&) const = default;
};

// A mesh, and a placement for each of its axes. A rank holds the elements that every cut gives it,
// the window's included, in rising order and with no padding.
class Layout {
 public:
  Layout() = default;
  explicit Layout(DeviceMesh mesh) : mesh_(std::move(mesh)), placements_(mesh_.ndim()) {}
  Layout(DeviceMesh mesh, std::vector<Placement> placements);

  const DeviceMesh& mesh() const { return mesh_; }
  const std::vector<Placement>& placements() const { return placements_; }
  const Placement& at(int axis) const { return placements_[wrap(axis, placements_.size(), "mesh axis")]; }
  Layout with(int axis, Placement placement) const;
  const std::optional<Window>& window() const { return window_; }
  Layout within(std::optional<Window> window) const;

  // The global indices that `rank` holds; none if it is outside the mesh.
  Region region(const Shape& shape, int64_t rank) const;
  Runs runs(const Shape& shape, size_t dim, int64_t rank) const;
  Shape local_shape(const Shape& shape, int64_t rank) const;
  // The part of `rank`'s shard that `peer` holds under `other`, as indices into that shard.
  Region overlap(const Shape& shape, int64_t rank, const Layout& other, int64_t peer) const;
  // Whether two placements of one mesh axis put the same data on every rank.
  bool equivalent(const Shape& shape, int axis, const Placement& other) const;

  // The periods and blocks of its cuts, in order, and the same layout with others in their place.
  Shape numbers() const;
  Layout with_numbers(const Shape& numbers) const;

  bool operator==(const Layout&) const = default;
  // For example "[8@x, 4] sum(y)".
  std::string to_string(const Shape& shape) const;

 private:
  // One cut of an axis, and which of its parts a rank gets.
  struct Dealing {
    const Cut& cut;
    int64_t parts, coordinate;
  };
  std::vector<Size*> number_fields();
  std::vector<Dealing> dealings(const Shape& shape, size_t dim, int64_t rank) const;

  DeviceMesh mesh_;
  std::vector<Placement> placements_;
  std::optional<Window> window_;
};

}  // namespace meshfuser
