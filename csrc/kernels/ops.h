// What the ops' expressions call, for both targets.
namespace mf {

template <class V>
MF_INLINE V like(V, Lane<V> value) {
  return splat<V>(value);
}

template <class V>
MF_INLINE V infinity(V) {
  return splat<V>(bits<f32>(0x7f800000));
}

template <class V>
MF_INLINE V lane_numbers() {
  V numbers;
  MF_UNROLL for (int lane = 0; lane < kWidth<V>; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class V>
MF_INLINE auto first_lane(V v) {
  return Vec<Lane<V>, 1>{v[0]};
}

template <class T, class V>
MF_INLINE auto from_memory(V stored) {
  if constexpr (kSame<T, bf16>) {
    return bfloat_to_float(stored);
  } else if constexpr (kSame<T, f16>) {
    return half_to_float(stored);
  } else if constexpr (kSame<T, boolean>) {
    return convert<i32>(convert<u16>(stored));  // compilers widen well only one step at a time
  } else if constexpr (kSame<T, packed16>) {
    return convert<i32>(stored);
  } else {
    return stored;
  }
}

template <class T, bool IsRounded = false, class V>
MF_INLINE auto to_memory(V v) {
  if constexpr (kSame<T, bf16> && IsRounded) {
    return rounded_float_to_bfloat(v);
  } else if constexpr (kSame<T, bf16>) {
    return float_to_bfloat(v);
  } else if constexpr (kSame<T, f16>) {
    return float_to_half(v);
  } else if constexpr (kSame<T, boolean>) {
    return convert<u8>(convert<u16>(v));
  } else {
    return v;
  }
}

// Converts to T, with T's rounding.
template <class T, class V>
MF_INLINE Vec<Register<T>, kWidth<V>> to(V v) {
  if constexpr (kSame<T, boolean>) {
    return convert<i32>(v != 0) & 1;
  } else if constexpr (kSame<T, Register<T>>) {
    return convert<T>(v);
  } else if constexpr (kSame<T, bf16>) {
    return rounded_to_bfloat(convert<f32>(v));
  } else {
    return from_memory<T>(to_memory<T>(convert<f32>(v)));
  }
}

constexpr int kGroup = 32;  // of weights that share a scale, as in _ops/packing.py

// Takes words whose lowest field is a weight's code, and the bits of its scale.
template <int Bits, class I>
MF_INLINE auto dequantized(I words, I scales) {
  return convert<f32>((words & ((1 << Bits) - 1)) - (1 << (Bits - 1))) * half_to_float(convert<u16>(scales));
}

// A scalar argument. A float arrives as its bits, since narrowing a double is slow on a GPU.
template <class T, int W>
MF_INLINE auto scalar(i64 word) {
  if constexpr (kSame<T, f64>) {
    return splat<Vec<f64, W>>(bits<f64>(word));
  } else if constexpr (kSame<Register<T>, f32>) {
    return to<T>(splat<Vec<f32, W>>(bits<f32>(i32(word))));
  } else {
    return splat<Vec<Register<T>, W>>(word);
  }
}

// These two propagate NaN. A target may overload them.
template <class V>
MF_INLINE V maximum(V a, V b) {
  return select(a != a, a, select(a > b, a, b));
}

template <class V>
MF_INLINE V minimum(V a, V b) {
  return select(a != a, a, select(a < b, a, b));
}

// A target may overload these two as well.
template <class V>
MF_INLINE V damped(V x, V y) {
  return x / (1 + exp(y));
}

template <class V>
MF_INLINE V normal_cdf(V x) {
  return (erf(product(x, like(x, 0.70710678118654752))) + 1) * like(x, 0.5);
}

// The power of two at or below |x|, kept to where its reciprocal is a normal number too.
template <class V>
MF_INLINE V binade(V x) {
  const V least = like(x, kSame<Lane<V>, f32> ? 0x1p-126 : 0x1p-1022), most = 1 / least;
  using Words = Vec<u32, sizeof(V) / sizeof(u32)>;
  const V power = bits<V>(bits<Words>(x) & bits<Words>(infinity(x)));
  return select(power < least, least, select(power > most, most, power));
}

// Integer division never traps, since lanes past the end of a row divide too: by zero it gives zero.
template <class V>
MF_INLINE V quotient(V a, V b) {
  const auto special = (b == 0) | (b == -1);
  return select(special, a * b, a / select(special, like(b, 1), b));
}

template <class V>
MF_INLINE V truncated_remainder(V a, V b) {
  if constexpr (kIsFloat<Lane<V>>) {
    return fmod(a, b);
  } else {
    return a % select((b == 0) | (b == -1), like(b, 1), b);
  }
}

template <class V>
MF_INLINE V floored_remainder(V a, V b) {
  const V rest = truncated_remainder(a, b);
  return select((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest);
}

template <class V>
MF_INLINE V integer_power(V base, V exponent) {
  V result = like(base, 1);
  MF_UNROLL for (int lane = 0; lane < kWidth<V>; ++lane) {
    u64 power = 1, square = base[lane];
    Lane<V> rest = exponent[lane];
    if (rest < 0) {
      power = base[lane] == 1 || base[lane] == -1;
      rest &= 1;
    }
    for (; rest > 0; rest >>= 1, square *= square) {
      if (rest & 1) power *= square;
    }
    result[lane] = power;
  }
  return result;
}

// As in PyTorch, a count that is negative or too large shifts every bit out.
template <class V>
MF_INLINE V shifted_left(V a, V count) {
  constexpr int last = 8 * sizeof(Lane<V>) - 1;
  return select((count & last) == count, a << (count & last), like(a, 0));
}

template <class V>
MF_INLINE V shifted_right(V a, V count) {
  constexpr int last = 8 * sizeof(Lane<V>) - 1;
  return a >> select((count & last) == count, count, like(a, last));
}

template <class V>
MF_INLINE V shifted_in_zeros(V a, V count) {
  constexpr int size = 8 * sizeof(Lane<V>);
  return select(count == 0, a,
                shifted_right(a, count) & ~shifted_left(like(a, -1), size - count) &
                    select((count & (size - 1)) == count, like(a, -1), like(a, 0)));
}

// The first 64 bits of Philox4x32-10 (Salmon et al., 2011), with the counter (index, stream) and the key
// `seed`.
template <class V>
MF_INLINE V philox(V index, V seed, V stream) {
  constexpr u64 low = 0xffffffff;
  const auto counter = convert<u64>(index), more = convert<u64>(stream), key = convert<u64>(seed);
  auto a = counter & low, b = counter >> 32, c = more & low, d = more >> 32;
  MF_UNROLL for (u64 round = 0; round < 10; ++round) {
    const auto first = wide_product(a, 0xD2511F53), second = wide_product(c, 0xCD9E8D57);
    a = ((second >> 32) ^ b ^ (key + round * 0x9E3779B9)) & low;
    c = ((first >> 32) ^ d ^ ((key >> 32) + round * 0xBB67AE85)) & low;
    b = second & low;
    d = first & low;
  }
  return convert<i64>(a | (b << 32));
}

// The operators of reductions.
struct Sum {
  template <class V>
  MF_INLINE V identity() {
    return splat<V>(0);
  }
  template <class V>
  MF_INLINE V combine(V a, V b) {
    return a + b;
  }
};

struct Prod {
  template <class V>
  MF_INLINE V identity() {
    return splat<V>(1);
  }
  template <class V>
  MF_INLINE V combine(V a, V b) {
    return a * b;
  }
};

struct Min {
  template <class V>
  MF_INLINE V identity() {
    if constexpr (kIsFloat<Lane<V>>) {
      return infinity(V{});
    } else {
      return splat<V>(~0ull >> (65 - 8 * sizeof(Lane<V>)));
    }
  }
  template <class V>
  MF_INLINE V combine(V a, V b) {
    return minimum(a, b);
  }
};

struct Max {
  template <class V>
  MF_INLINE V identity() {
    return -Min::identity<V>() - 1;
  }
  template <class V>
  MF_INLINE V combine(V a, V b) {
    return maximum(a, b);
  }
};

// `v`, with the lanes past the end of the row made harmless to a reduction.
template <class Op, class V, class Count>
MF_INLINE V padded(V v, Count live) {
  if constexpr (kSame<Count, AllLanes>) {
    return v;
  } else {
    return select(lane_numbers<Vec<i32, kWidth<V>>>() < live, v, Op::template identity<V>());
  }
}

// Reduces the lanes; each one ends with the result.
template <class Op, class V, int Distance = kWidth<V> / 2>
MF_INLINE V across_lanes(V v) {
  if constexpr (Distance == 0) {
    return splat<V>(v[0]);
  } else {
    return across_lanes<Op, V, Distance / 2>(Op::combine(v, butterfly<Distance>(v)));
  }
}

}  // namespace mf
