// Runs a CUDA kernel on the host, one block at a time, with each thread as a fiber.
//
// Kernels are compiled with the thread and alignment sanitizers' instrumentation but not their runtimes,
// so every memory access comes to `access` below before it happens.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kStack = 1 << 16;
enum State { kRunnable, kAtBarrier, kAtShuffle, kDone };

struct Range {
  uintptr_t begin, end, writable;
};
struct Fiber {
  ucontext_t start;
  jmp_buf resume;
  bool started;
  State state;
  unsigned long long offered, received;
  int distance;
};
// Who last touched a byte of shared memory, and between which two barriers.
struct Touch {
  int writer = -1, written_in = -1, reader = -1, read_in = -1;
};

alignas(64) char stacks[kMaxThreads][kStack];
Fiber fibers[kMaxThreads];
jmp_buf scheduler;
std::vector<Range> tensors;
std::vector<Touch> touches;
uintptr_t shared_begin;
const char* failure;
int thread, block, epoch;
void (*entry)(const int64_t*);
const int64_t* words;

void yield(State state) {
  fibers[thread].state = state;
  if (!_setjmp(fibers[thread].resume)) _longjmp(scheduler, 1);
}

void fail(const char* why) {
  failure = why;
  yield(kDone);
}

void touch_shared(Touch& touch, bool writes) {
  const bool others_write = touch.written_in == epoch && touch.writer != thread;
  const bool others_read = touch.read_in == epoch && touch.reader != thread;
  if (others_write || (writes && others_read)) fail("a race on shared memory");
  if (!writes && touch.writer < 0) fail("a race on shared memory: it is read before it is written");
  if (writes) {
    touch.writer = thread, touch.written_in = epoch;
  } else {
    touch.reader = others_read ? kMaxThreads : thread, touch.read_in = epoch;
  }
}

void access(const void* pointer, size_t size, bool writes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address - reinterpret_cast<uintptr_t>(stacks[thread]) < kStack) return;
  if (address - shared_begin < touches.size() && address + size - shared_begin <= touches.size()) {
    for (size_t i = 0; i < size; ++i) touch_shared(touches[address - shared_begin + i], writes);
    return;
  }
  for (const Range& range : tensors) {
    if (range.begin <= address && address + size <= range.end && (range.writable || !writes)) return;
  }
  fail(writes ? "an out-of-bounds write" : "an out-of-bounds read");
}

void run_fiber() {
  while (true) {  // one turn for each block
    entry(words);
    yield(kDone);
  }
}

__attribute__((noinline)) void resume(int which) {
  thread = which;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[which];
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  getcontext(&fiber.start);
  fiber.start.uc_stack = {stacks[which], 0, kStack};
  makecontext(&fiber.start, run_fiber, 0);
  setcontext(&fiber.start);
}

bool all_in(State state, int first, int count) {
  for (int i = first; i < first + count; ++i) {
    if (fibers[i].state != state) return false;
  }
  return true;
}

// A warp runs as far ahead of the others as it may, which is what exposes a missing barrier.
void run_warp(int first) {
  while (true) {
    for (int i = first; i < first + kWarp && !failure; ++i) resume(i);
    if (failure || !all_in(kAtShuffle, first, kWarp)) return;
    for (int i = first; i < first + kWarp; ++i) fibers[i].received = fibers[i ^ fibers[i].distance].offered;
  }
}

void run_block(int threads) {
  touches.assign(touches.size(), Touch{});
  for (epoch = 0; !failure; ++epoch) {
    for (int first = 0; first < threads && !failure; first += kWarp) run_warp(first);
    if (failure || all_in(kDone, 0, threads)) return;
    if (!all_in(kAtBarrier, 0, threads)) failure = "a barrier or a shuffle that only some threads reach";
  }
}

}  // namespace

struct ShimIndex {
  unsigned x;
};

extern "C" {

// Returns what went wrong, or null.
const char* shim_launch(void (*kernel)(const int64_t*), const int64_t* arguments, int count, int64_t blocks,
                        int threads, const Range* ranges, int range_count, char* shared, char* shared_end) {
  if (blocks < 1 || blocks > 2147483647 || threads < 1 || threads > kMaxThreads || threads % kWarp) {
    return "a launch configuration outside CUDA's limits";
  }
  entry = kernel, words = arguments, failure = nullptr;
  tensors.assign(ranges, ranges + range_count);
  tensors.push_back({reinterpret_cast<uintptr_t>(words), reinterpret_cast<uintptr_t>(words + count), false});
  shared_begin = reinterpret_cast<uintptr_t>(shared);
  touches.resize(shared_end - shared);
  for (Fiber& fiber : fibers) fiber.started = false;
  for (block = 0; block < blocks && !failure; ++block) run_block(threads);
  return failure;
}

ShimIndex shim_thread() { return {static_cast<unsigned>(thread)}; }
ShimIndex shim_block() { return {static_cast<unsigned>(block)}; }
void __syncthreads() { yield(kAtBarrier); }

unsigned long long shim_shuffle(unsigned mask, unsigned long long bits, int distance) {
  if (mask != ~0u || distance < 1 || distance >= kWarp) fail("a shuffle beyond the warp");
  fibers[thread].offered = bits, fibers[thread].distance = distance;
  yield(kAtShuffle);
  return fibers[thread].received;
}

float cvt_f32_f16(unsigned short half) {
  const int exponent = half >> 10 & 31, mantissa = half & 1023;
  const float magnitude = exponent == 31 ? (mantissa ? NAN : INFINITY)
                          : exponent     ? std::ldexp(1024.f + mantissa, exponent - 25)
                                         : std::ldexp(float(mantissa), -24);
  return half >> 15 ? -magnitude : magnitude;
}

unsigned short cvt_f16_f32(float x) {
  const int sign = std::signbit(x) << 15;
  if (std::isnan(x)) return 0x7fff;
  if (std::fabs(x) >= 65520) return sign | 0x7c00;
  const int exponent = std::fabs(x) < 0x1p-14f ? -14 : std::ilogb(x);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent))));
}

#define HOOKS(size)                                                         \
  void __tsan_read##size(void* p) { access(p, size, false); }               \
  void __tsan_write##size(void* p) { access(p, size, true); }               \
  void __tsan_unaligned_read##size(void* p) { access(p, size, false); }     \
  void __tsan_unaligned_write##size(void* p) { access(p, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* p, size_t size) { access(p, size, false); }
void __tsan_write_range(void* p, size_t size) { access(p, size, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }
}
