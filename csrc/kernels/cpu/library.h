// The functions that the CPU leaves to an instruction or to a library.
extern "C" void* dlopen(const char*, int);
extern "C" void* dlsym(void*, const char*);

namespace mf {

// Lane by lane. Compilers make one instruction of this loop where there is one.
#define MF_LANEWISE(name, builtin)                                     \
  template <class V, class... Rest>                                    \
  MF_INLINE V name(V x, Rest... rest) {                                \
    V result;                                                          \
    for (int lane = 0; lane < kWidth<V>; ++lane) {                     \
      if constexpr (sizeof(Lane<V>) == 4) {                            \
        result[lane] = __builtin_##builtin##f(x[lane], rest[lane]...); \
      } else {                                                         \
        result[lane] = __builtin_##builtin(x[lane], rest[lane]...);    \
      }                                                                \
    }                                                                  \
    return result;                                                     \
  }

MF_LANEWISE(ceil, ceil)
MF_LANEWISE(floor, floor)
MF_LANEWISE(fma, fma)
MF_LANEWISE(fmod, fmod)
MF_LANEWISE(lgamma, lgamma)
MF_LANEWISE(nextafter, nextafter)
MF_LANEWISE(rint, rint)
MF_LANEWISE(sqrt, sqrt)
MF_LANEWISE(trunc, trunc)

#if defined(__AVX__)

#if defined(__AVX512F__)
#define MF_SLEEF_NAME(T, name, bound) \
  (sizeof(T) == 4 ? "Sleef_" #name "f16_" #bound : "Sleef_" #name "d8_" #bound)
#else
#define MF_SLEEF_NAME(T, name, bound) \
  (sizeof(T) == 4 ? "Sleef_" #name "f8_" #bound : "Sleef_" #name "d4_" #bound)
#endif

// SLEEF is the vector library inside torch. Finding it there is quicker than linking a kernel against torch.
static inline void* find_in_torch(const char* name) {
  constexpr int lazily_if_loaded = 5;  // RTLD_LAZY | RTLD_NOLOAD
  return dlsym(dlopen("libtorch_cpu.so", lazily_if_loaded), name);
}

// Calls a function of whole registers, on as many of them as a V fills.
template <class V, class... Rest>
MF_INLINE V call_on_registers(void* function, V x, Rest... rest) {
  using Whole = Vec<Lane<V>, kRegisterBytes / sizeof(Lane<V>)>;
  constexpr int size = sizeof(V) < sizeof(Whole) ? sizeof(V) : sizeof(Whole);
  V result;
  for (int at = 0; at < sizeof(V); at += size) {
    const auto part = [at](V v) MF_LAMBDA {
      Whole whole{};
      __builtin_memcpy(&whole, reinterpret_cast<char*>(&v) + at, size);
      return whole;
    };
    const Whole y =
        reinterpret_cast<Whole (*)(Whole, decltype(part(rest))...)>(function)(part(x), part(rest)...);
    __builtin_memcpy(reinterpret_cast<char*>(&result) + at, &y, size);
  }
  return result;
}

// A kernel's source also stands alone, where there is no torch.
#define MF_LIBRARY(name, bound)                                                              \
  MF_LANEWISE(lanewise_##name, name)                                                         \
  template <class V, class... Rest>                                                          \
  __attribute__((const, noinline)) static V name(V x, Rest... rest) {                        \
    static void* const function = find_in_torch(MF_SLEEF_NAME(Lane<V>, name, bound));        \
    return function ? call_on_registers(function, x, rest...) : lanewise_##name(x, rest...); \
  }

#else
#define MF_LIBRARY(name, bound) MF_LANEWISE(name, name)
#endif

namespace library {
// The bound is in tenths of an ulp.
MF_LIBRARY(acos, u10)
MF_LIBRARY(asin, u35)
MF_LIBRARY(atan, u35)
MF_LIBRARY(atan2, u35)
MF_LIBRARY(cos, u10)
MF_LIBRARY(erfc, u15)
MF_LIBRARY(exp2, u10)
MF_LIBRARY(log10, u10)
MF_LIBRARY(log2, u10)
MF_LIBRARY(pow, u10)
MF_LIBRARY(sin, u10)
MF_LIBRARY(tan, u35)
}  // namespace library

using library::acos, library::asin, library::atan, library::atan2, library::erfc, library::exp2,
    library::log10, library::log2, library::tan;

}  // namespace mf
