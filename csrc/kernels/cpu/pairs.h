// Products with float32 [n, k] weights where vectors have eight lanes. Plain dot products would need a pass
// over the weights for each four rows. Here a vector holds two steps of four rows, and meets a pair of
// weights, so one pass does eight. It is a fifth faster.
namespace mf {

struct Pairs {
  using V = Vec<f32, 8>;
  static constexpr int kColumns = 6;

  // Each four rows take 4 * `pitch` floats.
  MF_INLINE void pack(Matrix<f32> left, i64 rows, i64 depth, f32* to, i64 pitch) {
    for (i64 row = 0; row < rounded_up(rows, 4); ++row) {
      f32* at = to + row / 4 * 4 * pitch + row % 4 * 2;
      const f32* from = left.first + least(row, rows - 1) * left.row_stride;
      for (i64 k = 0; k + 1 < depth; k += 2, at += 8, from += 2 * left.column_stride) {
        at[0] = from[0], at[1] = from[left.column_stride];
      }
      if (depth % 2) at[0] = from[0], at[1] = 0;
    }
  }

  // Adds the products of 4 N rows with some columns, which are `apart` from each other in the tile.
  template <int N>
  __attribute__((noinline)) static void add(const f32* left, i64 pitch, const f32* const* columns, i64 depth,
                                            f32* tile, i64 tile_pitch, i64 apart) {
    V sums[kColumns][N] = {};
    const auto step = [&](i64 k, auto lanes) MF_LAMBDA {
      V factors[N];
      MF_FULLY for (int n = 0; n < N; ++n) factors[n] =
          in_register(read_vector<V>(left + 4 * (n * pitch + k)));
      MF_FULLY for (int c = 0; c < kColumns; ++c) {
        const f64 pair = kSame<decltype(lanes), AllLanes> ? read_vector<f64>(columns[c] + k)
                                                          : bits<f64>(Vec<f32, 2>{columns[c][k], 0});
        const V weights = in_register(bits<V>(Vec<f64, 4>{pair, pair, pair, pair}));
        MF_FULLY for (int n = 0; n < N; ++n) sums[c][n] = in_register(sums[c][n] + factors[n] * weights);
      }
    };
    i64 k = 0;
    for (; k + 16 <= depth; k += 16) {
      MF_FULLY for (int c = 0; c < kColumns; ++c) __builtin_prefetch(columns[c] + k + 64);
      MF_FULLY for (int i = 0; i < 16; i += 2) step(k + i, AllLanes{});
    }
    for (; k + 1 < depth; k += 2) step(k, AllLanes{});
    if (k < depth) step(k, 1);
    MF_FULLY for (int c = 0; c < kColumns; ++c) {
      MF_FULLY for (int n = 0; n < N; ++n) {
        const V both = sums[c][n] + butterfly<1>(sums[c][n]);
        MF_FULLY for (int r = 0; r < 4; ++r) tile[(4 * n + r) * tile_pitch + c * apart] += both[2 * r];
      }
    }
  }

  // Its columns are far apart, as in Products::in_runs.
  MF_INLINE void multiply(const f32* left, i64 pitch, i64 rows, Matrix<f32> right, i64 depth, i64 columns,
                          f32* tile, i64 tile_pitch) {
    const i64 run = (columns + kColumns - 1) / kColumns;
    for (i64 column = 0; column < run; ++column) {
      const f32* starts[kColumns];
      for (int c = 0; c < kColumns; ++c)
        starts[c] = right.first + least(column + c * run, columns - 1) * right.column_stride;
      for (i64 row = 0; row < rows; row += 8) {
        (rows - row > 4 ? add<2> : add<1>)(left + row * pitch, pitch, starts, depth,
                                           tile + row * tile_pitch + column, tile_pitch, run);
      }
    }
  }
};

}  // namespace mf
