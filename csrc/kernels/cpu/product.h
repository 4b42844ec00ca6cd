// Matrix products that libraries do badly: those with few rows, and those of 16-bit floats.
namespace mf {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSums = 24;  // vectors of sums that fit in registers beside their factors
#else
constexpr int kSums = 12;
#endif
constexpr int kPackedLeft = 48 * 1024;  // floats; well within an L2 cache
constexpr int kRuns = 4;

template <int Bytes>
MF_INLINE void will_read(const void* address) {
  MF_FULLY for (int i = 0; i < Bytes; i += kLine)
      __builtin_prefetch(static_cast<const char*>(address) + i, 0, 2);
}

// Adds the sum of each vector's lanes to one of four floats.
MF_INLINE void add_totals(f32* to, Vec<f32, 4> a, Vec<f32, 4> b, Vec<f32, 4> c, Vec<f32, 4> d) {
  using V = Vec<f32, 4>;
  const V ab = V{a[0], b[0], a[1], b[1]} + V{a[2], b[2], a[3], b[3]};
  const V cd = V{c[0], d[0], c[1], d[1]} + V{c[2], d[2], c[3], d[3]};
  write_vector(to, read_vector<V>(to) + (V{ab[0], ab[1], cd[0], cd[1]} + V{ab[2], ab[3], cd[2], cd[3]}));
}

// Vectors have L lanes, and R rows share each load of the right operand, which lies as [n, k] if AlongDepth
// and otherwise as [k, n]. The order of a sum follows from the shapes.
template <class T, int L, int R, bool AlongDepth>
struct Products {
  using Right = Matrix<T>;
  using V = Vec<f32, L>;
  static constexpr int C = kSums / R;  // columns, or vectors of them, at a time
  static constexpr int kRows = R > 1 ? 48 : 1, kColumns = 768, kPitch = kColumns + 16;  // of a tile
  static constexpr int kWideColumns = 12 * kColumns,
                       kWidePitch = kWideColumns + 16;  // of one with at most R rows

  static constexpr int kTileSize = R > 1 ? kRows * kPitch : kWidePitch;
  static_assert(kTileSize >= R * kWidePitch);

  MF_INLINE TileShape shape(i64 rows) {
    return rows <= R ? TileShape{R, kWideColumns, kWidePitch} : TileShape{kRows, kColumns, kPitch};
  }

  // Converts to float32, with zeros up to `pitch`.
  MF_INLINE void pack(Matrix<T> from, i64 rows, i64 columns, f32* to, i64 pitch) {
    for (i64 row = 0; row < rows; ++row, from.first += from.row_stride, to += pitch) {
      i64 at = 0;
      for (; from.column_stride == 1 && at + L <= columns; at += L) {
        write_vector(to + at, load<T, L>(from.first + at, Contiguous{}, AllLanes{}));
      }
      for (; at < pitch; ++at) {
        to[at] =
            at < columns ? load<T, 4>(from.first + at * from.column_stride, Uniform{}, AllLanes{})[0] : 0;
      }
    }
  }

  // The dot products of R rows with C columns. Meanwhile it fetches the next columns, `pace` bytes a step.
  MF_INLINE void add_dots(const f32* left, i64 pitch, const Memory<T>* const* columns, i64 depth, f32* tile,
                          const char*& ahead, i64 pace) {
    V sums[R][C + 3] = {};
    for (i64 k = 0; k < depth; k += L, ahead += pace) {
      will_read<C * L * sizeof(Memory<T>)>(ahead);
      V right[C];
      MF_FULLY for (int c = 0; c < C; ++c) right[c] =
          in_register(load<T, L>(columns[c] + k, Contiguous{}, AllLanes{}));
      MF_FULLY for (int r = 0; r < R; ++r) {
        const V factor = in_register(read_vector<V>(left + r * pitch + k));
        MF_FULLY for (int c = 0; c < C; ++c) sums[r][c] += factor * right[c];
      }
    }
    MF_FULLY for (int r = 0; r < R; ++r) {
      MF_FULLY for (int c = 0; c < C; c += 4) {
        const V* s = sums[r] + c;
        add_totals(tile + r * kPitch + c, folded(s[0]), folded(s[1]), folded(s[2]), folded(s[3]));
      }
    }
  }

