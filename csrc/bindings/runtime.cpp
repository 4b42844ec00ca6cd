#include "bindings/bindings.h"
#include "runtime/bound.h"
#include "runtime/checksum.h"
#include "runtime/guards.h"
#include "runtime/mailbox.h"
#include "runtime/waits.h"

namespace meshfuser {

void bind_runtime(nb::module_& m) {
  nb::enum_<PatchKind>(m, "PatchKind")
      .value("address", PatchKind::address)
      .value("integer", PatchKind::integer)
      .value("float32", PatchKind::float32)
      .value("float64", PatchKind::float64);

  nb::class_<Patch>(m, "Patch").def(nb::init<size_t, size_t, PatchKind>(), "word"_a, "operand"_a, "kind"_a);

  nb::class_<HostFunction>(m, "HostFunction")
      .def(nb::init<uintptr_t, uintptr_t, int64_t, int64_t>(), "address"_a, "parallel_for"_a, "tasks"_a,
           "grain"_a);

  nb::class_<Driver>(m, "Driver")
      .def(nb::init<uintptr_t, uintptr_t, uintptr_t, uintptr_t, nb::callable, nb::callable>(), "launch"_a,
           "push_context"_a, "pop_context"_a, "context"_a, "current_stream"_a, "raise_error"_a);

  nb::class_<DeviceFunction>(m, "DeviceFunction")
      .def(nb::init<std::shared_ptr<Driver>, uintptr_t, unsigned, unsigned>(), "driver"_a, "handle"_a,
           "blocks"_a, "threads"_a);

  nb::class_<LibraryFunction>(m, "LibraryFunction")
      .def(nb::init<uintptr_t, std::string>(), "address"_a, "name"_a)
      .def_rw("waiting", &LibraryFunction::waiting);

  nb::class_<Mailbox>(m, "Mailbox")
      .def(nb::init<uintptr_t, size_t, size_t, nb::callable>(), "memory"_a, "rank"_a, "ranks"_a, "progress"_a)
      .def_ro_static("letter_bytes", &Mailbox::letter_bytes)
      .def_static("bytes_for", &Mailbox::bytes_for, "ranks"_a)
      .def("post", &Mailbox::post, "source"_a, "bytes"_a)
      .def("try_to_collect", &Mailbox::try_to_collect, "result"_a, "bytes"_a)
      .def(
          "sum",
          [](Mailbox& self, uintptr_t source, uintptr_t result, size_t count) {
            Mailbox::sum(&self, reinterpret_cast<float*>(source), reinterpret_cast<float*>(result), count);
          },
          "source"_a, "result"_a, "count"_a, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("address", [](Mailbox& self) { return reinterpret_cast<uintptr_t>(&self); })
      .def_static("native_sum", [] {
        return LibraryFunction{reinterpret_cast<uintptr_t>(&Mailbox::sum), "a mailbox's sum"};
      });

  nb::class_<KernelCall>(m, "KernelCall")
      .def(nb::init<Target, std::vector<int64_t>, std::vector<Patch>>(), "target"_a, "words"_a, "patches"_a);

  using Slots = std::vector<size_t>;
  using Fields = std::tuple<size_t, Slots, Slots, Slots, std::optional<size_t>>;
  nb::class_<Code>(m, "Code").def(
      "__init__",
      [](Code* self, size_t slots, size_t inputs, Slots outputs, std::vector<Fields> instructions) {
        require(inputs <= slots, "a program needs a slot for each input");
        new (self) Code{slots, inputs, std::move(outputs)};
        for (auto& [action, operands, results, frees, cell] : instructions) {
          self->instructions.push_back(
              {action, std::move(operands), std::move(results), std::move(frees), cell});
        }
      },
      "slots"_a, "inputs"_a, "outputs"_a, "instructions"_a);

  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Code>, std::vector<Action>, std::vector<std::optional<size_t>>, Arena>(),
           "code"_a, "actions"_a, "offsets"_a, "arena"_a)
      .def("run", &Program::run, "inputs"_a, "observer"_a = nb::none());

  m.def("first_change", &first_change, "conditions"_a,
        nb::sig("def first_change(conditions: tuple) -> int | str | None"));

  nb::class_<Signer>(m, "Signer")
      .def(nb::init<nb::handle, nb::handle, nb::str, nb::str>(), "tensor_type"_a,
           "wrapper_type"_a.none() = nb::none(), "shard"_a = "", "description"_a = "")
      .def("sign", &Signer::sign, "inputs"_a, "by_value"_a)
      .def("unwrap", &Signer::unwrap, nb::sig("def unwrap(self, inputs: Sequence[object], /) -> typing.Any"));

  nb::class_<Company>(m, "Company")
      .def(nb::init<nb::callable, nb::callable, nb::callable, nb::callable>(), "try_to_lock"_a, "unlock"_a,
           "start_check"_a, "on_error"_a);

  nb::class_<BoundProgram>(m, "BoundProgram")
      .def(nb::init<Signer, nb::tuple, nb::tuple, nb::object, std::optional<Company>, nb::callable>(),
           "signer"_a, "arguments"_a, "captured"_a, "program"_a, "company"_a.none(), "finish"_a)
      .def("call", &BoundProgram::call, "conditions"_a, "captured"_a, "arguments"_a);

  m.def("mark_wait", &mark_wait, "what"_a.none());
  m.def("marked_wait", &marked_wait);
  m.def("notice_interrupts", &notice_interrupts);
  m.def("is_interrupted", &is_interrupted);
  m.def("checks_started", &checks_started);

  m.def("checksum", &checksum, "address"_a, "bytes"_a, "salt"_a);

  nb::class_<Checksum>(m, "Checksum")
      .def(nb::init<>())
      .def("add_term", &Checksum::add_term, "position"_a, "bytes"_a, "salt"_a, "weight"_a)
      .def("__call__", &Checksum::operator(), "inputs"_a);

  nb::class_<CheckRound>(m, "CheckRound")
      .def(nb::init<nb::bytearray, nb::bytearray, nb::callable, nb::callable, nb::callable>(), "mine"_a,
           "everyone"_a, "start"_a, "is_done"_a, "explain"_a)
      .def("cast", &CheckRound::cast, "token"_a, "fingerprint"_a, "checksum"_a.none(), "inputs"_a)
      .def("count", &CheckRound::count)
      .def("settle", &CheckRound::settle)
      .def_ro("number", &CheckRound::number)
      .def_rw("wish", &CheckRound::wish)
      .def_ro("common_wish", &CheckRound::common_wish)
      .def_rw("waiting", &CheckRound::waiting);
}

}  // namespace meshfuser
