// Transcendental functions on the CPU. The polynomials are Chebyshev or minimax fits; tests/test_math.py
// holds each function to its error bound.
namespace mf {

template <class V, class... Rest>
MF_INLINE V polynomial(V x, f64 constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<V>(constant);
  } else {
    return polynomial(x, rest...) * x + Lane<V>(constant);
  }
}

template <class V>
struct FloatFormat {
  static constexpr bool kSingle = sizeof(Lane<V>) == 4;
  static constexpr int kMantissa = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  // ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
  static constexpr Lane<V> kLn2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr Lane<V> kLn2Low = kSingle ? 1.4286068203094173e-6 : 1.9082149292705877e-10;
};

template <class V>
MF_INLINE V copysign(V magnitude, V sign) {
  using I = SignedLike<V>;
  const I sign_bit = bits<I>(splat<V>(-0.0));
  return bits<V>((bits<I>(magnitude) & ~sign_bit) | (bits<I>(sign) & sign_bit));
}

template <class V>
MF_INLINE V fabs(V x) {
  return copysign(x, V{});
}

// Passes NaN through. Unless the limit is hidden from GCC, it makes two instructions of this.
template <class V>
MF_INLINE V at_most(V x, Lane<V> limit) {
  const V top = in_register(splat<V>(limit));
  return top < x ? top : x;
}

template <class V>
MF_INLINE V power_of_two(SignedLike<V> n) {
  return bits<V>((n + FloatFormat<V>::kBias) << FloatFormat<V>::kMantissa);
}

// Finds n, and returns p, such that exp(x) = 2^n (1 + p).
template <class V>
MF_INLINE V reduced_exp(V x, SignedLike<V>& n) {
  using Format = FloatFormat<V>;
  const V shifter = splat<V>(Format::kSingle ? 0x1.8p23 : 0x1.8p52);  // rounds to an integer in the low bits
  const V shifted = x * Lane<V>(1.4426950408889634) + shifter, whole = shifted - shifter;
  n = bits<SignedLike<V>>(shifted) - bits<SignedLike<V>>(shifter);
  const V r = x - whole * Format::kLn2High - whole * Format::kLn2Low;
  if constexpr (Format::kSingle) {
    return r + r * r * polynomial(r, 0.5, 1.66665767e-1, 4.16665542e-2, 8.36323288e-3, 1.39262508e-3);
  } else {
    return r + r * r *
                   polynomial(r, 0.5, 1.6666666666666671e-1, 4.166666666666667e-2, 8.3333333333260831e-3,
                              1.3888888888883711e-3, 1.9841269875002279e-4, 2.4801587325677462e-5,
                              2.7557255170000887e-6, 2.755727347871858e-7, 2.5105312729622102e-8,
                              2.0914755325893202e-9);
  }
}

// x 2^n, which reaches both the subnormals and infinity.
template <class V>
MF_INLINE V scaled(V x, SignedLike<V> n) {
#if defined(__AVX512F__)
  if constexpr (kSame<V, Vec<f32, 16>>) return __builtin_ia32_scalefps512_mask(x, convert<f32>(n), x, -1, 4);
#endif
  return x * power_of_two<V>(n >> 1) * power_of_two<V>(n - (n >> 1));
}

template <class V>
MF_INLINE V exp(V x) {
  constexpr bool single = FloatFormat<V>::kSingle;
  // Results that round to zero are common (masked scores), and underflowing to them is slow.
  const auto vanishes = x < Lane<V>(single ? -104 : -746);
  SignedLike<V> n;
  const V p = reduced_exp(vanishes ? V{} : at_most(x, single ? 89 : 710), n);
  return vanishes ? V{} : scaled(p + 1, n);
}

template <class V>
MF_INLINE V expm1(V x) {
  SignedLike<V> n;
  const V p = reduced_exp(at_most(x < -40 ? splat<V>(-40) : x, FloatFormat<V>::kSingle ? 89 : 710), n);
  const V half = power_of_two<V>(n - 1);  // 2^n itself may overflow where the result does not
  return fabs(x) < Lane<V>(0x1p-60) ? x : (half * p + (half - Lane<V>(0.5))) * 2;
}

template <class V>
MF_INLINE V cosh(V x) {
  SignedLike<V> n;
  const V p = reduced_exp(at_most(fabs(x), FloatFormat<V>::kSingle ? 90 : 711), n),
          half = scaled(p + 1, n - 1);
  return half + Lane<V>(0.25) / half;
}

template <class V>
MF_INLINE V sinh(V x) {
  SignedLike<V> n;
  const V a = at_most(fabs(x), FloatFormat<V>::kSingle ? 90 : 711), p = reduced_exp(a, n);
  const V scale = power_of_two<V>(n), expm1 = scale * p + (scale - 1);
  return copysign(a < 20 ? (expm1 + expm1 / (expm1 + 1)) / 2 : scaled(p + 1, n - 1), x);
}

