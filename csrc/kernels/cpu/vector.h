// Vectors on the CPU: the GCC and Clang extensions, which map onto AVX-512, AVX2, SSE and NEON alike.
#define MF_LAMBDA __attribute__((always_inline))
#define MF_INLINE static inline __attribute__((always_inline))
#define MF_METHOD inline __attribute__((always_inline))
#define MF_UNROLL
#define MF_FULLY _Pragma("GCC unroll 16")  // so that an array of vectors stays in registers

namespace mf {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

template <class T, int W>
struct VectorOf {
  typedef T Type __attribute__((vector_size(W * sizeof(T))));
};
template <class T, int W>
using Vec = typename VectorOf<T, W>::Type;

template <class T>
T plain(T);
template <class V>
using Lane = decltype(plain(V{}[0]));
template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Lane<V>);
template <class V>
using SignedLike = Vec<Lane<decltype(V{} < V{})>, kWidth<V>>;

template <class To, class From>
MF_INLINE To bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
MF_INLINE V splat(Lane<V> value) {
  return value - V{};  // unlike a sum with zero, this keeps -0
}

template <class T, class V>
MF_INLINE Vec<T, kWidth<V>> convert(V v) {
  return __builtin_convertvector(v, Vec<T, kWidth<V>>);
}

template <class Condition, class V>
MF_INLINE V select(Condition condition, V a, V b) {
  return __builtin_convertvector(condition, SignedLike<V>) ? a : b;
}

template <class V>
MF_INLINE bool any(V condition) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) {
    return __builtin_ia32_cmpd512_mask(bits<Vec<i32, 16>>(condition), Vec<i32, 16>{}, 4, -1) != 0;
  }
#endif
#if defined(__AVX__)
  if constexpr (sizeof(V) == 32) {
    return !__builtin_ia32_ptestz256(bits<Vec<i64, 4>>(condition), bits<Vec<i64, 4>>(condition));
  }
#endif
  Lane<V> found = 0;
  MF_FULLY for (int lane = 0; lane < kWidth<V>; ++lane) found |= condition[lane];
  return found != 0;
}

