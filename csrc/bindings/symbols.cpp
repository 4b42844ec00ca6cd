#include <cmath>

#include "bindings/bindings.h"
#include "runtime/python.h"

namespace meshfuser {
namespace {

// What other inputs make of the terms of some symbols.
struct Values {
  std::shared_ptr<Symbols> symbols;
  std::vector<Symbolic> terms;
};

// An int of 64 bits, a finite float or a symbol.
std::optional<Symbolic> operand(nb::handle x) {
  int64_t integer;
  if (nb::isinstance<Symbol>(x)) return nb::cast<Symbol&>(x).number;
  if (PyLong_Check(x.ptr()) && nb::try_cast(x, integer)) return integer;
  if (PyFloat_Check(x.ptr()) && std::isfinite(nb::cast<double>(x)))
    return Symbolic::real(nb::cast<double>(x));
  return std::nullopt;
}

nb::object pinned(nb::handle x) {
  return nb::isinstance<Symbol>(x) ? nb::cast(operand(x)->pinned()) : nb::borrow(x);
}

nb::object current(const Symbol& self) {
  return self.number.is_real ? nb::cast(self.number.as_double()) : nb::cast(self.number.bits);
}

using Protocol = PyObject* (*)(PyObject*, PyObject*);

// Where no term can say it, Python computes it from the current values, which must then stay.
nb::object arithmetic(std::optional<Operator> op, Protocol python, nb::handle a, nb::handle b) {
  const auto first = operand(a), second = operand(b);
  if (op && first && second) {
    const bool suits_reals = op != Operator::floor_divide && op != Operator::modulo;
    if ((suits_reals || !(first->is_real || second->is_real)) && is_defined(*op, *first, *second)) {
      return nb::cast(apply(*op, *first, *second));
    }
  }
  const nb::handle other = nb::isinstance<Symbol>(a) ? b : a;
  if (!PyNumber_Check(other.ptr()) && !PySequence_Check(other.ptr())) return nb::not_implemented();
  return checked(python(pinned(a).ptr(), pinned(b).ptr()));
}

nb::object raised(nb::handle a, nb::handle b) {
  const auto first = operand(a), second = operand(b);
  const bool is_real = first && second && (first->is_real || second->is_real);
  const Protocol python = [](PyObject* x, PyObject* y) { return PyNumber_Power(x, y, Py_None); };
  return arithmetic(is_real ? std::optional(Operator::power) : std::nullopt, python, a, b);
}

nb::object comparison(const Symbol& self, nb::handle other, int relation) {
  const Symbolic& a = self.number;
  const auto b = operand(other);
  if (!b) {
    if (!PyNumber_Check(other.ptr())) return nb::not_implemented();
    const bool is_out_of_reach = PyLong_Check(other.ptr()) || PyFloat_Check(other.ptr());
    const nb::object value = is_out_of_reach ? current(self) : nb::cast(a.pinned());
    return checked(PyObject_RichCompare(value.ptr(), other.ptr(), relation));
  }
  if (relation == Py_EQ || relation == Py_NE) return nb::cast((a == *b) == (relation == Py_EQ));
  if (relation == Py_LT || relation == Py_GE) return nb::cast((a < *b) == (relation == Py_LT));
  return nb::cast((*b < a) == (relation == Py_GT));
}

void bind_symbol(nb::module_& m) {
  using enum Operator;
  nb::class_<Symbol> symbol(m, "Symbol");
  const auto binary = [&](const std::string& name, std::optional<Operator> op, Protocol python) {
    symbol.def(str("__", name, "__").c_str(),
               [=](nb::handle a, nb::handle b) { return arithmetic(op, python, a, b); });
    symbol.def(str("__r", name, "__").c_str(),
               [=](nb::handle a, nb::handle b) { return arithmetic(op, python, b, a); });
  };
  binary("add", add, PyNumber_Add);
  binary("sub", subtract, PyNumber_Subtract);
  binary("mul", multiply, PyNumber_Multiply);
  binary("floordiv", floor_divide, PyNumber_FloorDivide);
  binary("mod", modulo, PyNumber_Remainder);
  binary("truediv", divide, PyNumber_TrueDivide);
  binary("divmod", std::nullopt, PyNumber_Divmod);
  binary("lshift", std::nullopt, PyNumber_Lshift);
  binary("rshift", std::nullopt, PyNumber_Rshift);
  binary("and", std::nullopt, PyNumber_And);
  binary("or", std::nullopt, PyNumber_Or);

  const std::pair<const char*, int> relations[] = {{"__eq__", Py_EQ}, {"__ne__", Py_NE}, {"__lt__", Py_LT},
                                                   {"__le__", Py_LE}, {"__gt__", Py_GT}, {"__ge__", Py_GE}};
  for (const auto& [name, relation] : relations) {
    const auto compare = [how = relation](const Symbol& self, nb::handle other) {
      return comparison(self, other, how);
    };
    const std::string signature = str("def ", name, "(self, other: object) -> bool");
    symbol.def(name, compare, "other"_a.none(), nb::sig(signature.c_str()));
  }

  symbol.def("__pow__", [](nb::handle a, nb::handle b) { return raised(a, b); })
      .def("__rpow__", [](nb::handle a, nb::handle b) { return raised(b, a); })
      .def("__neg__", [](const Symbol& self) { return self.number * -1; })
      .def("__pos__", [](const Symbol& self) { return self.number; })
      .def("__abs__", [](const Symbol& self) { return meshfuser::maximum(self.number, self.number * -1); })
      .def("__floor__", [](const Symbol& self) { return apply(floor, self.number); })
      .def("__ceil__", [](const Symbol& self) { return 0 - apply(floor, self.number * -1); })
      .def("bit_length", [](const Symbol& self) { return apply(bit_length, self.number); })
      .def("__bool__", [](const Symbol& self) { return self.number != 0; })
      // Whatever takes the value out makes it a condition.
      .def("__index__", [](nb::handle self) { return checked(PyNumber_Index(pinned(self).ptr())); })
      .def("__int__", [](nb::handle self) { return nb::int_(pinned(self)); })
      .def("__float__", [](nb::handle self) { return nb::float_(pinned(self)); })
      .def(
          "__round__",
          [](nb::handle self, nb::handle digits) { return pinned(self).attr("__round__")(digits); },
          "digits"_a = nb::none())
      .def("__format__", [](nb::handle self, nb::str how) { return pinned(self).attr("__format__")(how); })
      .def("__repr__", [](nb::handle self) { return nb::repr(pinned(self)); })
      // So a set or a dict takes it for different from another number that merely has the same current value.
      .def("__hash__", [](const Symbol& self) { return (int64_t(1) << 60) + self.number.term; })
      .def_prop_ro("real", [](const Symbol& self) { return self.number; })
      .def_prop_ro("term", [](const Symbol& self) { return self.number.term; })
      .def_prop_ro("typical", [](const Symbol& self) { return self.number.typical(); })
      .def_prop_ro("simplified", [](const Symbol& self) { return self.number; })
      .def_prop_ro("current", &current, nb::sig("def current(self) -> int | float"));
}

}  // namespace

void bind_symbols(nb::module_& m) {
  using enum Operator;
  nb::enum_<Operator>(m, "Operator")
      .value("minimum", minimum)
      .value("maximum", maximum)
      .value("to_float32", to_float32)
      .value("float32_bits", float32_bits)
      .value("float64_bits", float64_bits);
  bind_symbol(m);
  m.def(
      "compute",
      [](Operator op, nb::handle a, nb::handle b) {
        return apply(op, operand(a).value(), operand(b).value());
      },
      "op"_a, "a"_a, "b"_a = 0, nb::sig("def compute(op: Operator, a: object, b: object = 0) -> typing.Any"));

  nb::class_<Values>(m, "Values")
      .def(
          "__getitem__",
          [](const Values& self, const Symbol& symbol) {
            require(symbol.number.symbols == self.symbols, "a size belongs to another trace or plan");
            return self.terms.at(symbol.number.term);
          },
          nb::sig("def __getitem__(self, symbol: Symbol, /) -> typing.Any"));

  using Term = std::tuple<int, int64_t, int64_t>;
  nb::class_<Symbols>(m, "Symbols")
      .def(nb::new_([](std::vector<int64_t> inputs) { return std::make_shared<Symbols>(std::move(inputs)); }),
           "inputs"_a)
      .def_static(
          "restored",
          [](std::vector<int64_t> inputs, const std::vector<Term>& numbered,
             const std::vector<Symbols::Condition>& conditions) {
            std::vector<Symbols::Term> terms;
            for (const auto& [op, a, b] : numbered) terms.emplace_back(Operator(op), a, b);
            return std::make_shared<Symbols>(std::move(inputs), terms,
                                             std::set(conditions.begin(), conditions.end()));
          },
          "inputs"_a, "terms"_a, "conditions"_a)
      .def_prop_ro("inputs", &Symbols::inputs)
      .def_prop_ro("terms",
                   [](const Symbols& self) {
                     std::vector<Term> numbered;
                     for (const auto& [op, a, b] : self.terms()) numbered.emplace_back(int(op), a, b);
                     return numbered;
                   })
      .def_prop_ro(
          "conditions",
          [](const Symbols& self) { return std::vector(self.conditions().begin(), self.conditions().end()); })
      .def("input", &Symbols::input, "position"_a)
      .def("at", &Symbols::at, "term"_a)
      .def("now",
           [](Symbols& self) {
             return Values{self.shared_from_this(),
                           self.evaluate(Shape(self.inputs().begin(), self.inputs().end())).value()};
           })
      .def("seal", &Symbols::seal)
      .def(
          "evaluate",
          [](Symbols& self, const Shape& inputs) -> std::optional<Values> {
            auto terms = self.evaluate(inputs);
            if (!terms) return std::nullopt;
            return Values{self.shared_from_this(), std::move(*terms)};
          },
          "inputs"_a);
}

}  // namespace meshfuser
