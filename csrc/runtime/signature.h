// Hashable summaries of all that a program assumes of its inputs.
#pragma once

#include <string>
#include <vector>

#include "runtime/python.h"

namespace meshfuser {

class Signer {
 public:
  // A wrapper, such as a DTensor, has its shard and a hashable description of the rest in these attributes.
  Signer(nb::handle tensor_type, nb::handle wrapper_type, nb::str shard, nb::str description);

  // `by_value` lists the numbers that decide a shape.
  nb::tuple sign(nb::list inputs, const std::vector<size_t>& by_value) const;
  // The inputs' shards, and a summary that covers the wrappers and autograd too. None unless all are tensors.
  nb::object unwrap(nb::handle inputs) const;

 private:
  void describe(nb::handle tensor, std::vector<int64_t>& words, nb::list& objects) const;

  nb::object tensor_type_, wrapper_type_, shard_, description_;
  const struct ExchangeApi* api_;
};

// Whether each getter still gives that very value, and each container still has that length.
bool unchanged(nb::list getters, nb::list values, nb::list containers, nb::list lengths);

}  // namespace meshfuser
