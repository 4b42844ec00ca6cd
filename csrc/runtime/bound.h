// A program bound to one kind of inputs and to the guards of its trace, so that a repeated call runs no
// Python on the way to it. For a small layer, that would be most of the time.
#pragma once

#include <optional>

#include "runtime/program.h"
#include "runtime/signature.h"

namespace meshfuser {

// What surrounds a run on several ranks.
struct Company {
  nb::callable try_to_lock, unlock;
  nb::callable start_check;  // it takes the inputs
  nb::callable on_error;     // it unlocks too
};

class BoundProgram {
 public:
  // It stands for calls whose inputs are like `arguments` and then `captured`. The `program` is a Program,
  // or a function of the list of inputs.
  BoundProgram(Signer signer, nb::tuple arguments, nb::tuple captured, nb::object program,
               std::optional<Company> company, nb::callable finish);

  // What `finish` makes of the program's outputs; or None, for other inputs or if `conditions` have
  // changed. The first two are not members because they may lead back here, and Python could not free such a
  // cycle.
  nb::object call(nb::tuple conditions, nb::tuple captured, nb::tuple arguments) const;

 private:
  Signer signer_;
  Signature expected_;
  nb::object program_;
  const Program* native_;
  std::optional<Company> company_;
  nb::callable finish_;
};

}  // namespace meshfuser
