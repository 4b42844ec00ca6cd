// What the binding files share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/complex.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ir/symbols.h"

// To Python a size is an int, or else a Symbol, which acts like one.
template <>
struct nanobind::detail::type_caster<meshfuser::Symbolic> {
  NB_TYPE_CASTER(meshfuser::Symbolic, const_name("int"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    if (!PyLong_CheckExact(source.ptr()) && isinstance<meshfuser::Symbol>(source)) {
      value = inst_ptr<meshfuser::Symbol>(source)->number;
      return !value.is_real;
    }
    make_caster<int64_t> integer;
    if (!integer.from_python(source, flags, cleanup)) return false;
    value = integer.value;
    return true;
  }

  static handle from_cpp(const meshfuser::Symbolic& given, rv_policy, cleanup_list* cleanup) noexcept {
    const meshfuser::Symbolic number = given.simplified();
    if (number.symbols)
      return make_caster<meshfuser::Symbol>::from_cpp(meshfuser::Symbol{number}, rv_policy::move, cleanup);
    return number.is_real ? PyFloat_FromDouble(number.as_double()) : PyLong_FromLongLong(number.bits);
  }
};

namespace meshfuser {

namespace nb = nanobind;
using namespace nb::literals;

void bind_symbols(nb::module_& m);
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
