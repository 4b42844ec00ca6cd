// Checks that the Python state which a trace has read is still the same.
#pragma once

#include "runtime/python.h"

namespace meshfuser {

// Takes the Conditions of guards.py. Gives the position of a getter whose value has changed, the name of a
// dict's entry that has, or None.
nb::object first_change(nb::tuple conditions);

}  // namespace meshfuser
