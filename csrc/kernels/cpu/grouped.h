// The matmul of a mixture of experts. It reads only the weights of the experts that have rows.
namespace mf {

// A task is some columns of all groups, so that threads have equal work however few experts are chosen. The
// three methods are for a group of one row, of up to kFewRows and of more.
template <class T, int L, class One, class Few, class Many>
struct GroupedProducts {
  static constexpr int kFewRows = 32;  // as in _loops/matmuls.py

  Matrix<T> left;
  typename One::Right right;  // of the first group
  Strided<i64, 2> bounds;
  Strided<T, 2> results;
  i64 groups, apart, first_row, rows, columns, depth;

  MF_METHOD i64 bound(i64 group, int which) const {
    const i64 row = *bounds.at(group, which) - first_row;
    return row < 0 ? 0 : least(row, rows);
  }

  template <class Method>
  __attribute__((noinline)) void multiply(i64 first_task, i64 last_task, i64 group, i64 top,
                                          i64 count) const {
    Tiles<T, Method> tiles{first_task, last_task, left.from(top, 0), right, count, depth};
    tiles.right.first += group * apart;
    tiles.template tasks<L, false>(0, 0, columns, [&](i64, i64 row, i64 column, int live) MF_LAMBDA {
      store<T, L>(results.at(top + row, column), Contiguous{}, live, tiles.template product<L>());
    });
  }

  MF_METHOD void run(i64 first_task, i64 last_task) const {
    const i64 start = first_task * kTaskColumns, end = least(last_task * kTaskColumns, columns);
    for (i64 row = 0; row < rows; ++row)
      __builtin_memset(results.at(row, start), 0, (end - start) * sizeof(Memory<T>));
    for (i64 group = 0; group < groups; ++group) {
      for (i64 top = bound(group, 0), bottom = bound(group, 1); top < bottom; top += kTaskRows) {
        const i64 count = least(kTaskRows, bottom - top);
        if (count == 1) {
          multiply<One>(first_task, last_task, group, top, count);
        } else if (count <= kFewRows) {
          multiply<Few>(first_task, last_task, group, top, count);
        } else {
          multiply<Many>(first_task, last_task, group, top, count);
        }
      }
    }
  }
};

}  // namespace mf
