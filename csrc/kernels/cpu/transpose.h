// A square tile that is written along one axis and read along the other.
#define MF_SHARED

namespace mf {

// Of two vectors cut into blocks of `Size` lanes, interleaves the even blocks, or else the odd ones.
template <int Size, bool Odd, class V>
MF_INLINE V interleaved_blocks(V a, V b) {
  SignedLike<V> from;
  MF_FULLY for (int lane = 0; lane < kWidth<V>; ++lane) {
    from[lane] = (Odd ? lane | Size : lane & ~Size) + (lane & Size ? kWidth<V> : 0);
  }
  return shuffled(a, b, from);
}

template <int Size, class V, int W>
MF_INLINE void transpose(V (&rows)[W]) {
  if constexpr (Size > 0) {
    MF_FULLY for (int row = 0; row < W; ++row) {
      if (row & Size) continue;
      const V a = rows[row], b = rows[row + Size];
      rows[row] = interleaved_blocks<Size, false>(a, b);
      rows[row + Size] = interleaved_blocks<Size, true>(a, b);
    }
    transpose<Size / 2>(rows);
  }
}

// Rows must be put in order. They wait in `strip` until there are W of them to transpose in registers.
template <class T, int W, int Side>
struct Tile {
  using V = Vec<T, W>;
  V strip[Side / W][W];
  V columns[Side / W][Side + 1];  // the spare vector keeps a column from falling into one set of the cache

  MF_METHOD void put(Spot spot, V v) {
    strip[spot.column / W][spot.row % W] = v;
    if (spot.row % W < W - 1 && !spot.is_in_last_row) return;
    V block[W];
    MF_FULLY for (int row = 0; row < W; ++row) block[row] = strip[spot.column / W][row];
    transpose<W / 2>(block);
    MF_FULLY for (int row = 0; row < W; ++row) columns[spot.row / W][spot.column + row] = block[row];
  }

  template <class Count>
  MF_METHOD V get(Spot spot, Count) const {
    return columns[spot.column / W][spot.row];
  }
};

}  // namespace mf
