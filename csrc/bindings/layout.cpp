#include "ir/layout.h"

#include <algorithm>

#include "bindings/bindings.h"

namespace meshfuser {
namespace {

void bind_mesh(nb::module_& m) {
  using enum ParallelType;
  nb::enum_<ParallelType>(m, "ParallelType")
      .value("serial", serial)
      .value("mesh_x", mesh_x)
      .value("mesh_y", mesh_y)
      .value("mesh_z", mesh_z)
      .value("stream", stream)
      .value("grid_x", grid_x)
      .value("grid_y", grid_y)
      .value("grid_z", grid_z)
      .value("block_x", block_x)
      .value("block_y", block_y)
      .value("block_z", block_z)
      .value("vectorize", vectorize)
      .value("unroll", unroll)
      .value("unswitch", unswitch)
      .value("mma", mma)
      .value("tma", tma);
  m.def("mesh_axis", &mesh_axis);
  m.def("mesh_axis_name", &mesh_axis_name);

  nb::class_<DeviceMesh> mesh(m, "DeviceMesh");
  mesh.def(nb::init<>())
      .def(nb::init<Integers, Integers>(), "ranks"_a, "shape"_a)
      .def_prop_ro("ranks", &DeviceMesh::ranks)
      .def_prop_ro("shape", &DeviceMesh::shape)
      .def_prop_ro("ndim", &DeviceMesh::ndim)
      .def("__bool__", [](const DeviceMesh& self) { return self.ndim() > 0; })
      .def("__contains__", &DeviceMesh::contains)
      .def("coordinates", &DeviceMesh::coordinates, "rank"_a)
      .def("peers", &DeviceMesh::peers, "rank"_a, "axes"_a)
      .def("__repr__", &DeviceMesh::to_string);
  bind_equality(mesh, [](const DeviceMesh& self) { return self.ranks().size(); });
}

void bind_placements(nb::module_& m) {
  nb::class_<Replicate> replicate(m, "Replicate");
  replicate.def(nb::init<>()).def("__repr__", [](const Replicate&) { return "Replicate()"; });
  bind_equality(replicate, [](const Replicate&) { return 0; });

  nb::class_<Partial> partial(m, "Partial");
  partial.def(nb::init<std::string, std::string>(), "op"_a, "cause"_a = "")
      .def_ro("op", &Partial::op)
      .def_ro("cause", &Partial::cause)
      .def("__repr__", [](const Partial& self) { return str("Partial('", self.op, "')"); });
  bind_equality(partial, [](const Partial&) { return 1; });

  nb::class_<Cut> cut(m, "Cut");
  cut.def(
         "__init__",
         [](Cut* self, int dim, Shape periods, std::optional<Size> block, std::string cause) {
           const bool positive = std::ranges::all_of(periods, [](const Size& period) { return period > 0; });
           require(dim >= 0 && positive && block.value_or(1) > 0, "a Cut needs a positive block and periods");
           new (self) Cut{dim, std::move(periods), block, std::move(cause)};
         },
         "dim"_a, "periods"_a = Shape{}, "block"_a = nb::none(), "cause"_a = "")
      .def_ro("dim", &Cut::dim)
      .def_ro("periods", &Cut::periods)
      .def_ro("block", &Cut::block)
      .def_ro("cause", &Cut::cause)
      .def("owned", &Cut::owned, "extent"_a, "parts"_a, "coordinate"_a)
      .def("on", &Cut::on, "dim"_a)
      .def("repeated", &Cut::repeated, "period"_a)
      .def("normalized", &Cut::normalized, "extent"_a)
      .def("reshaped", &Cut::reshaped, "before"_a, "after"_a)
      .def("__repr__", [](const Cut& self) {
        return str("Cut(", self.dim, ", [", join(self.periods), "], ", self.block ? str(*self.block) : "None",
                   ")");
      });
  bind_equality(cut, [](const Cut& self) { return self.dim; });
}

}  // namespace

void bind_layout(nb::module_& m) {
  bind_mesh(m);
  bind_placements(m);

  nb::class_<Window> window(m, "Window");
  window
      .def(nb::init<Cut, int64_t, std::optional<int>, int64_t>(), "cut"_a, "parts"_a, "ring"_a.none(),
           "step"_a)
      .def_ro("step", &Window::step)
      .def_ro("cut", &Window::cut)
      .def_ro("parts", &Window::parts)
      .def_ro("ring", &Window::ring)
      .def(
          "cutting",
          [](const Window& self, Cut cut) { return Window{cut, self.parts, self.ring, self.step}; }, "cut"_a)
      .def(
          "at",
          [](const Window& self, size_t step) {
            return Window{self.cut, self.parts, self.ring, int64_t(step)};
          },
          "step"_a)
      .def("in_order",
           [](const Window& self) { return Window{self.cut, self.parts, std::nullopt, self.step}; });
  bind_equality(window, [](const Window& self) { return self.step; });

  nb::class_<Layout> layout(m, "Layout");
  layout.def(nb::init<>())
      .def(nb::init<DeviceMesh>(), "mesh"_a)
      .def(nb::init<DeviceMesh, std::vector<Placement>>(), "mesh"_a, "placements"_a)
      .def_prop_ro("mesh", &Layout::mesh, nb::rv_policy::copy)
      .def_prop_ro("placements", &Layout::placements, nb::rv_policy::copy)
      .def("at", &Layout::at, "axis"_a, nb::rv_policy::copy)
      .def("placing", &Layout::with, "axis"_a, "placement"_a)
      .def_prop_ro("window", &Layout::window, nb::rv_policy::copy)
      .def("within", &Layout::within, "window"_a.none())
      .def("region", &Layout::region, "shape"_a, "rank"_a)
      .def_prop_ro("numbers", &Layout::numbers)
      .def("with_numbers", &Layout::with_numbers, "numbers"_a)
      .def("runs", &Layout::runs, "shape"_a, "dim"_a, "rank"_a)
      .def("local_shape", &Layout::local_shape, "shape"_a, "rank"_a)
      .def("overlap", &Layout::overlap, "shape"_a, "rank"_a, "other"_a, "peer"_a)
      .def("equivalent", &Layout::equivalent, "shape"_a, "axis"_a, "other"_a)
      .def("describe", &Layout::to_string, "shape"_a);
  bind_equality(layout, [](const Layout& self) { return self.window() ? self.window()->step + 1 : 0; });
}

}  // namespace meshfuser
