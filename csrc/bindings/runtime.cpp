#include "bindings/bindings.h"
#include "runtime/program.h"

namespace meshfuser {

void bind_runtime(nb::module_& m) {
  nb::enum_<PatchKind>(m, "PatchKind")
      .value("address", PatchKind::address)
      .value("integer", PatchKind::integer)
      .value("float32", PatchKind::float32)
      .value("float64", PatchKind::float64);

  nb::class_<Patch>(m, "Patch").def(nb::init<size_t, size_t, PatchKind>(), "word"_a, "slot"_a, "kind"_a);

  nb::class_<HostFunction>(m, "HostFunction")
      .def(nb::init<uintptr_t, uintptr_t, int64_t, int64_t>(), "address"_a, "parallel_for"_a, "tasks"_a,
           "grain"_a);

  nb::class_<Program>(m, "Program")
      .def(nb::init<size_t, size_t, std::vector<size_t>>(), "slots"_a, "inputs"_a, "outputs"_a)
      .def("add_call", &Program::add_call, "function"_a, "inputs"_a, "outputs"_a)
      .def("add_kernel", &Program::add_kernel, "target"_a, "words"_a, "patches"_a)
      .def("add_free", &Program::add_free, "slot"_a)
      .def("add_mark", &Program::add_mark)
      .def("run", &Program::run, "inputs"_a, "observer"_a = nb::none());

  m.def("signature", &signature, "inputs"_a, "tensor_type"_a, "by_value"_a);
}

}  // namespace meshfuser
