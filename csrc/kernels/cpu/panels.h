// Float32 products with many rows, for 32 registers. The right operand is copied, a panel of columns at a
// time, and then all the rows go past it where they lie.
namespace mf {

template <int L>
struct Panels {
  using Right = Matrix<f32>;
  using V = Vec<f32, L>;
  using Quad = Vec<f32, 4>;
  static constexpr int kRows = 8, kVectors = 3, kColumns = kVectors * L, kDeepest = 384;
  static constexpr int kTileSize = kTaskRows * kColumns;

  MF_INLINE TileShape shape(i64) { return {kTaskRows, kColumns, kColumns}; }

  // Four columns that lie along the depth become four rows of the panel.
  MF_INLINE void turn(const f32* from, i64 stride, f32* to) {
    Quad q[4];
    MF_FULLY for (int c = 0; c < 4; ++c) q[c] = read_vector<Quad>(from + c * stride);
    const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
    const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
    const Quad a = low(q[0], q[2]), b = low(q[1], q[3]), c = high(q[0], q[2]), d = high(q[1], q[3]);
    write_vector(to, low(a, b));
    write_vector(to + kColumns, high(a, b));
    write_vector(to + 2 * kColumns, low(c, d));
    write_vector(to + 3 * kColumns, high(c, d));
  }

  MF_INLINE void pack(Matrix<f32> right, i64 depth, i64 columns, f32* to) {
    i64 k = 0;
    if (columns == kColumns && right.column_stride == 1) {
      for (; k < depth; ++k)
        __builtin_memcpy(to + k * kColumns, right.first + k * right.row_stride, sizeof(V) * kVectors);
    } else if (columns == kColumns) {
      k = depth / 4 * 4;
      for (i64 c = 0; c < kColumns; c += 4) {
        for (i64 at = 0; at < k; at += 4)
          turn(right.first + c * right.column_stride + at, right.column_stride, to + at * kColumns + c);
      }
    }
    for (; k < depth; ++k) {
      for (i64 c = 0; c < kColumns; ++c)
        to[k * kColumns + c] = c < columns ? right.first[k * right.row_stride + c * right.column_stride] : 0;
    }
  }

  // Past the last row it repeats that one, into a part of the tile that nobody reads.
  MF_INLINE void add(Matrix<f32> left, i64 rows, const f32* panel, i64 depth, f32* tile, bool is_first) {
    const f32* starts[kRows];
    MF_FULLY for (int r = 0; r < kRows; ++r) starts[r] = left.first + least(r, rows - 1) * left.row_stride;
    V sums[kRows][kVectors] = {};
    for (i64 k = 0, at = 0; k < depth; ++k, at += left.column_stride, panel += kColumns) {
      V weights[kVectors];
      MF_FULLY for (int v = 0; v < kVectors; ++v) weights[v] = in_register(read_vector<V>(panel + v * L));
      __builtin_prefetch(left.first + at + 8 * left.column_stride);  // for a transposed one
      MF_FULLY for (int r = 0; r < kRows; ++r) {
        const V factor = splat<V>(starts[r][at]);
        MF_FULLY for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * weights[v];
      }
    }
    MF_FULLY for (int r = 0; r < kRows; ++r) {
      MF_FULLY for (int v = 0; v < kVectors; ++v) {
        f32* const to = tile + r * kColumns + v * L;
        write_vector(to, is_first ? sums[r][v] : read_vector<V>(to) + sums[r][v]);
      }
    }
  }

  __attribute__((noinline)) static void fill(f32* tile, TileShape, Matrix<f32> left, Matrix<f32> right,
                                             i64 rows, i64 columns, i64 depth) {
    alignas(kLine) f32 panel[kDeepest * kColumns];
    for (i64 k = 0; k < depth; k += kDeepest) {
      const i64 count = least(kDeepest, depth - k);
      pack(right.from(k, 0), count, columns, panel);
      for (i64 row = 0; row < rows; row += kRows) {
        add(left.from(row, k), rows - row, panel, count, tile + row * kColumns, k == 0);
      }
    }
  }
};

}  // namespace mf
