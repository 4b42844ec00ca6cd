// Waiting for other ranks. All of it is used with Python's lock held.
#pragma once

#include <cstdint>

#include "runtime/python.h"

namespace meshfuser {

// Between two looks at what other ranks have done. It leaves the core to those that share it, and alone here
// is called without the lock.
void back_off(int64_t turn);

// What this process waits for, or None, for the thread that watches. An error leaves the mark for its
// handler. A Ctrl-C that Python has yet to see raises before a wait begins.
void mark_wait(nb::handle what);
// With a number that tells each wait from the one before.
nb::tuple marked_wait();

// Python's handler for Ctrl-C cannot run while a library blocks. After a call of the first, the second tells
// whether one has come since the latest wait began.
void notice_interrupts();
bool is_interrupted();

// How many rounds the calling thread has cast.
uint64_t checks_started();

// An all-gather of a token, a checksum and a wish from each rank. It passes if the tokens are all the same
// and the checksums add up to zero.
class CheckRound {
 public:
  // `start` begins to gather `mine` into `everyone`. If the round does not pass, every rank must call
  // `explain`, which takes the fingerprint and the inputs, and gives an exception or None.
  CheckRound(nb::bytearray mine, nb::bytearray everyone, nb::callable start, nb::callable is_done,
             nb::callable explain);

  // `checksum` is a function of the inputs, or None for zero. The inputs are kept until the count.
  void cast(nb::bytes token, nb::object fingerprint, nb::handle checksum, nb::list inputs);
  // These two do nothing if no round is open. The first gives the exception or None, and the second raises
  // it.
  nb::object count();
  void settle();

  nb::object waiting = nb::none();
  uint64_t number = 0;       // of rounds so far, which is the same on every rank
  uint64_t wish = 0;         // the next round takes it
  uint64_t common_wish = 0;  // of all ranks in the latest count, or zero if they differed

 private:
  nb::bytearray mine_, everyone_;
  nb::callable start_, is_done_, explain_;
  nb::object fingerprint_, inputs_;
};

}  // namespace meshfuser
