// A matrix product of a few rows, which takes as long as reading its right operand. A team computes one
// vector of columns for all the rows, and then a member for each row runs the rest of the kernel on that
// row's sums.
#define MF_MULTIPLIER(...)                   \
  __shared__ Scratch<kScratchBytes> scratch; \
  Multiplier team { {scratch.bytes}, __VA_ARGS__ }

namespace mf {

// `Wide` says that one access can move a vector of it, along the axis that the product walks.
template <class T, bool Wide>
struct Matrix {
  static constexpr int kBits = 0;
  const Memory<T>* first;
  i64 row_stride, column_stride;

  template <int W, class Count>
  MF_METHOD Vec<f32, W> at(i64 row, i64 column, i64 stride, Count live) const {
    const Memory<T>* const address = first + row * row_stride + column * column_stride;
    if constexpr (Wide) {
      return load<T, W>(address, Contiguous{}, live);
    } else {
      return load<T, W>(address, stride, live);
    }
  }
};

// A quantized weight, whose format is in _ops/packing.py. `Wide` is as for a Matrix, along its rows of words.
template <int Bits, bool Wide>
struct Packed {
  static constexpr int kBits = Bits, kWords = kGroup * Bits / 16;
  const u16* first;
  i64 pitch;

  template <int W, class Count>
  MF_METHOD Vec<i32, W> words(i64 group, int word, i64 n, Count live) const {
    const u16* const address = first + (group * (kWords + 1) + word) * pitch + n;
    if constexpr (Wide) {
      return load<packed16, W>(address, Contiguous{}, live);
    } else {
      return load<packed16, W>(address, 1, live);
    }
  }

  // Some elements of a column of the weight [n, k].
  template <int W, class Count>
  MF_METHOD Vec<f32, W> at(i64 n, i64 k, i64, Count live) const {
    const int within = k % kGroup;
    const auto codes = words<W>(k / kGroup, within % kWords, n, live) >> (within / kWords * Bits);
    return dequantized<Bits>(codes, words<W>(k / kGroup, kWords, n, live));
  }
};

// If the right operand is contiguous along the depth, each member takes `Depths` terms of a sum at a time.
// Otherwise that is 0. Spare rows and columns repeat the last one, so that no load needs a branch.
template <class Base, class Left, class Right, int Rows, int Columns, int Depths>
struct Products : Base {
  using Sums = Vec<f32, Columns>;
  Left left;
  Right right;
  i64 rows, depth;
  Sums mine;
  i64 top;  // the first row of this team's band

  MF_INLINE i64 at_most(i64 a, i64 b) { return a < b ? a : b; }
  MF_METHOD i64 row(int r) const { return at_most(top + r, rows - 1); }

  MF_METHOD void add_along_depth(Sums (&sums)[Rows], i64 column, i64 columns) const {
    _Pragma("unroll 2") for (i64 k = Base::member() * Depths; k < depth; k += Base::kSize * Depths) {
      Vec<f32, Depths> weights[Columns];
      MF_UNROLL for (int c = 0; c < Columns; ++c) {
        weights[c] = right.template at<Depths>(k, at_most(column + c, columns - 1), 1, AllLanes{});
      }
      MF_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto x = left.template at<Depths>(row(r), k, left.column_stride, AllLanes{});
        MF_UNROLL for (int c = 0; c < Columns; ++c) {
          MF_UNROLL for (int d = 0; d < Depths; ++d) sums[r][c] += x[d] * weights[c][d];
        }
      }
    }
  }

  template <class Count>
  MF_METHOD void add_along_columns(Sums (&sums)[Rows], i64 column, Count live) const {
    _Pragma("unroll 4") for (i64 k = Base::member(); k < depth; k += Base::kSize) {
      const Sums weights = right.template at<Columns>(k, column, 1, live);
      MF_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r] = sums[r] + weights * left.template at<1>(row(r), k, 1, AllLanes{})[0];
      }
    }
  }

  // Each member takes whole groups of a quantized weight, and so loads each word once.
  template <class Count>
  MF_METHOD void add_groups(Sums (&sums)[Rows], i64 column, Count live) const {
    for (i64 group = Base::member(); group * kGroup < depth; group += Base::kSize) {
      const auto scales = right.template words<Columns>(group, Right::kWords, column, live);
      _Pragma("unroll 4") for (int word = 0; word < Right::kWords; ++word) {
        const auto codes = right.template words<Columns>(group, word, column, live);
        MF_UNROLL for (int field = 0; field < 16 / Right::kBits; ++field) {
          const i64 k = group * kGroup + field * Right::kWords + word;
          const Sums weights = dequantized<Right::kBits>(codes >> (field * Right::kBits), scales);
          MF_UNROLL for (int r = 0; r < Rows; ++r) {
            if (k < depth) sums[r] = sums[r] + weights * left.template at<1>(row(r), k, 1, AllLanes{})[0];
          }
        }
      }
    }
  }

  // Only quantized products have more than one band of rows. Neighbouring teams share a band.
  template <int W, bool OneRow, class Index, class Body>
  MF_METHOD void tasks(Index, Index, Index columns, Body body) {
    const Index count = (columns + W - 1) / W * ((rows + Rows - 1) / Rows);
    Base::template tasks<W, false>(0, count, columns,
                                   [&](Index, Index band, Index column, typename Base::Count live) {
                                     Sums sums[Rows] = {};
                                     top = band * Rows;
                                     if constexpr (Depths > 0) {
                                       add_along_depth(sums, column, columns);
                                     } else if constexpr (Right::kBits > 0) {
                                       add_groups(sums, column, live);
                                     } else {
                                       add_along_columns(sums, column, live);
                                     }
                                     MF_UNROLL for (int r = 0; r < Rows; ++r) {
                                       const Sums total = Base::template across_members<Sum>(sums[r]);
                                       if (r == 0 || r == Base::member()) mine = total;
                                     }
                                     if (Base::member() < at_most(Rows, rows - top) && Base::task() < count)
                                       body(0, Index(top + Base::member()), column, live);
                                   });
  }

  template <int W>
  MF_METHOD Sums product() const {
    return mine;
  }

  MF_INLINE bool leads() { return true; }
};

}  // namespace mf
