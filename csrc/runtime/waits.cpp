#include "runtime/waits.h"

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "ir/base.h"

namespace meshfuser {
namespace {

PyObject* mark = nullptr;  // never released, since Python is gone by the time that static objects are
uint64_t marks = 0;
thread_local uint64_t rounds = 0;
std::atomic<bool> interrupted = false;
std::atomic<void (*)(int)> pythons_handler = nullptr;

void on_interrupt(int signal) {
  interrupted = true;
  pythons_handler.load()(signal);
}

struct Numbers {
  uint64_t checksum, wish;
};

constexpr int64_t spins = 100;

// Unlike a library's own wait, this sees Ctrl-C.
void pause(int64_t turn) {
  if (turn < spins) return;
  if (PyErr_CheckSignals()) throw nb::python_error();
  nb::gil_scoped_release unlocked;
  back_off(turn);
}

}  // namespace

void back_off(int64_t turn) {
  if (turn < spins) return;
  turn < 50'000 ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(500));
}

void mark_wait(nb::handle what) {
  if (interrupted && !what.is_none()) {
    interrupted = false;
    if (PyErr_CheckSignals()) throw nb::python_error();
  }
  ++marks;
  Py_XSETREF(mark, what.inc_ref().ptr());
}

nb::tuple marked_wait() { return nb::make_tuple(nb::handle(mark ? mark : Py_None), marks); }

void notice_interrupts() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if (action.sa_flags & SA_SIGINFO || handler == SIG_DFL || handler == SIG_IGN) return;
  if (!pythons_handler) pythons_handler = handler;
  if (handler != pythons_handler) return;  // it is ours, or another's that may call ours
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

bool is_interrupted() { return interrupted; }

uint64_t checks_started() { return rounds; }

CheckRound::CheckRound(nb::bytearray mine, nb::bytearray everyone, nb::callable start, nb::callable is_done,
                       nb::callable explain)
    : mine_(mine), everyone_(everyone), start_(start), is_done_(is_done), explain_(explain) {
  require(mine.size() && everyone.size() % mine.size() == 0, "a round needs room for whole tokens");
}

void CheckRound::cast(nb::bytes token, nb::object fingerprint, nb::handle checksum, nb::list inputs) {
  require(token.size() + sizeof(Numbers) == mine_.size(), "a vote has ", mine_.size(), " bytes");
  Numbers numbers{0, std::exchange(wish, 0)};
  count();  // an interrupt may have left one open
  if (!checksum.is_none()) numbers.checksum = nb::cast<uint64_t>(checksum(inputs));
  std::memcpy(mine_.data(), token.data(), token.size());
  std::memcpy(static_cast<char*>(mine_.data()) + token.size(), &numbers, sizeof numbers);
  mark_wait(waiting);
  ++rounds;
  ++number;
  start_();
  mark_wait(Py_None);
  fingerprint_ = std::move(fingerprint);
  inputs_ = checked(PyList_AsTuple(inputs.ptr()));  // a run empties the list
}

nb::object CheckRound::count() {
  if (!fingerprint_.is_valid()) return nb::none();
  mark_wait(waiting);
  for (int64_t turn = 0; is_done_().is(Py_False); ++turn) pause(turn);
  mark_wait(Py_None);
  const nb::object fingerprint = std::move(fingerprint_), inputs = std::move(inputs_);
  const auto* first = static_cast<const char*>(everyone_.data());
  const size_t token_bytes = mine_.size() - sizeof(Numbers);
  bool differ = false;
  uint64_t total = 0;
  for (const char* vote = first; vote < first + everyone_.size(); vote += mine_.size()) {
    Numbers numbers;
    std::memcpy(&numbers, vote + token_bytes, sizeof numbers);
    total += numbers.checksum;
    common_wish = vote == first || numbers.wish == common_wish ? numbers.wish : 0;
    differ |= std::memcmp(vote, first, token_bytes) != 0;
  }
  return differ || total ? explain_(fingerprint, inputs) : nb::none();
}

void CheckRound::settle() {
  const nb::object error = count();
  if (error.is_none()) return;
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

}  // namespace meshfuser
