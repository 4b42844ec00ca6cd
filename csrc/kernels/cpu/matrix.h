// What the kernels that multiply have in common.
namespace mf {

constexpr int kLine = 64;  // of the cache, in bytes

template <class T>
struct Matrix {
  const Memory<T>* first;
  i64 row_stride, column_stride;

  MF_METHOD Matrix from(i64 row, i64 column) const {
    return {first + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

struct TileShape {
  i64 rows, columns, pitch;
};

MF_INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
MF_INLINE i64 pieces(i64 n, i64 size) { return (n + size - 1) / size; }
MF_INLINE i64 rounded_up(i64 n, i64 step) { return pieces(n, step) * step; }

// `body` gets the first element of each vector, and its count of live lanes.
template <int L, class Body>
MF_INLINE void in_vectors(i64 extent, Body body) {
  i64 at = 0;
  for (; at + L <= extent; at += L) body(at, AllLanes{});
  if (at < extent) body(at, int(extent - at));
}

// Its lanes added up, down to four.
template <class V>
MF_INLINE Vec<f32, 4> folded(V v) {
  if constexpr (kWidth<V> == 4) {
    return v;
  } else {
    Vec<f32, kWidth<V> / 2> halves[2];
    __builtin_memcpy(halves, &v, sizeof v);
    return folded(halves[0] + halves[1]);
  }
}

template <class V>
MF_INLINE f32 lanes_added(V v) {
  const Vec<f32, 4> terms = folded(v);
  return (terms[0] + terms[2]) + (terms[1] + terms[3]);
}

}  // namespace mf
