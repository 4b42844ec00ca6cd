#include "runtime/checksum.h"

#include <algorithm>
#include <cstring>

namespace meshfuser {
namespace {

// A bijection, in which each bit reaches both higher and lower ones.
uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 32) * 0x9E3779B97F4A7C15;
  return x ^ x >> 29;
}

}  // namespace

uint64_t checksum(uintptr_t address, size_t bytes, uint64_t salt) {
  constexpr size_t lanes = 8;  // independent chains, so that their multiplications overlap
  const auto* data = reinterpret_cast<const char*>(address);
  uint64_t states[lanes] = {}, words[lanes];
  const auto absorb = [&] {
    for (size_t lane = 0; lane < lanes; ++lane) states[lane] = mixed(states[lane] + words[lane] + 1);
  };
  size_t done = 0;
  for (; done + sizeof words <= bytes; done += sizeof words) {
    std::memcpy(words, data + done, sizeof words);
    absorb();
  }
  if (done < bytes) {
    std::ranges::fill(words, 0);
    std::memcpy(words, data + done, bytes - done);
    absorb();
  }
  uint64_t result = mixed(salt + bytes);
  for (uint64_t state : states) result = mixed(result + state);
  return result;
}

void Checksum::add_term(size_t position, size_t bytes, uint64_t salt, int64_t weight) {
  terms_.push_back({position, bytes, salt, static_cast<uint64_t>(weight)});
}

uint64_t Checksum::operator()(nb::list inputs) const {
  uint64_t sum = 0;
  for (const Term& term : terms_) {
    if (term.position >= inputs.size()) throw nb::index_error("a checksum lacks an input");
    sum += term.weight * checksum(address_of(inputs[term.position]), term.bytes, term.salt);
  }
  return sum;
}

}  // namespace meshfuser
