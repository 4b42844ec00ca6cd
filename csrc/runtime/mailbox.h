// Small exchanges among the ranks of one host, through memory that they share. For one token, MPI's own
// would take a third of a small layer's time.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "runtime/python.h"

namespace meshfuser {

// In a round, each rank posts one letter and reads everyone's. A rank posts only once it has read the round
// before, so nobody is more than one round ahead, and two letters for each rank are enough.
class Mailbox {
 public:
  static constexpr size_t letter_bytes = 64 << 10;
  // Of the shared memory, which must outlive this.
  static size_t bytes_for(size_t ranks);

  // All ranks must have made theirs before one posts. A long wait keeps calling `progress`, as another rank
  // may first need a message that is on its way.
  Mailbox(uintptr_t memory, size_t rank, size_t ranks, nb::callable progress);

  void post(uintptr_t source, size_t bytes);
  // Copies the round's letters to `result`, unless one is still missing.
  bool try_to_collect(uintptr_t result, size_t bytes);

  // An all-reduce, in the form of a LibraryFunction. All ranks add in the same order, and get the same bits.
  // Like MPI's it cannot be interrupted, since the next call would be paired with this one's letter.
  static int sum(Mailbox* self, const float* source, float* result, size_t count);

 private:
  static constexpr size_t line = 64;
  struct alignas(line) Letter {
    std::atomic<uint64_t> round;
    float content[letter_bytes / sizeof(float)];
  };

  Letter& letter(size_t rank) const { return letters_[2 * rank + round_ % 2]; }
  bool is_complete();

  Letter* letters_;
  size_t rank_, ranks_;
  nb::callable progress_;
  uint64_t round_ = 0, misses_ = 0;
};

}  // namespace meshfuser
