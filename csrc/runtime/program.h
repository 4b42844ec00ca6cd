// The executor of host programs: straight-line code over numbered slots that hold Python objects.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/python.h"

namespace meshfuser {

// A kernel takes an array of 8-byte words. Most are known once the sizes are; a patch fills in one that is
// not, from the tensor or the number that is one of the instruction's operands.
enum class PatchKind { address, integer, float32, float64 };

struct Patch {
  size_t word, operand;
  PatchKind kind;
};

// A kernel in this process, run over [0, tasks) by a function like libtorch's torch_parallel_for.
struct HostFunction {
  uintptr_t address, parallel_for;
  int64_t tasks, grain;
};

// A C function of up to twelve integers or pointers that returns zero if it succeeds, such as MPI_Allreduce.
struct LibraryFunction {
  uintptr_t address;
  std::string name;
  nb::object waiting = nb::none();  // marked as the wait while it runs
};

// The CUDA driver's functions, by address, and where they are to launch.
struct Driver {
  uintptr_t launch, push_context, pop_context, context;
  nb::callable current_stream;
  nb::callable raise_error;  // it takes a status other than success
};

// A kernel that has been loaded onto a GPU. Its launch does not wait for it.
struct DeviceFunction {
  std::shared_ptr<Driver> driver;
  uintptr_t handle;
  unsigned blocks, threads;
};

using Target = std::variant<HostFunction, LibraryFunction, DeviceFunction, nb::callable>;

// A callable target gets the address of the words.
struct KernelCall {
  Target target;
  std::vector<int64_t> words;
  std::vector<Patch> patches;
};

// What an instruction does at given sizes: nothing, a native call, or a call of a Python function with the
// operands. That function returns the result, or a sequence if there are several.
using Action = std::variant<std::monostate, KernelCall, nb::callable>;

struct Instruction {
  size_t action;
  std::vector<size_t> operands, results;
  std::vector<size_t> frees;  // the slots that nothing reads afterwards
  // An allocation whose cell of the arena is in use gives its result that address, and makes no tensor.
  std::optional<size_t> cell;
};

// The part of a program that is the same at all sizes. The inputs arrive in the first slots.
struct Code {
  size_t slots, inputs;
  std::vector<size_t> outputs;
  std::vector<Instruction> instructions;
};

// The bytes that each run takes from the heap, or a function that gives it a tensor on its device.
using Arena = std::variant<size_t, nb::callable>;

class Program {
 public:
  // `offsets` has the place of each cell in the arena, or None for one that is not in use.
  Program(std::shared_ptr<Code> code, std::vector<Action> actions, std::vector<std::optional<size_t>> offsets,
          Arena arena);

  // `observer`, unless it is None, is called with each instruction's action after that. It empties `inputs`,
  // so that one which nobody else holds is freed at its last use.
  nb::list run(nb::list inputs, nb::handle observer) const;
  // The same, given the addresses of the first inputs' data.
  nb::list run_on(std::vector<nb::object> inputs, std::vector<int64_t> addresses, nb::handle observer) const;

 private:
  std::shared_ptr<Code> code_;
  std::vector<Action> actions_;
  std::vector<std::optional<size_t>> offsets_;
  Arena arena_;
};

}  // namespace meshfuser
