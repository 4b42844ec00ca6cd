// Small helpers that the whole IR uses.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace meshfuser {

using Integers = std::vector<int64_t>;

// An extent that is bound at run time.
inline constexpr int64_t kDynamic = -1;

// Limits, far above real use. Beyond them planning would take hours, where a refusal takes no time.
inline constexpr size_t kMaxRanks = 1 << 16, kMaxTransforms = 256, kMaxChunks = 4096, kMaxStripes = 1 << 24;

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class Items>
std::string join(const Items& items, const char* separator = ", ") {
  std::string out;
  for (const auto& item : items) out += str(out.empty() ? "" : separator, item);
  return out;
}

// Python sees a RuntimeError.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw std::runtime_error(str(message...));
}

// Counts a negative index from the end.
inline size_t wrap(int64_t index, size_t size, const char* what) {
  const auto n = static_cast<int64_t>(size);
  require(-n <= index && index < n, what, " ", index, " is out of range [", -n, ", ", n - 1, "]");
  return index < 0 ? index + n : index;
}

}  // namespace meshfuser
