// Products with quantized weights, whose format is in _ops/packing.py.
namespace mf {

// A packed weight, from one of the product's columns on.
struct Packed {
  const u16* first;
  i64 pitch;  // between two rows of words
  i64 column;

  MF_METHOD Packed from(i64, i64 columns) const { return {first, pitch, column + columns}; }
};

// Adds to each lane the products of its two 16-bit halves.
template <class I>
MF_INLINE I add_pairs(I sums, I a, I b) {
#if defined(__AVX512VNNI__)
  if constexpr (sizeof(I) == 64) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(I) <= kRegisterBytes) {
    I products;
    asm("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    return in_register(sums + products);
  }
#endif
  return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

// Computes `left` times the weight's transpose. Each group of the left operand is scaled to 16-bit integers,
// whose products are exact and twice as fast as those of floats. A lane is one column, and takes two steps of
// the depth at a time.
template <class T, int L, int Bits>
struct QuantizedProducts {
  using Right = Packed;
  using V = Vec<f32, L>;
  using I = Vec<i32, L>;
  using Words = Vec<u16, 2 * L>;
  static constexpr int kWords = kGroup * Bits / 16, kPairs = kGroup / 2, kStrip = 2 * L;
  static constexpr int R = L == 16 ? 8 : 4;  // rows that share each load of the weights
  static constexpr int kFewRows = 8, kRows = 64, kColumns = 768, kWideColumns = 6 * kColumns;
  static constexpr int kTileSize = kRows * (kColumns + kStrip), kDeepest = 4;  // groups

  MF_INLINE TileShape shape(i64 rows) {
    const i64 columns = rows <= kFewRows ? kWideColumns : kColumns;
    return {rows <= kFewRows ? kFewRows : kRows, columns, columns + kStrip};
  }

  // One group of one row.
  struct Factors {
    i32 pairs[kPairs];
    i32 start;  // of a sum, which takes the codes' bias out of it
    f32 scale;
  };

  MF_INLINE void round(Matrix<T> row, i64 count, Factors& to) {
    V parts[kGroup / L];
    I highest = {}, total = {};
    MF_FULLY for (int p = 0; p < kGroup / L; ++p) {
      const Memory<T>* const at = row.first + p * L * row.column_stride;
      parts[p] = count == kGroup && row.column_stride == 1
                     ? load<T, L>(at, Contiguous{}, AllLanes{})
                     : load<T, L>(at, row.column_stride, int(count - p * L));
      const I size = bits<I>(parts[p]) & 0x7fffffff;  // as an integer, NaN is the largest
      highest = size > highest ? size : highest;
    }
    const f32 largest = bits<f32>(across_lanes<Max>(highest)[0]), range = largest < 1e-30f ? 1e-30f : largest;
    MF_FULLY for (int p = 0; p < kGroup / L; ++p) {
      const I whole = bits<I>(parts[p] * (32767 / range) + 0x1.8p23f) - 0x4b400000;
      write_vector(to.pairs + p * L / 2, convert<short>(whole));
      total += whole;
    }
    to.start = -(1 << (Bits - 1)) * across_lanes<Sum>(total)[0];
    to.scale = range / 32767 + (range - range);  // NaN, unless all are finite
  }

  // Instructions interleave only within 16 bytes. So of a strip's columns, a first vector has four of each
  // eight and a second has the others, until `in_order` has been through the tile.
  template <int Half>
  MF_INLINE I interleaved(Words a, Words b) {
    SignedLike<Words> from;
#pragma GCC unroll 32
    for (int lane = 0; lane < 2 * L; ++lane)
      from[lane] = lane / 8 * 8 + Half * 4 + lane % 8 / 2 + lane % 2 * 2 * L;
    return bits<I>(shuffled(a, b, from));
  }

  template <int Half>
  MF_INLINE V out_of_order(V a, V b) {
    I from;
    MF_FULLY for (int lane = 0; lane < L; ++lane) from[lane] = lane / 4 * 8 + Half * 4 + lane % 4;
    return shuffled(a, b, from);
  }

  template <int Half>
  MF_INLINE V in_order(V a, V b) {
    I from;
    MF_FULLY for (int lane = 0; lane < L; ++lane) {
      from[lane] = (Half * L + lane) / 8 * 4 + lane % 4 + lane / 4 % 2 * L * (L > 4) + Half * L * (L == 4);
    }
    return shuffled(a, b, from);
  }

  // One group of a strip, where it lies.
  struct Stored {
    const u16* first;
    i64 pitch;

    template <class Body>
    MF_METHOD void each_pair(Body body) const {
      MF_FULLY for (int word = 0; word < kWords; word += 2) {
        const Words a = read_vector<Words>(first + word * pitch),
                    b = read_vector<Words>(first + (word + 1) * pitch);
        const Words halves[] = {bits<Words>(interleaved<0>(a, b)), bits<Words>(interleaved<1>(a, b))};
        MF_FULLY for (int field = 0; field < 16 / Bits; ++field) {
          const auto codes = [&](Words words)
                                 MF_LAMBDA { return bits<I>(words >> field * Bits & ((1 << Bits) - 1)); };
          body((field * kWords + word) / 2, codes(halves[0]), codes(halves[1]));
        }
      }
    }

    MF_METHOD void scales(V (&to)[2]) const {
      const V a = load<f16, L>(first + kWords * pitch, Contiguous{}, AllLanes{});
      const V b = load<f16, L>(first + kWords * pitch + L, Contiguous{}, AllLanes{});
      to[0] = out_of_order<0>(a, b), to[1] = out_of_order<1>(a, b);
    }
  };

  // The same, taken apart once for many rows.
  struct Spread {
    I codes[kPairs][2];
    V steps[2];

    MF_METHOD void take(Stored stored) {
      stored.each_pair([&](int pair, I a, I b) MF_LAMBDA { codes[pair][0] = a, codes[pair][1] = b; });
      stored.scales(steps);
    }

    template <class Body>
    MF_METHOD void each_pair(Body body) const {
      MF_FULLY for (int pair = 0; pair < kPairs; ++pair) body(pair, codes[pair][0], codes[pair][1]);
    }

    MF_METHOD void scales(V (&to)[2]) const { to[0] = steps[0], to[1] = steps[1]; }
  };

  template <int N, class Weights>
  MF_INLINE void add(const Factors* rows, const Weights& weights, f32* tile, i64 pitch) {
    I sums[N][2];
    MF_FULLY for (int r = 0; r < N; ++r) sums[r][0] = sums[r][1] = splat<I>(rows[r].start);
    weights.each_pair([&](int pair, I a, I b) MF_LAMBDA {
      MF_FULLY for (int r = 0; r < N; ++r) {
        const I factors = splat<I>(rows[r].pairs[pair]);
        sums[r][0] = add_pairs(sums[r][0], a, factors), sums[r][1] = add_pairs(sums[r][1], b, factors);
      }
    });
    V scales[2];
    weights.scales(scales);
    MF_FULLY for (int r = 0; r < N; ++r) {
      MF_FULLY for (int half = 0; half < 2; ++half) {
        f32* const at = tile + r * pitch + half * L;
        write_vector(at, read_vector<V>(at) + convert<f32>(sums[r][half]) * (scales[half] * rows[r].scale));
      }
    }
  }

  __attribute__((noinline)) static void add_rows(const Factors* rows, const Spread& weights, f32* tile,
                                                 i64 pitch) {
    add<R>(rows, weights, tile, pitch);
  }

  // A strip that is cut short is copied, so that no load passes the weight's end.
  MF_INLINE Stored whole(Stored strip, i64 columns, u16* spare) {
    if (__builtin_expect(columns >= kStrip, 1)) return strip;
    for (int word = 0; word <= kWords; ++word) {
      for (int c = 0; c < kStrip; ++c)
        spare[word * kStrip + c] = c < columns ? strip.first[word * strip.pitch + c] : 0;
    }
    return {spare, kStrip};
  }

  // A sweep across the columns reads many short runs side by side, which the hardware does not foresee. So it
  // fetches the next sweep's rows, one after another.
  struct Ahead {
    const u16* row;
    i64 pitch, columns, at = 0;

    MF_METHOD void fetch() {
      constexpr int lines = ((kWords + 1) * kStrip * 2 + kLine - 1) / kLine;
      MF_FULLY for (int line = 0; line < lines; ++line) __builtin_prefetch(row + at + line * kLine / 2);
      at += columns == pitch ? (kWords + 1) * kStrip : lines * kLine / 2;
      if (at >= columns && columns != pitch) row += pitch, at = 0;
    }
  };

  __attribute__((noinline)) static void fill(f32* tile, TileShape shape, Matrix<T> left, Packed right,
                                             i64 rows, i64 columns, i64 depth) {
    const i64 padded = rows > 2 ? rounded_up(rows, R) : rows, groups = pieces(depth, kGroup);
    const i64 step = rows > kFewRows ? kDeepest : 1, apart = (kWords + 1) * right.pitch;
    for (i64 row = 0; row < padded; ++row) {
      __builtin_memset(tile + row * shape.pitch, 0, rounded_up(columns, kStrip) * sizeof(f32));
    }
    Factors factors[kDeepest][kRows];
    Spread spread[kDeepest];
    u16 spare[(kWords + 1) * kStrip];
    for (i64 group = 0; group < groups; group += step) {
      const i64 count = least(step, groups - group);
      const u16* const first = right.first + group * apart + right.column;
      for (i64 row = 0; row < padded; ++row) {
        for (i64 g = 0, k = group * kGroup; g < count; ++g, k += kGroup) {
          round(left.from(least(row, rows - 1), k), least(kGroup, depth - k), factors[g][row]);
        }
      }
      Ahead ahead{first + count * apart, right.pitch, columns};
      for (i64 column = 0; column < columns && rows <= 2; column += kStrip) {
        ahead.fetch();
        const Stored strip = whole({first + column, right.pitch}, columns - column, spare);
        (rows == 1 ? add<1>(factors[0], strip, tile + column, 0)
                   : add<2>(factors[0], strip, tile + column, shape.pitch));
      }
      for (i64 column = 0; column < columns && rows > 2; column += kStrip) {
        for (i64 g = 0; g < count; ++g) {
          ahead.fetch();
          spread[g].take(whole({first + g * apart + column, right.pitch}, columns - column, spare));
        }
        for (i64 row = 0; row < padded; row += R) {
          for (i64 g = 0; g < count; ++g)
            add_rows(factors[g] + row, spread[g], tile + row * shape.pitch + column, shape.pitch);
        }
      }
    }
    for (i64 row = 0; row < rows; ++row) {
      for (f32 *at = tile + row * shape.pitch, *end = at + columns; at < end; at += kStrip) {
        const V a = read_vector<V>(at), b = read_vector<V>(at + L);
        write_vector(at, in_order<0>(a, b));
        write_vector(at + L, in_order<1>(a, b));
      }
    }
  }
};

// Computes `left` times the weight itself, whose scales then change with each step of a sum. So a few columns
// at a time become floats, in the cache.
template <class T, int L, int Bits>
struct QuantizedGradients {
  using Right = Packed;
  using Floats = Products<f32, L, 4, true>;
  static constexpr int kWords = kGroup * Bits / 16, kTileSize = Floats::kTileSize, kDeepest = 512,
                       kStrip = 12;

  MF_INLINE TileShape shape(i64) { return {Floats::kRows, Floats::kColumns, Floats::kPitch}; }

  MF_INLINE void unpack(Packed right, i64 start, i64 count, f32* to) {
    const i64 within = right.column % kGroup;
    const u16* const group = right.first + right.column / kGroup * (kWords + 1) * right.pitch + start;
    in_vectors<L>(count, [&](i64 at, auto lanes) {
      const auto words = load<packed16, L>(group + within % kWords * right.pitch + at, Contiguous{}, lanes);
      const auto scales = load<packed16, L>(group + kWords * right.pitch + at, Contiguous{}, lanes);
      write_vector(to + at, dequantized<Bits>(words >> int(within / kWords * Bits), scales));
    });
  }

  __attribute__((noinline)) static void fill(f32* tile, TileShape shape, Matrix<T> left, Packed right,
                                             i64 rows, i64 columns, i64 depth) {
    constexpr int pitch = kDeepest + L;
    alignas(kLine) f32 factors[Floats::kRows * pitch], weights[kStrip * pitch];
    const i64 padded = rounded_up(rows, 4);
    __builtin_memset(tile, 0, padded * shape.pitch * sizeof(f32));
    __builtin_memset(factors + rows * pitch, 0, (padded - rows) * pitch * sizeof(f32));
    for (i64 k = 0; k < depth; k += kDeepest) {
      const i64 count = least(kDeepest, depth - k);
      Products<T, L, 4, true>::pack(left.from(0, k), rows, count, factors, pitch);
      for (i64 column = 0; column < columns; column += kStrip) {
        const i64 width = least(kStrip, columns - column);
        for (i64 c = 0; c < width; ++c) unpack(right.from(0, column + c), k, count, weights + c * pitch);
        Floats::along_depth(factors, pitch, padded, {weights, 1, pitch}, count, width, tile + column);
      }
    }
  }
};

}  // namespace mf
