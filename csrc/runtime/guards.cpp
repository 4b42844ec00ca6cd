#include "runtime/guards.h"

#include <algorithm>
#include <span>

#include "ir/base.h"

namespace meshfuser {
namespace {

std::span<PyObject*> items_of(nb::handle sequence) {
  require(PyList_Check(sequence.ptr()) || PyTuple_Check(sequence.ptr()), "conditions are lists");
  return {PySequence_Fast_ITEMS(sequence.ptr()), static_cast<size_t>(Py_SIZE(sequence.ptr()))};
}

// The same object, or tuples of the same objects.
bool are_identical(nb::handle a, nb::handle b) {
  const bool are_tuples = PyTuple_CheckExact(a.ptr()) && PyTuple_CheckExact(b.ptr());
  return a.is(b) || (are_tuples && std::ranges::equal(items_of(a), items_of(b)));
}

// Whether a dict holds these very keys and values, in this order.
bool has_entries(PyObject* dict, PyObject** entries, size_t size) {
  if (static_cast<size_t>(PyDict_GET_SIZE(dict)) != size) return false;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; size && PyDict_Next(dict, &position, &key, &value); entries += 2) {
    if (key != entries[0] || value != entries[1]) return false;
  }
  return true;
}

}  // namespace

nb::object first_change(nb::tuple conditions) {
  const auto fields = items_of(conditions);
  require(fields.size() == 7, "conditions have seven fields");
  const auto getters = items_of(fields[0]), values = items_of(fields[1]), items = items_of(fields[2]),
             entries = items_of(fields[4]);
  const nb::handle missing = fields[3], is_same = fields[5], changed_entry = fields[6];
  const auto has_changed = [&](nb::handle now, nb::handle before) {
    return !are_identical(now, before) && !is_same(now, before).is(Py_True);
  };

  require(getters.size() == values.size(), "each getter needs a value");
  for (size_t i = 0; i < getters.size(); ++i) {
    const nb::object now = nb::steal(PyObject_CallNoArgs(getters[i]));
    if (!now.is_valid()) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
      PyErr_Clear();  // as when a closure variable has been deleted
    }
    if (!now.is_valid() || has_changed(now, values[i])) return nb::int_(i);
  }
  for (size_t at = 0; at + 3 <= items.size(); at += 3) {
    const nb::object now = nb::borrow(PyDict_GetItem(items[at], items[at + 1]));
    if (has_changed(now.is_valid() ? nb::handle(now) : missing, items[at + 2]))
      return nb::borrow(items[at + 1]);
  }
  for (size_t at = 0, number = 0; at + 2 <= entries.size(); ++number) {
    PyObject** start = &entries[at];
    const size_t size = nb::cast<size_t>(nb::handle(start[1]));
    at += 2 + 2 * size;
    require(at <= entries.size() && PyDict_Check(start[0]), "the entries of conditions are malformed");
    if (has_entries(start[0], start + 2, size)) continue;
    if (nb::object name = changed_entry(number); !name.is_none()) return name;
  }
  return nb::none();
}

}  // namespace meshfuser
