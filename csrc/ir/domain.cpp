#include "ir/domain.h"

#include <algorithm>
#include <set>

namespace meshfuser {
namespace {

using Logical = IterDomain::Logical;
using Split = IterDomain::Split;
using Merge = IterDomain::Merge;

Size half_extent(Size parent, int64_t factor, bool takes_factor) {
  return takes_factor ? factor : parent == kDynamic ? kDynamic : ceil_div(parent, factor);
}

void collect_sources(const IterDomain& axis, std::vector<const IterDomain*>& logical) {
  if (const auto* split = std::get_if<Split>(&axis.source)) {
    collect_sources(*split->parent, logical);
  } else if (const auto* merge = std::get_if<Merge>(&axis.source)) {
    collect_sources(*merge->outer, logical);
    collect_sources(*merge->inner, logical);
  } else if (std::ranges::find(logical, &axis) == logical.end()) {
    logical.push_back(&axis);
  }
}

// The logical axes that `axis` was made from, outermost first.
std::vector<const IterDomain*> sources(const IterDomain& axis) {
  std::vector<const IterDomain*> logical;
  collect_sources(axis, logical);
  return logical;
}

size_t position(const IterDomain* logical) { return std::get<Logical>(logical->source).position; }

// Restates a cut of `axis` as a cut of the logical axis that it comes from. If 12 is split into [3, 2, 2],
// block 1 of the middle axis is block 2 of its parent of extent 4, and so period 4 and block 2 of the 12.
Cut trace(const IterDomain& axis, const Cut& cut, const Shape& extents) {
  if (const auto* split = std::get_if<Split>(&axis.source)) {
    const Size inner =
        half_extent(split->parent->bound_extent(extents), split->factor, split->factor_is_inner);
    const Cut of_parent = split->is_inner ? cut.repeated(inner) : cut.scaled(maximum(inner, 1));
    return trace(*split->parent, of_parent, extents);
  }
  if (const auto* merge = std::get_if<Merge>(&axis.source)) {
    const Shape halves{merge->outer->bound_extent(extents), merge->inner->bound_extent(extents)};
    const auto half = cut.on(0).reshaped({axis.bound_extent(extents)}, halves);
    require(half.has_value(), "merges axes of extents ", halves[0], " and ", halves[1],
            " and cuts the result into blocks of ", *cut.block,
            ", which is not a cut of either axis. Split one axis instead, or reshape first");
    return trace(half->dim == 0 ? *merge->outer : *merge->inner, *half, extents);
  }
  return cut.on(position(&axis)).normalized(axis.bound_extent(extents));
}

std::string history(const IterDomain& axis) {
  std::string text = str(axis.to_string(), "~", axis.ring.value_or(0));
  if (const auto* split = std::get_if<Split>(&axis.source)) {
    return str(text, "=split(", history(*split->parent), split->factor, split->factor_is_inner,
               split->is_inner, ")");
  }
  if (const auto* merge = std::get_if<Merge>(&axis.source)) {
    return str(text, "=merge(", history(*merge->outer), history(*merge->inner), ")");
  }
  return str(text, "=", position(&axis), ";");
}

// The steps that a walk from `axis` to the logical axes takes. Several here recurse that way.
size_t transforms(const IterDomain& axis) {
  if (const auto* split = std::get_if<Split>(&axis.source)) return 1 + transforms(*split->parent);
  const auto* merge = std::get_if<Merge>(&axis.source);
  return merge ? 1 + transforms(*merge->outer) + transforms(*merge->inner) : 0;
}

void require_room_after(size_t count) {
  require(count < kMaxTransforms, "a loop axis comes from at most ", kMaxTransforms, " splits and merges");
}

int64_t checked_axis_size(const DeviceMesh& mesh, int axis) {
  const std::string type = "mesh_" + mesh_axis_name(axis);
  require(mesh.ndim() > 0, "has an axis parallelized on ", type,
          " but no mesh. Give it one with set_device_mesh");
  require(-axis <= mesh.ndim(), "has an axis parallelized on ", type, ", which needs a mesh of at least ",
          -axis, " axes, but ", mesh.to_string(), " has ", mesh.ndim(), ". Use mesh_x, or reshape the mesh");
  return mesh.axis_size(axis);
}

}  // namespace

Size IterDomain::bound_extent(const Shape& logical) const {
  if (const auto* split = std::get_if<Split>(&source)) {
    const bool takes_factor = split->is_inner == split->factor_is_inner;
    return half_extent(split->parent->bound_extent(logical), split->factor, takes_factor);
  }
  if (const auto* merge = std::get_if<Merge>(&source)) {
    return merge->outer->bound_extent(logical) * merge->inner->bound_extent(logical);
  }
  return logical.at(position(this));
}

std::string IterDomain::to_string() const {
  const std::string size = extent == kDynamic ? "?" : str(extent);
  std::string text =
      type == IterType::iteration ? size : str(type == IterType::reduction ? "r{" : "b{", size, "}");
  if (const auto axis = mesh_axis(parallel_type)) return str(mesh_axis_name(*axis), ":", text);
  return parallel_type == ParallelType::stream ? "stream:" + text : text;
}

TensorDomain::TensorDomain(const Shape& extents, const std::vector<IterType>& types) {
  require(extents.size() == types.size(), "a domain needs one type per extent");
  for (size_t i = 0; i < extents.size(); ++i) {
    logical_.push_back(std::make_shared<IterDomain>(IterDomain{Logical{i}, extents[i], types[i]}));
  }
  root_ = loop_ = logical_;
}

void TensorDomain::split(int64_t index, int64_t factor, bool factor_is_inner) {
  const size_t at = wrap(index, loop_.size(), "loop axis");
  const IterDomain::Ptr parent = loop_[at];
  require(factor > 0, "a split factor must be positive, but got ", factor);
  require(parent->parallel_type == ParallelType::serial, "loop axis ", index,
          " is already parallelized. Split first, then parallelize");
  require_room_after(transforms(*parent));
  const auto half = [&](bool is_inner) {
    const Size extent = half_extent(parent->extent, factor, is_inner == factor_is_inner);
    return std::make_shared<IterDomain>(
        IterDomain{Split{parent, factor, factor_is_inner, is_inner}, extent, parent->type});
  };
  loop_[at] = half(true);
  loop_.insert(loop_.begin() + at, half(false));
}

void TensorDomain::merge(int64_t outer, int64_t inner) {
  const size_t o = wrap(outer, loop_.size(), "loop axis"), i = wrap(inner, loop_.size(), "loop axis");
  const IterDomain::Ptr a = loop_[o], b = loop_[i];
  require(o != i, "loop axis ", outer, " cannot be merged with itself");
  require(a->parallel_type == ParallelType::serial && b->parallel_type == ParallelType::serial,
          "a parallelized axis cannot be merged. Merge first, then parallelize");
  require((a->type == IterType::reduction) == (b->type == IterType::reduction), "loop axes ", outer, " and ",
          inner, " cannot be merged, since only one of them is a reduction");
  require_room_after(transforms(*a) + transforms(*b));
  const Size extent = a->extent == kDynamic || b->extent == kDynamic ? kDynamic : a->extent * b->extent;
  const IterType type = a->type == IterType::broadcast ? b->type : a->type;
  loop_[std::min(o, i)] = std::make_shared<IterDomain>(IterDomain{Merge{a, b}, extent, type});
  loop_.erase(loop_.begin() + std::max(o, i));
}

void TensorDomain::reorder(const std::map<int64_t, int64_t>& old_to_new) {
  Axes rest = loop_, reordered(loop_.size());
  for (auto [from, to] : old_to_new) {
    auto &source = rest[wrap(from, loop_.size(), "loop axis")],
         &target = reordered[wrap(to, loop_.size(), "loop axis")];
    require(source && !target, "the move ", from, " -> ", to, " names an axis or a place twice");
    std::swap(source, target);
  }
  std::erase(rest, nullptr);
  auto next = rest.begin();
  for (auto& axis : reordered) {
    if (!axis) axis = *next++;
  }
  loop_ = std::move(reordered);
}

void TensorDomain::set_allocation(Axes axes) {
  std::set<const IterDomain*> covered;
  for (const auto& axis : axes) {
    require(axis != nullptr, "an allocation domain holds IterDomains");
    require(std::ranges::count(axes, axis) == 1, "the allocation domain names ", axis->to_string(), " twice");
    for (const IterDomain* source : sources(*axis)) {
      require(position(source) < root_.size() && root_[position(source)].get() == source, "the axis ",
              axis->to_string(), " in the allocation domain belongs to another tensor");
      covered.insert(source);
    }
  }
  for (const auto& axis : root_) {
    require(axis->type != IterType::iteration || covered.contains(axis.get()),
            "the allocation domain leaves out logical axis ", position(axis.get()));
  }
  allocation_ = std::move(axes);
}

TensorDomain TensorDomain::rfactor(const std::vector<int64_t>& indices) {
  std::set<IterDomain::Ptr> taken;
  for (int64_t index : indices) {
    require(axis(index)->type == IterType::reduction, "rfactor needs reduction axes, but loop axis ", index,
            " of ", to_string(), " is not one");
    require(taken.insert(axis(index)).second, "rfactor names loop axis ", index, " twice");
  }
  const auto is_reduction = [](const IterDomain::Ptr& axis) { return axis->type == IterType::reduction; };
  require(!taken.empty() && std::ssize(taken) < std::ranges::count_if(loop_, is_reduction),
          "rfactor must take some reduction axes of ", to_string(), " and leave some. Split one first");

  TensorDomain producer;
  producer.root_ = root_;
  for (const auto& axis : loop_) {
    auto copy = std::make_shared<IterDomain>(*axis);
    if (is_reduction(axis) && !taken.contains(axis)) copy->type = IterType::iteration;
    producer.loop_.push_back(std::move(copy));
  }
  producer.logical_ = producer.loop_;
  std::erase_if(loop_, [&](const IterDomain::Ptr& axis) { return taken.contains(axis); });
  return producer;
}

std::vector<int> TensorDomain::memory_order() const {
  // A device axis has one index on each rank, so its place says nothing about memory.
  std::vector<const IterDomain*> order;
  for (const auto& axis : allocation()) {
    if (!mesh_axis(axis->parallel_type) || std::holds_alternative<Logical>(axis->source)) {
      collect_sources(*axis, order);
    }
  }
  for (const auto& axis : root_) collect_sources(*axis, order);

  std::vector<int> dims;
  const auto stored = [](const auto& axis) { return axis->type != IterType::reduction; };
  for (const IterDomain* axis : order) {
    if (stored(axis)) dims.push_back(std::count_if(root_.begin(), root_.begin() + position(axis), stored));
  }
  return dims;
}

std::vector<std::pair<int, Cut>> TensorDomain::cuts(const Shape& logical_extents, const DeviceMesh& mesh,
                                                    bool reduced) const {
  std::vector<std::pair<int, Cut>> cuts;
  std::set<int> used;
  for (size_t index = 0; index < loop_.size(); ++index) {
    const IterDomain& axis = *loop_[index];
    const auto along = mesh_axis(axis.parallel_type);
    if (!along || (sources(axis)[0]->type == IterType::reduction) != reduced) continue;
    const std::string type = "mesh_" + mesh_axis_name(*along);
    const Size parts = checked_axis_size(mesh, *along), extent = axis.bound_extent(logical_extents);
    require(extent == parts, "parallelizes loop axis ", index, " of ", to_string(), ", of extent ", extent,
            ", on ", type, ", which has ", parts, " ranks in ", mesh.to_string(), ". Use outer_split(axis, ",
            parts, ") and parallelize the outer half");
    const Cut cut = trace(axis, Cut{0, {}, 1, axis.cause}, logical_extents);
    require(used.insert(*along).second, "has two axes of ", to_string(), " parallelized on ", type,
            ". Keep one, or use a mesh with more axes");
    cuts.emplace_back(*along, cut);
  }
  return cuts;
}

std::optional<Window> TensorDomain::stream(const Shape& logical_extents) const {
  std::optional<Window> window;
  for (const auto& axis : loop_) {
    if (axis->parallel_type != ParallelType::stream || sources(*axis)[0]->type == IterType::reduction)
      continue;
    require(!window, "has two axes of ", to_string(), " parallelized on stream. Keep one");
    const int64_t parts = maximum(axis->bound_extent(logical_extents), 1).pinned().bits;
    require(size_t(parts) <= kMaxChunks, "has ", parts, " chunks on stream, but may have at most ",
            kMaxChunks, ". Split the axis, and parallelize its outer part");
    window = Window{trace(*axis, Cut{0, {}, 1, axis->cause}, logical_extents), parts, axis->ring};
  }
  return window;
}

Shape TensorDomain::shard_counts(const DeviceMesh& mesh) const {
  Shape counts(root_.size(), 1);
  for (const auto& axis : loop_) {
    if (const auto along = mesh_axis(axis->parallel_type)) {
      Size& count = counts[position(sources(*axis)[0])];
      count = count * checked_axis_size(mesh, *along);
    }
  }
  return counts;
}

std::string TensorDomain::fingerprint() const {
  std::string text;
  for (const auto& axis : loop_) text += history(*axis);
  for (const auto& axis : allocation_) text += "|" + history(*axis);
  return text;
}

std::string TensorDomain::to_string() const {
  std::vector<std::string> axes;
  for (const auto& axis : loop_) axes.push_back(axis->to_string());
  return str("[", join(axes), "]");
}

}  // namespace meshfuser
