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

// If the right operand is contiguous along the depth, each member takes `Depths` terms of a sum at a time.
// Otherwise that is 0. Spare rows and columns repeat the last one, so that no load needs a branch.
template <class Base, class Left, class Right, int Rows, int Columns, int Depths>
struct Products : Base {
  using Sums = Vec<f32, Columns>;
  Left left;
  Right right;
  i64 rows, depth;
  Sums mine;

  MF_INLINE i64 at_most(i64 a, i64 b) { return a < b ? a : b; }

  MF_METHOD void add_along_depth(Sums (&sums)[Rows], i64 column, i64 columns) const {
    _Pragma("unroll 2") for (i64 k = Base::member() * Depths; k < depth; k += Base::kSize * Depths) {
      Vec<f32, Depths> weights[Columns];
      MF_UNROLL for (int c = 0; c < Columns; ++c) {
        weights[c] = right.template at<Depths>(k, at_most(column + c, columns - 1), 1, AllLanes{});
      }
      MF_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto x = left.template at<Depths>(at_most(r, rows - 1), k, left.column_stride, AllLanes{});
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
        sums[r] = sums[r] + weights * left.template at<1>(at_most(r, rows - 1), k, 1, AllLanes{})[0];
      }
    }
  }

  template <int W, bool OneRow, class Index, class Body>
  MF_METHOD void tasks(Index, Index, Index columns, Body body) {
    const Index count = (columns + W - 1) / W;
    Base::template tasks<W, true>(0, count, columns,
                                  [&](Index, Index, Index column, typename Base::Count live) {
                                    Sums sums[Rows] = {};
                                    if constexpr (Depths > 0) {
                                      add_along_depth(sums, column, columns);
                                    } else {
                                      add_along_columns(sums, column, live);
                                    }
                                    MF_UNROLL for (int r = 0; r < Rows; ++r) {
                                      const Sums total = Base::template across_members<Sum>(sums[r]);
                                      if (r == 0 || r == Base::member()) mine = total;
                                    }
                                    if (Base::member() < rows && Base::task() < count)
                                      body(0, Base::member(), column, live);
                                  });
  }

  template <int W>
  MF_METHOD Sums product() const {
    return mine;
  }

  MF_INLINE bool leads() { return true; }
};

}  // namespace mf