// Each lane of `from` numbers one of the lanes of `a` and then `b`.
template <class V>
MF_INLINE V shuffled(V a, V b, SignedLike<V> from) {
#if defined(__clang__)
  V result;
  MF_FULLY for (int lane = 0; lane < kWidth<V>; ++lane) {
    result[lane] = from[lane] < kWidth<V> ? a[from[lane]] : b[from[lane] - kWidth<V>];
  }
  return result;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

// The 64-bit products of numbers that have 32 bits. GCC does not see that one instruction gives them.
template <class V>
MF_INLINE V wide_product(V a, u32 b) {
#if defined(__AVX2__)
  if constexpr (sizeof(V) >= 16 && sizeof(V) <= kRegisterBytes) {
    asm("vpmuludq %1, %0, %0" : "+v"(a) : "v"(splat<V>(b)));
    return a;
  }
#endif
  return a * u64(b);
}

// A product that is rounded on its own, as PyTorch's is. Fused into a later subtraction,
// x * s - max(x * s) would not be zero at the maximum.
template <class V>
MF_INLINE V product(V a, V b) {
  V result = a * b;
  if constexpr (kIsFloat<Lane<V>>) {
    constexpr bool is_one_register = sizeof(V) >= 16 && sizeof(V) <= kRegisterBytes;
#if defined(__x86_64__)
    if constexpr (is_one_register) asm("" : "+v"(result));
#elif defined(__aarch64__)
    if constexpr (is_one_register) asm("" : "+w"(result));
#else
    if constexpr (is_one_register) asm("" : "+m"(result));
#endif
    if constexpr (!is_one_register) asm("" : "+m"(result));
  }
  return result;
}

// Keeps the compiler from loading a value again for each use.
template <class V>
MF_INLINE V in_register(V v) {
#if defined(__AVX__)
  if constexpr (sizeof(V) <= kRegisterBytes) asm("" : "+v"(v));
#endif
  return v;
}

template <class V, class T>
MF_INLINE V read_vector(const T* address) {
  V v;
  __builtin_memcpy(&v, address, sizeof v);
  return v;
}

template <class T>
MF_INLINE T* pointer(i64 word) {
  return reinterpret_cast<T*>(word);
}

MF_INLINE void will_write(const void* address) { __builtin_prefetch(address, 1); }

MF_INLINE void will_read(const void* address) { __builtin_prefetch(address, 0, 2); }

// The hardware's own prefetching stops at the end of each page, and a long computation hides the next loads.
MF_INLINE void will_read_on(const void* address) {
  __builtin_prefetch(static_cast<const char*>(address) + 3072);
}

template <class V, class T>
MF_INLINE void write_vector(T* address, V v) {
  __builtin_memcpy(address, &v, sizeof v);
}

template <class V>
MF_INLINE auto half_to_float(V halves) {
  using F = Vec<f32, kWidth<V>>;
#if defined(__F16C__)
  if constexpr (kWidth<V> == 8) return F(__builtin_ia32_vcvtph2ps256(bits<Vec<short, 8>>(halves)));
#endif
#if defined(__AVX512F__)
  if constexpr (kWidth<V> == 16)
    return F(__builtin_ia32_vcvtph2ps512_mask(bits<Vec<short, 16>>(halves), F{}, -1, 4));
#endif
  const auto h = convert<i32>(halves), magnitude = h & 0x7fff;
  const auto normal =
      (magnitude << 13) + select(magnitude >= 0x7c00, h * 0 + (224 << 23), h * 0 + (112 << 23));
  const auto subnormal = bits<decltype(h + 0)>(convert<f32>(magnitude) * 0x1p-24f);
  return bits<F>(select(magnitude < 0x400, subnormal, normal) | (h >> 15 << 31));
}

template <class F>
MF_INLINE auto float_to_half(F x) {
  using I = Vec<i32, kWidth<F>>;
#if defined(__F16C__)
  if constexpr (kWidth<F> == 8) return bits<Vec<u16, 8>>(__builtin_ia32_vcvtps2ph256(x, 0));
#endif
#if defined(__AVX512F__)
  if constexpr (kWidth<F> == 16)
    return bits<Vec<u16, 16>>(__builtin_ia32_vcvtps2ph512_mask(x, 0, Vec<short, 16>{}, -1));
#endif
  const I all = bits<I>(x), magnitude = all & 0x7fffffff;
  // Adding 0.5 lets the hardware round a subnormal result into the low bits.
  const I subnormal = bits<I>(bits<F>(magnitude) + 0.5f) - 0x3f000000;
  const I normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  I h = select(magnitude < (113 << 23), subnormal, normal);
  h = select(magnitude >= (143 << 23), splat<I>(0x7c00), h);
  h = select(magnitude > 0x7f800000, splat<I>(0x7e00), h);
  return convert<u16>(h | ((all >> 16) & 0x8000));
}

template <class V>
MF_INLINE auto bfloat_to_float(V halves) {
  Vec<u32, kWidth<V>> wide;  // GCC makes one instruction of this loop, and four of `convert`
  MF_FULLY for (int lane = 0; lane < kWidth<V>; ++lane) wide[lane] = halves[lane];
  return bits<Vec<f32, kWidth<V>>>(wide << 16);
}

// The upper half of each lane is the nearest bfloat16, and the lower half is left over.
template <class F>
MF_INLINE auto rounded_in_upper_half(F x) {
  using U = Vec<u32, kWidth<F>>;
  const U all = bits<U>(x);
  return select(x == x, all + 0x7fff + ((all >> 16) & 1), splat<U>(0x7fc00000));
}

template <class F>
MF_INLINE F rounded_to_bfloat(F x) {
  return bits<F>(rounded_in_upper_half(x) & 0xffff0000);
}

template <class U>
MF_INLINE Vec<u16, kWidth<U>> upper_halves(U lanes) {
#if defined(__AVX2__)
  if constexpr (kWidth<U> == 8) {  // GCC makes five instructions of the general form
    const auto picks = bits<Vec<char, 32>>(splat<Vec<i64, 4>>(0x0f0e0b0a07060302));
    const auto picked = bits<Vec<i64, 4>>(__builtin_ia32_pshufb256(bits<Vec<char, 32>>(lanes), picks));
    const auto joined = __builtin_ia32_permdi256(picked, 8);
    return bits<Vec<u16, 8>>(Vec<i64, 2>{joined[0], joined[1]});
  }
#endif
  return convert<u16>(lanes >> 16);
}

// For a float that is a bfloat16 already.
template <class F>
MF_INLINE auto rounded_float_to_bfloat(F x) {
  return upper_halves(bits<Vec<u32, kWidth<F>>>(x));
}

template <class F>
MF_INLINE auto float_to_bfloat(F x) {
#if defined(__AVX512BF16__)
  // The instruction takes subnormal numbers for zero.
  if constexpr (kWidth<F> == 16) {
    if (__builtin_expect(!__builtin_ia32_fpclassps512_mask(x, 0x20, -1), 1)) {
      Vec<u16, 16> halves;
      asm("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(x));
      return halves;
    }
  }
#endif
  return upper_halves(rounded_in_upper_half(x));
}

// Exchanges each lane with the one `Distance` away.
template <int Distance, class V>
MF_INLINE V butterfly(V v) {
  V other;
#pragma GCC unroll 16
  for (int lane = 0; lane < kWidth<V>; ++lane) other[lane] = v[lane ^ Distance];
  return other;
}

}  // namespace mf
