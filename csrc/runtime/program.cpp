#include "runtime/program.h"

#include <bit>
#include <memory>

#include "ir/base.h"
#include "runtime/waits.h"

namespace meshfuser {
namespace {

const nb::object& filled(const std::vector<nb::object>& slots, size_t slot) {
  require(slots.at(slot).is_valid(), "the host program reads slot ", slot, ", which is empty");
  return slots[slot];
}

}  // namespace

Program::Program(size_t slots, size_t inputs, std::vector<size_t> outputs, size_t scratch_bytes)
    : slots_(slots), inputs_(inputs), scratch_bytes_(scratch_bytes), outputs_(std::move(outputs)) {
  require(inputs <= slots, "a program needs a slot for each input");
}

void Program::add_call(nb::callable function, std::vector<size_t> inputs, std::vector<size_t> outputs) {
  instructions_.emplace_back(Call{std::move(function), std::move(inputs), std::move(outputs)});
}

void Program::add_kernel(Target target, std::vector<int64_t> words, std::vector<Patch> patches) {
  instructions_.emplace_back(Kernel{std::move(target), std::move(words), std::move(patches)});
}

void Program::add_free(size_t slot) { instructions_.emplace_back(Free{slot}); }

void Program::add_mark() { instructions_.emplace_back(Mark{}); }

void Program::Slots::put(size_t slot, nb::object value) {
  at(slot) = std::move(value);
  addresses[slot] = 0;
}

void Program::Call::run(Slots& slots) const {
  std::vector<PyObject*> arguments;
  arguments.reserve(inputs.size());
  for (size_t slot : inputs) arguments.push_back(filled(slots, slot).ptr());
  nb::object result =
      checked(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
  if (outputs.size() == 1) {
    slots.put(outputs[0], std::move(result));
  } else {
    for (size_t i = 0; i < outputs.size(); ++i) slots.put(outputs[i], result[i]);
  }
}

void Program::Kernel::run(Slots& slots) const {
  std::vector<int64_t>& arguments = slots.words = words;
  for (const Patch& patch : patches) {
    int64_t& word = arguments.at(patch.word);
    if (patch.kind == PatchKind::scratch) {
      word += slots.scratch;
      continue;
    }
    const nb::object& source = filled(slots, patch.slot);
    if (patch.kind == PatchKind::address) {
      int64_t& address = slots.addresses[patch.slot];
      word = address = address ? address : address_of(source);
    } else if (patch.kind == PatchKind::integer) {
      word = nb::cast<int64_t>(checked(PyNumber_Long(source.ptr())));
    } else {
      const auto real = nb::cast<double>(checked(PyNumber_Float(source.ptr())));
      const bool narrow = patch.kind == PatchKind::float32;
      word = narrow ? std::bit_cast<int32_t>(static_cast<float>(real)) : std::bit_cast<int64_t>(real);
    }
  }

  if (const auto* library = std::get_if<LibraryFunction>(&target)) {
    using I = int64_t;
    using Function = int (*)(I, I, I, I, I, I, I, I, I, I, I, I);
    arguments.resize(12);
    const int64_t* a = arguments.data();
    mark_wait(library->waiting);
    {
      nb::gil_scoped_release unlocked;
      const int status = reinterpret_cast<Function>(library->address)(a[0], a[1], a[2], a[3], a[4], a[5],
                                                                      a[6], a[7], a[8], a[9], a[10], a[11]);
      require(status == 0, library->name, " failed with the code ", status);
    }
    return mark_wait(Py_None);
  }
  const auto* host = std::get_if<HostFunction>(&target);
  if (!host) {
    std::get<nb::callable>(target)(reinterpret_cast<uintptr_t>(arguments.data()));
    return;
  }
  using Body = void (*)(int64_t, int64_t, void*);
  using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, Body, void*);
  const auto body = reinterpret_cast<Body>(host->address);
  if (host->tasks <= host->grain) return body(0, host->tasks, arguments.data());
  nb::gil_scoped_release unlocked;
  const auto parallel_for = reinterpret_cast<ParallelFor>(host->parallel_for);
  require(parallel_for(0, host->tasks, host->grain, body, arguments.data()) == 0,
          "torch's thread pool failed");
}

nb::list Program::run(nb::list inputs, nb::handle observer) const {
  std::vector<nb::object> taken;
  taken.reserve(slots_);
  for (nb::handle input : inputs) taken.push_back(nb::borrow(input));
  inputs.clear();
  return run_on(std::move(taken), {}, observer);
}

nb::list Program::run_on(std::vector<nb::object> inputs, std::vector<int64_t> addresses,
                         nb::handle observer) const {
  require(inputs.size() == inputs_, "the program takes ", inputs_, " inputs, but got ", inputs.size());
  Slots slots{std::move(inputs), std::move(addresses)};
  slots.resize(slots_);
  slots.addresses.resize(slots_);
  constexpr uintptr_t line = 64;
  const auto scratch = std::make_unique_for_overwrite<char[]>(scratch_bytes_ + line);
  slots.scratch = (reinterpret_cast<uintptr_t>(scratch.get()) + line) / line * line;
  for (const auto& instruction : instructions_) {
    std::visit([&](const auto& step) { step.run(slots); }, instruction);
    if (!observer.is_none() && std::holds_alternative<Mark>(instruction)) observer();
  }
  nb::list results;
  for (size_t slot : outputs_) results.append(filled(slots, slot));
  return results;
}

}  // namespace meshfuser
