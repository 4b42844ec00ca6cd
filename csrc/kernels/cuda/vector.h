// Vectors on a GPU: the few elements that one thread moves with a 16-byte access. They offer what the
// CPU's vector extensions do, so that one expression serves both.
#define MF_LAMBDA
#define MF_INLINE static __device__ __forceinline__
#define MF_METHOD __device__ __forceinline__
#define MF_UNROLL _Pragma("unroll")

namespace mf {

template <class To, class From>
MF_INLINE To bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, int W>
struct Vec {
  using Element = T;
  static constexpr int kLanes = W;
  T lanes[W];

  MF_METHOD T& operator[](int lane) { return lanes[lane]; }
  MF_METHOD const T& operator[](int lane) const { return lanes[lane]; }
};

template <class V>
using Lane = typename V::Element;
template <class V>
constexpr int kWidth = V::kLanes;

template <class T, int W, class Function>
MF_INLINE Vec<T, W> each(Function function) {
  Vec<T, W> result;
  MF_UNROLL for (int lane = 0; lane < W; ++lane) result[lane] = T(function(lane));
  return result;
}

template <class V>
MF_INLINE V splat(Lane<V> value) {
  return each<Lane<V>, kWidth<V>>([&](int) { return value; });
}

#define MF_BINARY(op, Result)                                             \
  template <class T, int W>                                               \
  MF_INLINE Vec<Result, W> operator op(Vec<T, W> a, Vec<T, W> b) {        \
    return each<Result, W>([&](int lane) { return a[lane] op b[lane]; }); \
  }                                                                       \
  template <class T, int W>                                               \
  MF_INLINE Vec<Result, W> operator op(Vec<T, W> a, Lane<Vec<T, W>> b) {  \
    return a op splat<Vec<T, W>>(b);                                      \
  }                                                                       \
  template <class T, int W>                                               \
  MF_INLINE Vec<Result, W> operator op(Lane<Vec<T, W>> a, Vec<T, W> b) {  \
    return splat<Vec<T, W>>(a) op b;                                      \
  }
// clang-format off
MF_BINARY(+, T) MF_BINARY(-, T) MF_BINARY(*, T) MF_BINARY(/, T) MF_BINARY(%, T)
MF_BINARY(&, T) MF_BINARY(|, T) MF_BINARY(^, T) MF_BINARY(<<, T) MF_BINARY(>>, T)
MF_BINARY(==, i32) MF_BINARY(!=, i32) MF_BINARY(<, i32) MF_BINARY(<=, i32) MF_BINARY(>, i32) MF_BINARY(>=, i32)

template <class T, int W>
MF_INLINE Vec<T, W> operator-(Vec<T, W> a) { return each<T, W>([&](int lane) { return -a[lane]; }); }

template <class T, int W>
MF_INLINE Vec<T, W> operator~(Vec<T, W> a) { return each<T, W>([&](int lane) { return ~a[lane]; }); }
// clang-format on

template <class T, class V>
MF_INLINE Vec<T, kWidth<V>> convert(V v) {
  return each<T, kWidth<V>>([&](int lane) { return v[lane]; });
}

template <class Condition, class V>
MF_INLINE V select(Condition condition, V a, V b) {
  return each<Lane<V>, kWidth<V>>([&](int lane) { return condition[lane] ? a[lane] : b[lane]; });
}

template <class V>
MF_INLINE bool any(V condition) {
  bool found = false;
  MF_UNROLL for (int lane = 0; lane < kWidth<V>; ++lane) found |= condition[lane] != 0;
  return found;
}

// The 64-bit products of numbers that have 32 bits.
template <class V>
MF_INLINE V wide_product(V a, u32 b) {
  return a * u64(b);
}

// A product that is rounded on its own, never fused into a later sum.
template <class T, int W>
MF_INLINE Vec<T, W> product(Vec<T, W> a, Vec<T, W> b) {
  if constexpr (kSame<T, f32>) {
    return each<T, W>([&](int lane) { return __fmul_rn(a[lane], b[lane]); });
  } else if constexpr (kSame<T, f64>) {
    return each<T, W>([&](int lane) { return __dmul_rn(a[lane], b[lane]); });
  } else {
    return a * b;
  }
}

// What one instruction moves. The code generator has checked that addresses are multiples of its size.
template <int Bytes>
struct alignas(Bytes) Packet {
  u32 words[Bytes / 4];
};
template <>
struct Packet<2> {
  u16 word;
};
template <>
struct Packet<1> {
  u8 word;
};

template <class V>
struct Packets {
  using One = Packet<(sizeof(V) < 16 ? sizeof(V) : 16)>;
  static constexpr int kCount = sizeof(V) / sizeof(One);
  One all[kCount];
};

template <class V, class T>
MF_INLINE V read_vector(const T* address) {
  using P = Packets<V>;
  P packets;
  MF_UNROLL for (int i = 0; i < P::kCount; ++i) packets.all[i] =
      reinterpret_cast<const typename P::One*>(address)[i];
  return bits<V>(packets);
}

template <class V, class T>
MF_INLINE void write_vector(T* address, V v) {
  using P = Packets<V>;
  const P packets = bits<P>(v);
  MF_UNROLL for (int i = 0; i < P::kCount; ++i) reinterpret_cast<typename P::One*>(address)[i] =
      packets.all[i];
}

// Without the hint, a pointer that was made from an integer needs the slower generic loads.
template <class T>
MF_INLINE T* pointer(i64 word) {
  T* const address = reinterpret_cast<T*>(word);
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

MF_INLINE void will_write(const void*) {}
MF_INLINE void will_read(const void*) {}
MF_INLINE void will_read_on(const void*) {}

#ifdef __CUDACC__
MF_INLINE f32 cvt_f32_f16(u16 half) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

MF_INLINE u16 cvt_f16_f32(f32 x) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

// Each of these is one instruction, within two units in the last place. They take subnormals for zero.
MF_INLINE f32 ex2_approx(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MF_INLINE f32 rcp_approx(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// With CUDA's own division, exp and erf, activations of 16-bit floats would take longer than their memory.
template <int W>
MF_INLINE Vec<f32, W> damped(Vec<f32, W> x, Vec<f32, W> y) {
  return each<f32, W>(
      [&](int lane) { return __fmul_rn(x[lane], rcp_approx(1 + ex2_approx(y[lane] * 1.44269504f))); });
}

template <int W>
MF_INLINE Vec<f32, W> normal_cdf(Vec<f32, W> x) {
  return each<f32, W>([&](int lane) {
    // A minimax fit of the lower tail's binary logarithm. It falls without end, as the tail does.
    const f32 a = ::fabsf(x[lane]);
    f32 sum = -2.33494372e-06f * a + 3.37377506e-05f;
    sum = ((sum * a - 0.000161293512f) * a - 0.000191704343f) * a + 0.00712686621f;
    sum = ((sum * a - 0.0525336139f) * a - 0.459198281f) * a - 1.15110604f;
    const f32 tail = ex2_approx(sum * a - 1);
    return x[lane] < 0 ? tail : 1 - tail;
  });
}

template <int W>
MF_INLINE Vec<f32, W> half_to_float(Vec<u16, W> halves) {
  return each<f32, W>([&](int lane) { return cvt_f32_f16(halves[lane]); });
}

template <int W>
MF_INLINE Vec<f32, W> bfloat_to_float(Vec<u16, W> halves) {
  if constexpr (W == 1) {
    return {bits<f32>(u32(halves[0]) << 16)};
  } else {
    const auto pairs = bits<Vec<u32, W / 2>>(halves);
    return each<f32, W>(
        [&](int lane) { return bits<f32>(lane % 2 ? pairs[lane / 2] & 0xffff0000 : pairs[lane / 2] << 16); });
  }
}

#if __CUDA_ARCH__ >= 800
// Rounding two floats at once is several times as fast as rounding one.
#define MF_NARROWING(name, type)                                                                      \
  template <int W>                                                                                    \
  MF_INLINE Vec<u16, W> name(Vec<f32, W> x) {                                                         \
    Vec<u32, (W + 1) / 2> pairs;                                                                      \
    MF_UNROLL for (int i = 0; i < W; i += 2) {                                                        \
      asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pairs[i / 2]) : "f"(x[(i + 1) % W]), "f"(x[i])); \
    }                                                                                                 \
    return bits<Vec<u16, W>>(pairs);                                                                  \
  }
MF_NARROWING(float_to_half, "f16")
MF_NARROWING(float_to_bfloat, "bf16")

template <int W>
MF_INLINE Vec<f32, W> maximum(Vec<f32, W> a, Vec<f32, W> b) {
  MF_UNROLL for (int i = 0; i < W; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a[i]) : "f"(b[i]));
  return a;
}
#else
template <int W>
MF_INLINE Vec<u16, W> float_to_half(Vec<f32, W> x) {
  return each<u16, W>([&](int lane) { return cvt_f16_f32(x[lane]); });
}

template <int W>
MF_INLINE Vec<u16, W> float_to_bfloat(Vec<f32, W> x) {
  const auto all = bits<Vec<u32, W>>(x);
  return convert<u16>(select(x == x, (all + 0x7fff + ((all >> 16) & 1)) >> 16, splat<Vec<u32, W>>(0x7fff)));
}
#endif

template <int W>
MF_INLINE Vec<f32, W> rounded_to_bfloat(Vec<f32, W> x) {
  return bfloat_to_float(float_to_bfloat(x));
}

template <int W>
MF_INLINE Vec<u16, W> rounded_float_to_bfloat(Vec<f32, W> x) {
  return float_to_bfloat(x);  // one instruction converts two
}

template <int Distance, class V>
MF_INLINE V butterfly(V v) {
  return each<Lane<V>, kWidth<V>>([&](int lane) { return v[lane ^ Distance]; });
}

// These are CUDA's own accurate functions.
#define MF_LANEWISE(name)                                 \
  template <class T, int W, class... Rest>                \
  MF_INLINE Vec<T, W> name(Vec<T, W> x, Rest... rest) {   \
    Vec<T, W> result;                                     \
    MF_UNROLL for (int lane = 0; lane < W; ++lane) {      \
      if constexpr (kSame<T, f32>) {                      \
        result[lane] = ::name##f(x[lane], rest[lane]...); \
      } else {                                            \
        result[lane] = ::name(x[lane], rest[lane]...);    \
      }                                                   \
    }                                                     \
    return result;                                        \
  }

MF_LANEWISE(acos)
MF_LANEWISE(acosh)
MF_LANEWISE(asin)
MF_LANEWISE(asinh)
MF_LANEWISE(atan)
MF_LANEWISE(atan2)
MF_LANEWISE(atanh)
MF_LANEWISE(ceil)
MF_LANEWISE(copysign)
MF_LANEWISE(cos)
MF_LANEWISE(cosh)
MF_LANEWISE(erf)
MF_LANEWISE(erfc)
MF_LANEWISE(exp)
MF_LANEWISE(exp2)
MF_LANEWISE(expm1)
MF_LANEWISE(fabs)
MF_LANEWISE(floor)
MF_LANEWISE(fmod)
MF_LANEWISE(lgamma)
MF_LANEWISE(log)
MF_LANEWISE(log10)
MF_LANEWISE(log1p)
MF_LANEWISE(log2)
MF_LANEWISE(nextafter)
MF_LANEWISE(pow)
MF_LANEWISE(rint)
MF_LANEWISE(sin)
MF_LANEWISE(sinh)
MF_LANEWISE(sqrt)
MF_LANEWISE(tan)
MF_LANEWISE(tanh)
MF_LANEWISE(trunc)

}  // namespace mf