  MF_INLINE void along_depth(const f32* left, i64 pitch, i64 rows, Matrix<T> right, i64 depth, i64 columns,
                             f32* tile) {
    const i64 whole = depth / L * L, passes = rows / R;
    const i64 pace = pieces(C * L * sizeof(Memory<T>), passes);
    for (i64 column = 0; column < columns; column += C) {
      // Past the last column it repeats that one, into a part of the tile that nobody reads.
      const Memory<T>* starts[C];
      for (int c = 0; c < C; ++c)
        starts[c] = right.first + least(column + c, columns - 1) * right.column_stride;
      const char* ahead = reinterpret_cast<const char*>(starts[C - 1] + right.column_stride);
      for (i64 row = 0; row < rows; row += R) {
        add_dots(left + row * pitch, pitch, starts, whole, tile + row * kPitch + column, ahead, pace);
      }
      for (int c = 0; c < C && whole < depth; ++c) {
        const V last = load<T, L>(starts[c] + whole, Contiguous{}, int(depth - whole));
        for (i64 row = 0; row < rows; ++row) {
          tile[row * kPitch + column + c] += lanes_added(last * read_vector<V>(left + row * pitch + whole));
        }
      }
    }
  }

  // The product of R rows with a strip of C vectors. Meanwhile it fetches the strip `ahead`.
  template <class Element>
  MF_INLINE void add_strip(const f32* left, i64 pitch, const Memory<Element>* strip, i64 stride, i64 depth,
                           f32* tile, const Memory<T>* ahead, i64 pace) {
    V sums[R][C];
    MF_FULLY for (int r = 0; r < R; ++r) {
      MF_FULLY for (int c = 0; c < C; ++c) sums[r][c] = read_vector<V>(tile + r * kPitch + c * L);
    }
    for (i64 k = 0; k < depth; ++k, strip += stride, ahead += pace) {
      will_read<C * L * sizeof(Memory<T>)>(ahead);
      V right[C];
      MF_FULLY for (int c = 0; c < C; ++c) right[c] =
          in_register(load<Element, L>(strip + c * L, Contiguous{}, AllLanes{}));
      MF_FULLY for (int r = 0; r < R; ++r) {
        const V factor = splat<V>(left[r * pitch + k]);
        MF_FULLY for (int c = 0; c < C; ++c) sums[r][c] += factor * right[c];
      }
    }
    MF_FULLY for (int r = 0; r < R; ++r) {
      MF_FULLY for (int c = 0; c < C; ++c) write_vector(tile + r * kPitch + c * L, sums[r][c]);
    }
  }

  // It sweeps across a few rows of the right operand at a time, which memory streams well. With many rows on
  // the left, each strip is converted once for all of them.
  MF_INLINE void across_columns(const f32* left, i64 pitch, i64 rows, Matrix<T> right, i64 depth, i64 columns,
                                f32* tile) {
    constexpr int width = C * L, deepest = 64;
    alignas(kLine) f32 copy[deepest * width];
    const bool copies = rows > 4 * R;
    const i64 step = copies ? deepest : 16, stride = right.row_stride;
    for (i64 k = 0; k < depth; k += step) {
      const i64 count = least(step, depth - k);
      for (i64 column = 0; column < columns; column += width) {
        const Memory<T>* strip = right.first + k * stride + column;
        const bool is_copied = copies || column + width > columns;
        if (is_copied) pack({strip, stride, 1}, count, least(width, columns - column), copy, width);
        for (i64 row = 0; row < rows; row += R) {
          const f32* const factors = left + row * pitch + k;
          f32* const sums = tile + row * kPitch + column;
          const i64 pace = row ? 0 : stride;
          if (is_copied) {
            add_strip<f32>(factors, pitch, copy, width, count, sums, strip + 2 * width, pace);
          } else {
            add_strip<T>(factors, pitch, strip, stride, count, sums, strip + step * stride, pace);
          }
        }
      }
    }
  }

  // With very few rows, memory sets the pace. The hardware fetches a few long runs side by side faster than
  // one, and than any prefetching by hand: by half on an EPYC. So these read from kRuns places far apart, for
  // G rows at a time.
  static constexpr int G = R > 1 ? 2 : 1;

