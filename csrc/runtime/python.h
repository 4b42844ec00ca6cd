// Quick ways to ask things of Python objects.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace meshfuser {

namespace nb = nanobind;

// Interned once and never released, so that a lookup neither builds nor hashes a string.
inline nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call_method(nb::handle object, nb::handle method) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

inline nb::list as_list(const std::vector<nb::object>& objects) {
  nb::list list;
  for (const nb::object& object : objects) list.append(object);
  return list;
}

inline int64_t address_of(nb::handle tensor) {
  static const nb::handle data_ptr = name("data_ptr");
  return nb::cast<int64_t>(call_method(tensor, data_ptr));
}

}  // namespace meshfuser
