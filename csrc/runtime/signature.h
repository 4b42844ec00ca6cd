// Hashable summaries of all that a program assumes of its inputs.
#pragma once

#include <string>
#include <vector>

#include "runtime/python.h"

namespace meshfuser {

struct Signature {
  std::vector<int64_t> words;
  std::vector<nb::object> objects;
  std::vector<int64_t> sizes;  // the extents and then the strides of each tensor
  // These two are not compared.
  std::vector<nb::object> shards;
  std::vector<int64_t> addresses;

  Signature();
  bool matches(const Signature& other) const;
  // Its last item is the sizes, as bytes.
  nb::tuple hashable() const;
};

class Signer {
 public:
  // A wrapper, such as a DTensor, has its shard and a hashable description of the rest in these attributes.
  Signer(nb::handle tensor_type, nb::handle wrapper_type, nb::str shard, nb::str description);

  // `by_value` lists the numbers that decide a shape.
  nb::tuple sign(nb::list inputs, const std::vector<size_t>& by_value) const;
  // Adds the inputs' shards, and a summary that covers the wrappers and autograd too. False unless all are
  // tensors.
  bool add(nb::handle inputs, Signature& signature) const;
  // The same as a list and a key, or None.
  nb::object unwrap(nb::handle inputs) const;

 private:
  void describe(nb::handle tensor, Signature& signature) const;

  nb::object tensor_type_, wrapper_type_, shard_, description_;
  const struct ExchangeApi* api_;
};

}  // namespace meshfuser