  MF_INLINE void runs_along_depth(const f32* left, i64 pitch, i64 rows, Matrix<T> right, i64 depth,
                                  i64 columns, f32* tile) {
    const i64 run = pieces(columns, kRuns);
    for (i64 column = 0; column < run; ++column) {
      const Memory<T>* starts[kRuns];
      for (int c = 0; c < kRuns; ++c)
        starts[c] = right.first + least(column + c * run, columns - 1) * right.column_stride;
      for (i64 row = 0; row < rows; row += G) {
        V sums[G][kRuns] = {};
        in_vectors<L>(depth, [&](i64 k, auto lanes) {
          MF_FULLY for (int c = 0; c < kRuns; ++c) {
            const V weights = load<T, L>(starts[c] + k, Contiguous{}, lanes);
            MF_FULLY for (int g = 0; g < G; ++g) sums[g][c] +=
                read_vector<V>(left + (row + g) * pitch + k) * weights;
          }
        });
        MF_FULLY for (int g = 0; g < G; ++g) {
          MF_FULLY for (int c = 0; c < kRuns; ++c) tile[(row + g) * kWidePitch + column + c * run] +=
              lanes_added(sums[g][c]);
        }
      }
    }
  }

  // Of the right operand's rows, it takes N runs of `run` each.
  template <int N>
  MF_INLINE void runs_across_columns(const f32* left, i64 pitch, i64 rows, const Memory<T>* right, i64 stride,
                                     i64 run, i64 columns, f32* tile) {
    for (i64 k = 0; k < run; ++k, right += stride) {
      for (i64 row = 0; row < rows; row += G) {
        V factors[G][N];
        MF_FULLY for (int g = 0; g < G; ++g) {
          MF_FULLY for (int n = 0; n < N; ++n) factors[g][n] =
              splat<V>(left[(row + g) * pitch + k + n * run]);
        }
        in_vectors<L>(columns, [&](i64 column, auto lanes) {
          V weights[N];
          MF_FULLY for (int n = 0; n < N; ++n) weights[n] =
              load<T, L>(right + n * run * stride + column, Contiguous{}, lanes);
          MF_FULLY for (int g = 0; g < G; ++g) {
            f32* const at = tile + (row + g) * kWidePitch + column;
            V sum = read_vector<V>(at);
            MF_FULLY for (int n = 0; n < N; ++n) sum += factors[g][n] * weights[n];
            write_vector(at, sum);
          }
        });
      }
    }
  }

  MF_INLINE void in_runs(const f32* left, i64 pitch, i64 rows, Matrix<T> right, i64 depth, i64 columns,
                         f32* tile) {
    if constexpr (AlongDepth) {
      runs_along_depth(left, pitch, rows, right, depth, columns, tile);
    } else {
      const i64 stride = right.row_stride, whole = depth / kRuns * kRuns;
      runs_across_columns<kRuns>(left, pitch, rows, right.first, stride, whole / kRuns, columns, tile);
      runs_across_columns<1>(left + whole, pitch, rows, right.first + whole * stride, stride, depth - whole,
                             columns, tile);
    }
  }

  __attribute__((noinline)) static void fill(f32* tile, TileShape shape, Matrix<T> left, Matrix<T> right,
                                             i64 rows, i64 columns, i64 depth) {
    const bool is_wide = shape.columns == kWideColumns;
    alignas(kLine) f32 packed[kPackedLeft + kRows * L];
    const i64 padded = rounded_up(rows, R), step = kPackedLeft / padded / (2 * L) * (2 * L);
    for (i64 row = 0; row < padded; ++row) {
      __builtin_memset(tile + row * shape.pitch, 0, (rounded_up(columns, 6 * L) + 8) * sizeof(f32));
    }
    for (i64 k = 0; k < depth; k += step) {
      // An odd number of vectors keeps the rows out of each other's cache sets.
      const i64 count = least(step, depth - k), pitch = rounded_up(count, L) | L;
      const Matrix<T> factors = left.from(0, k), part = right.from(k, 0);
      if constexpr (R > 1 && L >= 8 && AlongDepth && kSame<T, f32>) {
        if (!is_wide) {
          Interleaved<L>::pack(factors, rows, count, packed, pitch);
          Interleaved<L>::multiply(packed, pitch, rows, part, count, columns, tile, kPitch);
          continue;
        }
      }
      pack(factors, rows, count, packed, pitch);
      __builtin_memset(packed + rows * pitch, 0, (padded - rows) * pitch * sizeof(f32));
      if (R == 1 || is_wide) {
        in_runs(packed, pitch, rows, part, count, columns, tile);
      } else if constexpr (AlongDepth) {
        along_depth(packed, pitch, padded, part, count, columns, tile);
      } else {
        across_columns(packed, pitch, padded, part, count, columns, tile);
      }
    }
  }
};

}  // namespace mf
