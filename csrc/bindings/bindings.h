// What the binding files share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/complex.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

namespace meshfuser {

namespace nb = nanobind;
using namespace nb::literals;

void bind_layout(nb::module_& m);
void bind_fusion(nb::module_& m);
void bind_runtime(nb::module_& m);

// Value equality, and a hash that `key` keeps consistent with it.
template <class T, class Key>
void bind_equality(nb::class_<T>& cls, Key key) {
  cls.def(
      "__eq__",
      [](const T& self, nb::handle other) {
        return nb::isinstance<T>(other) && self == nb::cast<const T&>(other);
      },
      "other"_a.none());
  cls.def("__hash__", [key](const T& self) { return static_cast<int64_t>(key(self)); });
}

}  // namespace meshfuser
