// The executor of host programs: straight-line code over numbered slots that hold Python objects.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "runtime/python.h"

namespace meshfuser {

// A kernel takes an array of 8-byte words. Most are known when the program is built; a patch fills
// in one that is not, from the tensor or number in a slot, or by adding the start of the run's scratch.
enum class PatchKind { scratch, address, integer, float32, float64 };

struct Patch {
  size_t word, slot;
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

using Target = std::variant<HostFunction, LibraryFunction, nb::callable>;

class Program {
 public:
  // The inputs arrive in the first slots.
  Program(size_t slots, size_t inputs, std::vector<size_t> outputs, size_t scratch_bytes);

  // Allocation, views, library calls and collectives. With several outputs, `function` returns a sequence.
  void add_call(nb::callable function, std::vector<size_t> inputs, std::vector<size_t> outputs);
  // A callable target gets the address of the words, and launches a kernel on a device.
  void add_kernel(Target target, std::vector<int64_t> words, std::vector<Patch> patches);
  void add_free(size_t slot);

  // Ends a step.
  void add_mark();

  // `observer`, unless it is None, is called at each mark. It empties `inputs`, so that one which nobody else
  // holds is freed at its last use.
  nb::list run(nb::list inputs, nb::handle observer) const;
  // The same, given the addresses of the first inputs' data.
  nb::list run_on(std::vector<nb::object> inputs, std::vector<int64_t> addresses, nb::handle observer) const;

 private:
  struct Slots : std::vector<nb::object> {
    std::vector<int64_t> addresses;  // of the tensors in the slots, or zero until a kernel has asked
    uintptr_t scratch = 0;
    std::vector<int64_t> words;
    void put(size_t slot, nb::object value);
  };

  struct Call {
    nb::callable function;
    std::vector<size_t> inputs, outputs;
    void run(Slots& slots) const;
  };
  struct Kernel {
    Target target;
    std::vector<int64_t> words;
    std::vector<Patch> patches;
    void run(Slots& slots) const;
  };
  struct Free {
    size_t slot;
    void run(Slots& slots) const { slots.put(slot, {}); }
  };

  struct Mark {
    void run(Slots&) const {}
  };

  size_t slots_, inputs_, scratch_bytes_;
  std::vector<size_t> outputs_;
  std::vector<std::variant<Call, Kernel, Free, Mark>> instructions_;
};

}  // namespace meshfuser
