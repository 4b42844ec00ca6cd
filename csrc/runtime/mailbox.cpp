#include "runtime/mailbox.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "ir/base.h"
#include "runtime/waits.h"

namespace meshfuser {

size_t Mailbox::bytes_for(size_t ranks) { return 2 * ranks * sizeof(Letter) + line; }

Mailbox::Mailbox(uintptr_t memory, size_t rank, size_t ranks, nb::callable progress)
    : letters_(reinterpret_cast<Letter*>((memory + line - 1) / line * line)),
      rank_(rank),
      ranks_(ranks),
      progress_(std::move(progress)) {
  require(ranks > 1 && rank < ranks, "a mailbox is for one of several ranks");
  letters_[2 * rank].round = letters_[2 * rank + 1].round = 0;
}

void Mailbox::post(uintptr_t source, size_t bytes) {
  require(bytes <= letter_bytes, "a letter has at most ", letter_bytes, " bytes");
  ++round_;
  misses_ = 0;
  std::memcpy(letter(rank_).content, reinterpret_cast<const void*>(source), bytes);
  letter(rank_).round.store(round_, std::memory_order_release);
}

bool Mailbox::is_complete() {
  size_t rank = 0;
  while (rank < ranks_ && letter(rank).round.load(std::memory_order_acquire) == round_) ++rank;
  if (rank < ranks_ && ++misses_ > 1000) {
    nb::gil_scoped_acquire locked;
    progress_();
  }
  return rank == ranks_;
}

bool Mailbox::try_to_collect(uintptr_t result, size_t bytes) {
  if (!is_complete()) return false;
  for (size_t rank = 0; rank < ranks_; ++rank) {
    std::memcpy(reinterpret_cast<char*>(result) + rank * bytes, letter(rank).content, bytes);
  }
  return true;
}

int Mailbox::sum(Mailbox* self, const float* source, float* result, size_t count) {
  constexpr size_t most = letter_bytes / sizeof(float);
  for (size_t start = 0; start < count; start += most) {
    const size_t length = std::min(most, count - start);
    self->post(reinterpret_cast<uintptr_t>(source + start), length * sizeof(float));
    for (int64_t turn = 0; !self->is_complete(); ++turn) back_off(turn);
    const float* total = self->letter(0).content;
    for (size_t rank = 1; rank < self->ranks_; ++rank, total = result + start) {
      std::transform(total, total + length, self->letter(rank).content, result + start, std::plus());
    }
  }
  return 0;
}

}  // namespace meshfuser
