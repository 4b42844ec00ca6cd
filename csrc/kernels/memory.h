// Loads and stores, for both targets. No access touches a lane that is not live.
namespace mf {

// Where the lanes lie from an address. A pattern may also be a stride, or a vector of offsets.
struct Contiguous {};  // one access serves; on CUDA that needs alignment
struct Uniform {};     // every lane is the same element

template <class Pattern>
MF_INLINE auto offset(Pattern pattern, int lane) {
  if constexpr (kSame<Pattern, Contiguous>) {
    return lane;
  } else if constexpr (kSame<Pattern, Uniform>) {
    return 0;
  } else if constexpr (kSame<Pattern, i32> || kSame<Pattern, i64>) {
    return pattern * lane;
  } else {
    return pattern[lane];
  }
}

template <int W, class Count>
MF_INLINE int lanes(Count live) {
  if constexpr (kSame<Count, AllLanes>) {
    return W;
  } else {
    return live;
  }
}

template <class T, int W, class Pattern, class Count>
MF_INLINE Vec<Register<T>, W> load(const Memory<T>* address, Pattern pattern, Count live) {
  using Stored = Vec<Memory<T>, W>;
  if constexpr (kSame<Pattern, Uniform>) {
    return splat<Vec<Register<T>, W>>(from_memory<T>(Vec<Memory<T>, 1>{*address})[0]);
  }
  Stored stored{};
  if (kSame<Pattern, Contiguous> && lanes<W>(live) == W) {
    stored = read_vector<Stored>(address);
  } else {
    MF_UNROLL for (int lane = 0; lane < W; ++lane) {
      if (lane < lanes<W>(live)) stored[lane] = address[offset(pattern, lane)];
    }
  }
  return from_memory<T>(stored);
}

// Lanes whose `guard` is false read nothing and are zero.
template <class T, int W, class Pattern, class Count>
MF_INLINE auto load(const Memory<T>* address, Pattern pattern, Count live, Vec<i32, W> guard) {
  if (!any(guard ^ 1)) return load<T, W>(address, pattern, live);
  Vec<Memory<T>, W> stored{};
  if (any(guard)) {
    MF_UNROLL for (int lane = 0; lane < W; ++lane) {
      if (lane < lanes<W>(live) && guard[lane]) stored[lane] = address[offset(pattern, lane)];
    }
  }
  return from_memory<T>(stored);
}

// Likewise, with one guard for all lanes.
template <class T, int W, class Pattern, class Count>
MF_INLINE auto load(const Memory<T>* address, Pattern pattern, Count live, bool guard) {
  return guard ? load<T, W>(address, pattern, live) : Vec<Register<T>, W>{};
}

// It rounds `v` to T, unless it is told that `v` is rounded already.
template <class T, int W, bool IsRounded = false, class Pattern, class Count>
MF_INLINE void store(Memory<T>* address, Pattern pattern, Count live, Vec<Register<T>, W> v) {
  const auto stored = to_memory<T, IsRounded>(v);
  if constexpr (kSame<Pattern, Uniform>) {
    *address = stored[0];
  } else if (kSame<Pattern, Contiguous> && lanes<W>(live) == W) {
    write_vector(address, stored);
  } else {
    MF_UNROLL for (int lane = 0; lane < W; ++lane) {
      if (lane < lanes<W>(live)) address[offset(pattern, lane)] = stored[lane];
    }
  }
}

}  // namespace mf
