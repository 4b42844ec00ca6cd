// What CUDA gives a kernel, declared for the host compiler. runtime.cpp implements it.
#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, blocks)
#define __shared__ static __attribute__((section("shim_shared")))
#define threadIdx shim_thread()
#define blockIdx shim_block()
#define memcpy __builtin_memcpy

struct ShimIndex {
  unsigned x;
};

extern "C" {
ShimIndex shim_thread();
ShimIndex shim_block();
void __syncthreads();
unsigned long long shim_shuffle(unsigned mask, unsigned long long bits, int distance);
float cvt_f32_f16(unsigned short half);
unsigned short cvt_f16_f32(float x);

extern char __start_shim_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shim_shared[] __attribute__((weak, visibility("hidden")));
char* shim_shared_begin() { return __start_shim_shared; }
char* shim_shared_end() { return __stop_shim_shared; }

#define UNARY(name) \
  float name##f(float); \
  double name(double);
#define BINARY(name) \
  float name##f(float, float); \
  double name(double, double);
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos) UNARY(cosh)
UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(lgamma) UNARY(log)
UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(rint) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh)
UNARY(trunc) BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(nextafter) BINARY(pow)
}

static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
static inline float ex2_approx(float x) { return flushed(exp2f(x)); }
static inline float rcp_approx(float x) { return flushed(1 / x); }
static inline float __fmul_rn(float a, float b) { return a * b; }
static inline double __dmul_rn(double a, double b) { return a * b; }

template <class T>
static inline T __shfl_xor_sync(unsigned mask, T value, int distance) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shim_shuffle(mask, bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}
