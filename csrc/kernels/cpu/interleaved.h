// Products with float32 [n, k] weights. Plain dot products would need a pass over the weights for each four
// rows. Here a vector holds a few steps of four rows, and meets those steps of one column, repeated. So one
// pass does eight rows, which is up to a fifth faster.
namespace mf {

template <int L>
struct Interleaved {
  static constexpr int kSteps = L / 4, kColumns = 6;
  using V = Vec<f32, L>;
  using Steps = Vec<f32, kSteps>;

  // Each four rows take 4 * `pitch` floats.
  MF_INLINE void pack(Matrix<f32> left, i64 rows, i64 depth, f32* to, i64 pitch) {
    for (i64 row = 0; row < rounded_up(rows, 4); ++row) {
      f32* const at = to + row / 4 * 4 * pitch + row % 4 * kSteps;
      const f32* const from = left.first + least(row, rows - 1) * left.row_stride;
      const i64 stride = left.column_stride;
      in_vectors<kSteps>(depth, [&](i64 k, auto lanes) MF_LAMBDA {
        write_vector(at + 4 * k, stride == 1 ? load<f32, kSteps>(from + k, Contiguous{}, lanes)
                                             : load<f32, kSteps>(from + k * stride, stride, lanes));
      });
    }
  }

  // Spelled so that it becomes part of the load.
  MF_INLINE V repeated(Steps steps) {
    if constexpr (kSteps == 2) {
      const f64 pair = bits<f64>(steps);
      return bits<V>(Vec<f64, 4>{pair, pair, pair, pair});
    } else {
#if defined(__AVX512F__) && !defined(__clang__)
      return __builtin_ia32_broadcastf32x4_512(steps, V{}, -1);
#else
      V all;
      MF_FULLY for (int lane = 0; lane < L; ++lane) all[lane] = steps[lane % kSteps];
      return all;
#endif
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
        const V weights = in_register(repeated(load<f32, kSteps>(columns[c] + k, Contiguous{}, lanes)));
        MF_FULLY for (int n = 0; n < N; ++n) sums[c][n] = in_register(sums[c][n] + factors[n] * weights);
      }
    };
    i64 k = 0;
    for (; k + 16 <= depth; k += 16) {
      MF_FULLY for (int c = 0; c < kColumns; ++c) {
        __builtin_prefetch(columns[c] + k + 64);
        // Vectors this wide outrun memory, unless a line is on its way to the outer cache long before.
        if constexpr (L == 16) __builtin_prefetch(columns[c] + k + 512, 0, 2);
      }
      MF_FULLY for (int i = 0; i < 16; i += kSteps) step(k + i, AllLanes{});
    }
    for (; k < depth; k += kSteps) step(k, int(least(kSteps, depth - k)));
    MF_FULLY for (int c = 0; c < kColumns; ++c) {
      MF_FULLY for (int n = 0; n < N; ++n) {
        V total = sums[c][n] + butterfly<1>(sums[c][n]);
        if constexpr (kSteps == 4) total += butterfly<2>(total);
        MF_FULLY for (int r = 0; r < 4; ++r) tile[(4 * n + r) * tile_pitch + c * apart] += total[kSteps * r];
      }
    }
  }

  // Its columns are far apart, as in Products::in_runs.
  MF_INLINE void multiply(const f32* left, i64 pitch, i64 rows, Matrix<f32> right, i64 depth, i64 columns,
                          f32* tile, i64 tile_pitch) {
    const i64 run = pieces(columns, kColumns);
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