template <class V>
MF_INLINE V tanh(V x) {
  SignedLike<V> n;
  const V p = reduced_exp(at_most(fabs(x) * 2, 40), n), scale = power_of_two<V>(n);
  const V expm1 = scale * p + (scale - 1);
  return copysign(expm1 / (expm1 + 2), x);
}

template <class V>
MF_INLINE V erf(V x) {
  const V a = at_most(fabs(x), FloatFormat<V>::kSingle ? 4 : 6);
  SignedLike<V> n;
  if constexpr (FloatFormat<V>::kSingle) {
    // One polynomial gives log(erfc(a)). It is fitted loosely where erfc is too small to matter.
    const V excess = polynomial(a, -0.128379166, -0.636619389, -0.102777839, 0.0191530846, 0.000160360956,
                                -0.00166699453, 0.000632819836, -0.000117636715, 9.2557766e-06);
    const V p = reduced_exp(a * excess - a, n), scale = power_of_two<V>(n);
    return copysign(scale * p + (scale - 1), x);
  } else {
    const V square = a * a;
    // erf(a) / a serves below 1, and log(erfc(a)) + a^2 above.
    const V ratio = polynomial(square, 1.1283791670955126, -3.761263890318354e-1, 1.1283791670945006e-1,
                               -2.686617064323777e-2, 5.2239776071164227e-3, -8.5483259753896921e-4,
                               1.2055294904839708e-4, -1.492473690741966e-5, 1.6447424703317362e-6,
                               -1.6208483801871706e-7, 1.3720064546777686e-8, -7.7958988270021422e-10);
    const V log_erfcx = polynomial(
        a - 3.5, -1.862437402148174, -2.6609958836519088e-1, 3.3246945257782418e-2, -5.2256582219399813e-3,
        8.7368732354521096e-4, -1.4729777489954873e-4, 2.4386373823313103e-5, -3.8895571553251793e-6,
        5.8561390327677909e-7, -8.0693032400069655e-8, 9.5320609471550062e-9, -7.7489493826231497e-10,
        -2.5027567470717579e-11, 3.0651854734379612e-11, -9.0945681535273903e-12, 2.0554075993038623e-12,
        -4.1568031971878565e-13, 6.7032480876152191e-14, -5.2529946716340729e-15, 5.5078692024683031e-16,
        -4.1375063538440009e-16, 1.8647709480120565e-17, 3.169997093543526e-17, -5.0381750908202161e-18);
    const V p = reduced_exp(log_erfcx - square, n);
    return copysign(a >= 1 ? 1 - (p + 1) * power_of_two<V>(n) : a * ratio, x);
  }
}

template <class V>
MF_INLINE V log(V x) {
  using Format = FloatFormat<V>;
  using I = SignedLike<V>;
  const auto subnormal = x < Lane<V>(Format::kSingle ? 0x1p-126 : 0x1p-1022);
  const I all = bits<I>(subnormal ? x * Lane<V>(0x1p60) : x);
  // x = 2^e (1 + f), with 1 + f between sqrt(1/2) and sqrt(2); then log(1 + f) = 2 atanh(f / (2 + f)).
  const I n = (all - bits<I>(splat<V>(0.70710678118654752))) >> Format::kMantissa;
  const V e = convert<Lane<V>>(convert<i32>(n)) - (subnormal ? splat<V>(60) : V{});
  const V f = bits<V>(all - (n << Format::kMantissa)) - 1, s = f / (f + 2), z = s * s;
  V series;
  if constexpr (Format::kSingle) {
    series = polynomial(z, 6.6666685e-1, 3.99887784e-1, 2.95800462e-1);
  } else {
    series = polynomial(z, 6.6666666666666697e-1, 3.9999999999899447e-1, 2.8571428626001426e-1,
                        2.2222211130560726e-1, 1.8182889433757516e-1, 1.5331711346672996e-1,
                        1.4616576421644386e-1);
  }
  const V infinity = splat<V>(__builtin_inf());
  V result = e * Format::kLn2High + (f - s * (f - z * series) + e * Format::kLn2Low);
  result = x < infinity ? result : x;
  result = x == 0 ? -infinity : result;
  return x < 0 ? splat<V>(__builtin_nan("")) : result;
}

template <class V>
MF_INLINE V log1p(V x) {
  // The quotient makes up for what the sum lost.
  const V sum = x + 1, result = log(sum), corrected = result + (x - (sum - 1)) / sum;
  return sum == 1 ? x : corrected == corrected ? corrected : result;
}

constexpr f64 kLn2 = 0.69314718055994531;
constexpr f64 kHuge = 0x1p60;  // from here on 1 counts for nothing, and a square could overflow

