#include "runtime/program.h"

#include <bit>
#include <memory>

#include "ir/base.h"
#include "runtime/waits.h"

namespace meshfuser {
namespace {

struct Slots : std::vector<nb::object> {
  std::vector<int64_t> addresses;  // of the tensors in the slots, or zero until a kernel has asked
  std::vector<int64_t> words;

  void put(size_t slot, nb::object value) {
    at(slot) = std::move(value);
    addresses[slot] = 0;
  }
};

// One run's arena.
struct Memory {
  std::unique_ptr<char[]> on_host;
  nb::object on_device;
  uintptr_t address;

  explicit Memory(const Arena& arena) {
    constexpr uintptr_t line = 64;
    if (const auto* bytes = std::get_if<size_t>(&arena)) {
      on_host = std::make_unique_for_overwrite<char[]>(*bytes + line);
      address = (reinterpret_cast<uintptr_t>(on_host.get()) + line) / line * line;
    } else {
      on_device = std::get<nb::callable>(arena)();
      address = address_of(on_device);
    }
  }
};

const nb::object& filled(const Slots& slots, size_t slot) {
  require(slots.at(slot).is_valid(), "the host program reads slot ", slot, ", which is empty");
  return slots[slot];
}

void call(const nb::callable& function, const Instruction& instruction, Slots& slots) {
  const auto &inputs = instruction.operands, &outputs = instruction.results;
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

void start(const HostFunction& host, std::vector<int64_t>& words) {
  using Body = void (*)(int64_t, int64_t, void*);
  using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, Body, void*);
  const auto body = reinterpret_cast<Body>(host.address);
  if (host.tasks <= host.grain) return body(0, host.tasks, words.data());
  nb::gil_scoped_release unlocked;
  const auto parallel_for = reinterpret_cast<ParallelFor>(host.parallel_for);
  require(parallel_for(0, host.tasks, host.grain, body, words.data()) == 0, "torch's thread pool failed");
}

void start(const LibraryFunction& library, std::vector<int64_t>& words) {
  using I = int64_t;
  using Function = int (*)(I, I, I, I, I, I, I, I, I, I, I, I);
  words.resize(12);
  const int64_t* a = words.data();
  mark_wait(library.waiting);
  {
    nb::gil_scoped_release unlocked;
    const int status = reinterpret_cast<Function>(library.address)(a[0], a[1], a[2], a[3], a[4], a[5], a[6],
                                                                   a[7], a[8], a[9], a[10], a[11]);
    require(status == 0, library.name, " failed with the code ", status);
  }
  mark_wait(Py_None);
}

// Torch works in a device's primary context, which may not be this thread's current one.
int launch(const DeviceFunction& kernel, uintptr_t stream, void* words) {
  using U = unsigned;
  using Launch = int (*)(uintptr_t, U, U, U, U, U, U, U, uintptr_t, void**, void**);
  const Driver& driver = *kernel.driver;
  nb::gil_scoped_release unlocked;  // it blocks while the stream's queue is full
  if (const int status = reinterpret_cast<int (*)(uintptr_t)>(driver.push_context)(driver.context))
    return status;
  // The kernel's one parameter is the words, by value: the driver copies them before it returns.
  const int status = reinterpret_cast<Launch>(driver.launch)(
      kernel.handle, kernel.blocks, 1, 1, kernel.threads, 1, 1, 0, stream, &words, nullptr);
  uintptr_t popped;
  reinterpret_cast<int (*)(uintptr_t*)>(driver.pop_context)(&popped);
  return status;
}

void start(const DeviceFunction& kernel, std::vector<int64_t>& words) {
  const auto stream = nb::cast<uintptr_t>(kernel.driver->current_stream());
  if (const int status = launch(kernel, stream, words.data())) kernel.driver->raise_error(status);
}

void start(const nb::callable& function, std::vector<int64_t>& words) {
  function(reinterpret_cast<uintptr_t>(words.data()));
}

void call(const KernelCall& kernel, const Instruction& instruction, Slots& slots) {
  const auto& [target, words, patches] = kernel;
  std::vector<int64_t>& arguments = slots.words = words;
  for (const Patch& patch : patches) {
    int64_t& word = arguments.at(patch.word);
    const size_t slot = instruction.operands.at(patch.operand);
    if (patch.kind == PatchKind::address) {
      int64_t& address = slots.addresses.at(slot);
      word = address = address ? address : address_of(filled(slots, slot));
    } else if (patch.kind == PatchKind::integer) {
      word = nb::cast<int64_t>(checked(PyNumber_Long(filled(slots, slot).ptr())));
    } else {
      const auto real = nb::cast<double>(checked(PyNumber_Float(filled(slots, slot).ptr())));
      const bool narrow = patch.kind == PatchKind::float32;
      word = narrow ? std::bit_cast<int32_t>(static_cast<float>(real)) : std::bit_cast<int64_t>(real);
    }
  }

  std::visit([&](const auto& function) { start(function, arguments); }, target);
}

void call(std::monostate, const Instruction&, Slots&) {}

}  // namespace

Program::Program(std::shared_ptr<Code> code, std::vector<Action> actions,
                 std::vector<std::optional<size_t>> offsets, Arena arena)
    : code_(std::move(code)),
      actions_(std::move(actions)),
      offsets_(std::move(offsets)),
      arena_(std::move(arena)) {}

nb::list Program::run(nb::list inputs, nb::handle observer) const {
  std::vector<nb::object> taken;
  taken.reserve(code_->slots);
  for (nb::handle input : inputs) taken.push_back(nb::borrow(input));
  inputs.clear();
  return run_on(std::move(taken), {}, observer);
}

nb::list Program::run_on(std::vector<nb::object> inputs, std::vector<int64_t> addresses,
                         nb::handle observer) const {
  require(inputs.size() == code_->inputs, "the program takes ", code_->inputs, " inputs, but got ",
          inputs.size());
  Slots slots{std::move(inputs), std::move(addresses)};
  slots.resize(code_->slots);
  slots.addresses.resize(code_->slots);
  const Memory arena(arena_);

  for (const Instruction& instruction : code_->instructions) {
    if (const auto offset = instruction.cell ? offsets_.at(*instruction.cell) : std::nullopt) {
      slots.addresses.at(instruction.results.at(0)) = arena.address + *offset;
    } else {
      std::visit([&](const auto& action) { call(action, instruction, slots); },
                 actions_.at(instruction.action));
    }
    for (size_t slot : instruction.frees) slots.put(slot, {});
    if (!observer.is_none()) observer(instruction.action);
  }

  nb::list results;
  for (size_t slot : code_->outputs) results.append(filled(slots, slot));
  return results;
}

}  // namespace meshfuser
