#include "ir/fusion.h"

#include "bindings/bindings.h"

namespace meshfuser {
namespace {

// Python's reference to a value or an expression keeps the whole graph alive.
template <class Node>
std::optional<std::shared_ptr<Node>> share_optional(Node* node) {
  if (!node) return std::nullopt;
  return std::shared_ptr<Node>(node->fusion->shared_from_this(), node);
}

template <class Node>
std::shared_ptr<Node> share(Node& node) {
  return *share_optional(&node);
}

template <class Node>
std::vector<std::shared_ptr<Node>> share(const std::vector<Node*>& nodes) {
  std::vector<std::shared_ptr<Node>> shared;
  for (Node* node : nodes) shared.push_back(share(*node));
  return shared;
}

void bind_data_type(nb::module_& m) {
  using enum DataType;
  nb::enum_<DataType>(m, "DataType")
      .value("Double", Double)
      .value("Float", Float)
      .value("Half", Half)
      .value("BFloat16", BFloat16)
      .value("Int", Int)
      .value("Int32", Int32)
      .value("Bool", Bool)
      .value("ComplexFloat", ComplexFloat)
      .value("ComplexDouble", ComplexDouble)
      .value("Float8_e4m3fn", Float8_e4m3fn)
      .value("Float8_e5m2", Float8_e5m2)
      .value("Float8_e8m0fnu", Float8_e8m0fnu)
      .value("Float4_e2m1fn", Float4_e2m1fn)
      .value("Float4_e2m1fn_x2", Float4_e2m1fn_x2)
      .value("UInt64", UInt64)
      .value("Char", Char)
      .value("Short", Short)
      .value("Byte", Byte)
      .value("Index", Index)
      .value("Null", Null)
      .value("_ComplexHalf", ComplexHalf);  // only the torch frontends have it
}

void bind_domains(nb::module_& m) {
  nb::enum_<IterType>(m, "IterType")
      .value("iteration", IterType::iteration)
      .value("reduction", IterType::reduction)
      .value("broadcast", IterType::broadcast);

  nb::class_<IterDomain> iter_domain(m, "IterDomain");
  nb::class_<IterDomain::Logical>(m, "LogicalSource").def_ro("position", &IterDomain::Logical::position);
  nb::class_<IterDomain::Split>(m, "SplitSource")
      .def_ro("parent", &IterDomain::Split::parent)
      .def_ro("factor", &IterDomain::Split::factor)
      .def_ro("factor_is_inner", &IterDomain::Split::factor_is_inner)
      .def_ro("is_inner", &IterDomain::Split::is_inner);
  nb::class_<IterDomain::Merge>(m, "MergeSource")
      .def_ro("outer", &IterDomain::Merge::outer)
      .def_ro("inner", &IterDomain::Merge::inner);

  iter_domain.def_prop_ro("source", [](const IterDomain& axis) { return axis.source; })
      .def_ro("extent", &IterDomain::extent)
      .def_ro("type", &IterDomain::type)
      .def_rw("parallel_type", &IterDomain::parallel_type)
      .def_rw("cause", &IterDomain::cause)
      .def_rw("ring", &IterDomain::ring)
      .def("__repr__", &IterDomain::to_string);

  nb::class_<TensorDomain>(m, "TensorDomain")
      .def(nb::init<const Shape&, const std::vector<IterType>&>(), "extents"_a, "types"_a)
      .def_prop_ro("logical", &TensorDomain::logical)
      .def_prop_ro("loop", &TensorDomain::loop)
      .def_prop_ro("allocation", &TensorDomain::allocation)
      .def_prop_ro("has_allocation", &TensorDomain::has_allocation)
      .def("axis", &TensorDomain::axis, "index"_a)
      .def("split", &TensorDomain::split, "index"_a, "factor"_a, "factor_is_inner"_a)
      .def("merge", &TensorDomain::merge, "outer"_a, "inner"_a)
      .def("reorder", &TensorDomain::reorder, "old_to_new"_a)
      .def("set_allocation", &TensorDomain::set_allocation, "axes"_a)
      .def("rfactor", &TensorDomain::rfactor, "indices"_a)
      .def("fingerprint", &TensorDomain::fingerprint)
      .def("memory_order", &TensorDomain::memory_order)
      .def("cuts", &TensorDomain::cuts, "logical_extents"_a, "mesh"_a, "reduced"_a)
      .def("stream", &TensorDomain::stream, "logical_extents"_a)
      .def("shard_counts", &TensorDomain::shard_counts, "mesh"_a)
      .def("__repr__", &TensorDomain::to_string);
}

}  // namespace

void bind_fusion(nb::module_& m) {
  bind_data_type(m);
  bind_domains(m);

  nb::class_<Val> val(m, "Val");
  nb::class_<Expr> expr(m, "Expr");
  val.def_ro("id", &Val::id)
      .def_rw("name", &Val::name)
      .def_ro("dtype", &Val::dtype)
      .def_ro("is_scalar", &Val::is_scalar)
      .def_prop_ro(
          "value", [](const Val& self) { return self.value; },
          nb::sig("def value(self) -> bool | int | float | complex | None"))
      .def_ro("domain", &Val::domain)
      .def_rw("layout", &Val::layout, nb::rv_policy::copy)
      .def_prop_ro("shape", &Val::shape)
      .def_prop_ro("broadcast", &Val::broadcast)
      .def_prop_ro("ndim", [](const Val& self) { return self.broadcast().size(); })
      .def_prop_ro("type", &Val::type)
      .def_prop_ro("definition", [](const Val& self) { return share_optional(self.definition); })
      .def_prop_ro("uses", [](const Val& self) { return share(self.uses); })
      .def("__repr__", [](const Val& self) { return str(self.name, ": ", self.type()); });

  expr.def_prop_ro(
          "call", [](const Expr& self) { return std::any_cast<nb::object>(self.call); },
          nb::sig("def call(self) -> typing.Any"))
      .def_prop_ro("inputs", [](const Expr& self) { return share(self.inputs); })
      .def_prop_ro("outputs", [](const Expr& self) { return share(self.outputs); });

  nb::class_<Fusion>(m, "Fusion")
      .def(nb::new_([] { return std::make_shared<Fusion>(); }))
      .def(
          "add_tensor",
          [](Fusion& self, DataType dtype, TensorDomain domain, std::string name) {
            return share(self.add_tensor(dtype, std::move(domain), std::move(name)));
          },
          "dtype"_a, "domain"_a, "name"_a)
      .def(
          "add_scalar",
          [](Fusion& self, DataType dtype, std::optional<Number> value, std::string name) {
            return share(self.add_scalar(dtype, value, std::move(name)));
          },
          "dtype"_a, "value"_a.none(), "name"_a)
      .def(
          "add_expr",
          [](Fusion& self, nb::object call, std::vector<Val*> inputs, std::vector<Val*> outputs,
             bool has_effect) {
            return share(self.add_expr(std::move(call), std::move(inputs), std::move(outputs), has_effect));
          },
          "call"_a, "inputs"_a, "outputs"_a, "has_effect"_a = false)
      .def("add_input", &Fusion::add_input, "val"_a)
      .def("add_output", &Fusion::add_output, "val"_a, "alias"_a = nb::none())
      .def(
          "val", [](Fusion& self, size_t id) { return share(self.vals().at(id)); }, "id"_a)
      .def_prop_ro("val_count", [](Fusion& self) { return self.vals().size(); })
      .def_prop_ro("inputs", [](Fusion& self) { return share(self.inputs()); })
      .def_prop_ro("outputs", [](Fusion& self) { return share(self.outputs()); })
      .def_prop_ro("aliases",
                   [](Fusion& self) {
                     std::vector<std::optional<std::shared_ptr<Val>>> aliases;
                     for (Val* alias : self.aliases()) aliases.push_back(share_optional(alias));
                     return aliases;
                   })
      .def("live_exprs", [](Fusion& self) { return share(self.live_exprs()); })
      .def("__repr__", [](Fusion& self) {
        return self.to_string([](const Expr& expr) {
          return nb::cast<std::string>(
              std::any_cast<nb::object>(expr.call).attr("describe")(share(expr.inputs)));
        });
      });
}

}  // namespace meshfuser
