// The executor of host programs: straight-line code over numbered slots that hold Python objects.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <variant>
#include <vector>

namespace meshfuser {

namespace nb = nanobind;

// A kernel takes an array of 8-byte words. Most are known when the program is built; a patch fills
// in one that is not, from the tensor or number in a slot.
enum class PatchKind { address, integer, float32, float64 };

struct Patch {
  size_t word, slot;
  PatchKind kind;
};

// A kernel in this process, run over [0, tasks) by a function like libtorch's torch_parallel_for.
struct HostFunction {
  uintptr_t address, parallel_for;
  int64_t tasks, grain;
};

class Program {
 public:
  // The inputs arrive in the first slots.
  Program(size_t slots, size_t inputs, std::vector<size_t> outputs);

  // Allocation, views, library calls and collectives. With several outputs, `function` returns a sequence.
  void add_call(nb::callable function, std::vector<size_t> inputs, std::vector<size_t> outputs);
  // A callable target gets the address of the words, and launches a kernel on a device.
  void add_kernel(std::variant<HostFunction, nb::callable> target, std::vector<int64_t> words,
                  std::vector<Patch> patches);
  void add_free(size_t slot);

  // Ends a step.
  void add_mark();

  // `observer`, unless it is None, is called at each mark.
  nb::list run(nb::list inputs, nb::handle observer) const;

 private:
  using Slots = std::vector<nb::object>;

  struct Call {
    nb::callable function;
    std::vector<size_t> inputs, outputs;
    void run(Slots& slots) const;
  };
  struct Kernel {
    std::variant<HostFunction, nb::callable> target;
    std::vector<int64_t> words;
    std::vector<Patch> patches;
    void run(Slots& slots) const;
  };
  struct Free {
    size_t slot;
    void run(Slots& slots) const { slots.at(slot).reset(); }
  };

  struct Mark {
    void run(Slots&) const {}
  };

  size_t slots_, inputs_;
  std::vector<size_t> outputs_;
  std::vector<std::variant<Call, Kernel, Free, Mark>> instructions_;
};

// A hashable summary of all that a program assumes of its inputs. `by_value` lists the scalars that
// decide a shape.
nb::tuple signature(nb::list inputs, nb::handle tensor_type, const std::vector<size_t>& by_value);

}  // namespace meshfuser
