// A tensor's logical, loop and allocation domains, and the schedule that relates them.
#pragma once

#include <map>
#include <memory>

#include "ir/layout.h"

namespace meshfuser {

enum class IterType { iteration, reduction, broadcast };

// One loop axis. It is a logical axis, or comes from others by a split or a merge.
struct IterDomain {
  using Ptr = std::shared_ptr<IterDomain>;

  struct Logical {
    size_t position;
  };
  // One half of a split. The half that was given `factor` has that extent and the other one
  // ceil(parent / factor), so the pair may overshoot the parent.
  struct Split {
    Ptr parent;
    int64_t factor;
    bool factor_is_inner;
    bool is_inner;
  };
  struct Merge {
    Ptr outer, inner;
  };

  std::variant<Logical, Split, Merge> source;
  Size extent;  // or kDynamic
  IterType type;
  ParallelType parallel_type = ParallelType::serial;
  std::string cause;        // who parallelized it
  std::optional<int> ring;  // the mesh axis whose coordinate is added to its index

  // Its extent once the logical axes have these.
  Size bound_extent(const Shape& logical) const;
  std::string to_string() const;
};

// Reduction axes stay in the domains of the op's own result, and every index here counts them.
class TensorDomain {
 public:
  using Axes = std::vector<IterDomain::Ptr>;

  TensorDomain() = default;
  TensorDomain(const Shape& extents, const std::vector<IterType>& types);

  const Axes& logical() const { return logical_; }
  const Axes& loop() const { return loop_; }
  const Axes& allocation() const { return allocation_.empty() ? logical_ : allocation_; }
  bool has_allocation() const { return !allocation_.empty(); }
  const IterDomain::Ptr& axis(int64_t index) const { return loop_[wrap(index, loop_.size(), "loop axis")]; }

  void split(int64_t index, int64_t factor, bool factor_is_inner);
  void merge(int64_t outer, int64_t inner);
  void reorder(const std::map<int64_t, int64_t>& old_to_new);
  void set_allocation(Axes axes);
  // Returns the domain of a producer that reduces only `indices`, which this one gives up.
  TensorDomain rfactor(const std::vector<int64_t>& indices);

  // The logical axes that take memory, outermost first, numbered without the reduction axes.
  std::vector<int> memory_order() const;
  // The mesh axis and cut of each device-parallel loop axis that comes from a reduction axis, or of each
  // that does not. A cut's dim is a logical position.
  std::vector<std::pair<int, Cut>> cuts(const Shape& logical_extents, const DeviceMesh& mesh,
                                        bool reduced) const;
  // The first step of the loop over the stream-parallel axis, if there is one.
  std::optional<Window> stream(const Shape& logical_extents) const;
  // For each logical axis, the number of ranks that share it out.
  Shape shard_counts(const DeviceMesh& mesh) const;

  std::string to_string() const;
  // Text that is equal only for equal schedules.
  std::string fingerprint() const;

 private:
  Axes logical_, loop_, allocation_;
  Axes root_;  // where the loop axes come from; differs from logical_ only for an rfactor's producer
};

}  // namespace meshfuser