template <class V>
MF_INLINE V asinh(V x) {
  const V a = fabs(x), square = a * a;
  const auto huge = a > Lane<V>(kHuge);
  return copysign(log1p(huge ? a : a + square / (1 + sqrt(square + 1))) + (huge ? splat<V>(kLn2) : V{}), x);
}

template <class V>
MF_INLINE V acosh(V x) {
  const V excess = x < 1 ? splat<V>(__builtin_nan("")) : x - 1;
  const auto huge = x > Lane<V>(kHuge);
  return log1p(huge ? x : excess + sqrt(excess * (excess + 2))) + (huge ? splat<V>(kLn2) : V{});
}

template <class V>
MF_INLINE V atanh(V x) {
  const V a = fabs(x);
  return copysign(log1p((a + a) / (1 - a)) / 2, x);
}

// The library's sines and powers spend most of their time on rare arguments. With a fused multiply-add, ours
// take the usual float32 ones. Each lane chooses for itself, so that no result depends on its neighbours.
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__aarch64__)
template <class V>
constexpr bool kHasFastPath = kSame<Lane<V>, f32>;
#else
template <class V>
constexpr bool kHasFastPath = false;
#endif

// sin(x + QuarterTurns pi/2), for |x| below 2^16.
template <int QuarterTurns, class V>
MF_INLINE V turned_sine(V x) {
  const V shifter = splat<V>(0x1.8p23), shifted = fma(x, splat<V>(0.63661977236758134), shifter);
  const V whole = shifter - shifted;
  V r = fma(whole, splat<V>(0x1.921fb6p+0), x);
  r = fma(whole, splat<V>(-0x1.777a5cp-25), r);
  r = fma(whole, splat<V>(-0x1.ee59dap-50), r);
  const V z = r * r;
  const V sine = r + r * z * polynomial(z, -0.166666645, 0.00833272461, -0.000195828307);
  const V cosine = polynomial(z, 1, -0.5, 0.0416666645, -0.00138882793, 2.45428711e-05);
  const auto quadrant = bits<SignedLike<V>>(shifted) + QuarterTurns;
  return bits<V>(bits<SignedLike<V>>((quadrant & 1) != 0 ? cosine : sine) ^ ((quadrant & 2) << 30));
}

template <class V>
MF_INLINE V sin(V x) {
  if constexpr (kHasFastPath<V>) {
    const V result = x == 0 ? x : turned_sine<0>(x);
    const auto rare = fabs(x) >= 0x1p16f;
    return __builtin_expect(any(rare), 0) ? (rare ? library::sin(x) : result) : result;
  } else {
    return library::sin(x);
  }
}

template <class V>
MF_INLINE V cos(V x) {
  if constexpr (kHasFastPath<V>) {
    const V result = turned_sine<1>(x);
    const auto rare = fabs(x) >= 0x1p16f;
    return __builtin_expect(any(rare), 0) ? (rare ? library::cos(x) : result) : result;
  } else {
    return library::cos(x);
  }
}

// The logarithm of a positive normal float32, as the result plus `low`.
template <class V>
MF_INLINE V long_log(V x, V& low) {
  using I = SignedLike<V>;
  const I n = (bits<I>(x) - bits<I>(splat<V>(0.70710678118654752))) >> 23;
  const V e = convert<f32>(n), m = bits<V>(bits<I>(x) - (n << 23));
  // As in `log`, with what each rounding loses carried along.
  const V f = m - 1, sum = m + 1, inverse = 1 / sum, s = product(f, inverse), z = s * s;
  const V s_low = (fma(-s, sum, f) - s * (m - (sum - 1))) * inverse;
  const V series = s * z * polynomial(z, 0.666666666, 0.400001219, 0.285508169, 0.233305743);
  const V whole = e * FloatFormat<V>::kLn2High, rough = whole + (s + s);
  const V rest = series + (s_low * (z * 2 + 2) + e * FloatFormat<V>::kLn2Low + (whole - rough + (s + s)));
  const V high = rough + rest;
  low = rough - high + rest;
  return high;
}

template <class V>
MF_INLINE V pow(V x, V y) {
  if constexpr (kHasFastPath<V>) {
    V log_low;
    SignedLike<V> n;
    const V log_high = long_log(x, log_low), high = product(y, log_high);
    const V low = fma(y, log_high, -high) + y * log_low, p = reduced_exp(high, n);
    const V result = (low * (p + 1) + p + 1) * power_of_two<V>(n);
    // A whole power often has an exact result, which only the library gives.
    const auto rare = !((x >= 0x1p-126f) & (x <= 0x1p127f) & (fabs(high) < 87)) | (rint(y) == y);
    return __builtin_expect(any(rare), 0) ? (rare ? library::pow(x, y) : result) : result;
  } else {
    return library::pow(x, y);
  }
}

}  // namespace mf
