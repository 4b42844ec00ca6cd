// The loops of a CPU kernel. A thread takes a range of tasks, and does each one alone.
#define MF_KERNEL(name, words) extern "C" void name(i64 first_task, i64 last_task, const i64* args)
#define MF_TEAM \
  Team team { first_task, last_task }
#define MF_LIVE auto
// In a group, each statement is done for all of the vectors before the next one.
#define MF_EACH(axis)                       \
  MF_FULLY for (int u = 0; u < group.kSize; \
                ++u) if (const Index slot = first_slot + u, axis = first_lane_at + u * W; true)

namespace mf {

// Steps take turns among a few vectors, so that each need not wait for the one before. The `Siblings` of a
// sweep share the registers. Sums have two levels, so that the rounding error of a long row stays small.
template <class Op, class V, int Siblings = 1>
struct Accumulator {
  static constexpr int kTurns = Siblings == 1 ? 4 : Siblings <= 3 ? 2 : 1;
  V recent[kTurns], earlier = Op::template identity<V>();
  u32 count = 0;

  MF_METHOD Accumulator() { restart(); }

  MF_METHOD void restart() {
    MF_FULLY for (int turn = 0; turn < kTurns; ++turn) recent[turn] = Op::template identity<V>();
  }

  MF_METHOD V value() const {
    V v = recent[0];
    MF_FULLY for (int turn = 1; turn < kTurns; ++turn) v = Op::combine(v, recent[turn]);
    return Op::combine(earlier, v);
  }

  // In a group, only the first vector `counts`.
  MF_METHOD void add(V v, bool counts = true) {
    const V next = Op::combine(recent[0], v);
    MF_FULLY for (int turn = 1; turn < kTurns; ++turn) recent[turn - 1] = recent[turn];
    recent[kTurns - 1] = next;
    if (kSame<Op, Sum> && kIsFloat<Lane<V>> && counts && __builtin_expect(++count % 128 == 0, 0)) {
      earlier = value();
      restart();
    }
  }
};

// One vector's chain of instructions is longer than the processor looks ahead. Several side by side keep it
// busy.
template <int Size>
struct Group {
  static constexpr int kSize = Size;
};

// Tells whether the vector at `lane` of a group is the first on its cache line, and so worth a prefetch.
template <class T>
MF_INLINE bool starts_line(const T*, int lane) {
  return lane * sizeof(T) % 64 == 0;
}

template <int Size, class Body>
struct InGroups {
  Body body;
};

template <int Size, class Body>
MF_INLINE InGroups<Size, Body> in_groups(Body body) {
  return {body};
}

struct Team {
  i64 first_task, last_task;

  // A loop is flat: rows of `extent` elements, taken W at a time. `body` gets the number of the
  // iteration, the row, the first element and the count of live lanes.
  template <int W, bool OneRow, class Body>
  MF_INLINE void sweep(i64 first, i64 last, i64 extent, Body body) {
    const i64 per_row = (extent + W - 1) / W, full = extent / W;
    i64 row = OneRow || first == 0 ? 0 : first / per_row;
    for (i64 start = row * per_row; start < last && first < last; start += per_row, ++row) {
      const i64 stop = last - start < full ? last - start : full;
      for (i64 at = first > start ? first - start : 0; at < stop; ++at) {
        body(start + at - first, row, at * W, AllLanes{});
      }
      if constexpr (W > 1) {
        if (full < per_row && start + full < last) body(start + full - first, row, full * W, int(extent % W));
      }
      if constexpr (OneRow) break;
    }
  }

  // Likewise, but `body` takes a group of vectors while there are enough, and also gets their number.
  template <int W, bool OneRow, int Size, class Body>
  MF_INLINE void sweep(i64 first, i64 last, i64 extent, InGroups<Size, Body> groups) {
    const i64 per_row = (extent + W - 1) / W, full = extent / W;
    i64 row = OneRow || first == 0 ? 0 : first / per_row;
    for (i64 start = row * per_row; start < last && first < last; start += per_row, ++row) {
      const i64 stop = last - start < per_row ? last - start : per_row;
      i64 at = first > start ? first - start : 0;
      for (; at + Size <= (stop < full ? stop : full); at += Size) {
        groups.body(start + at - first, row, at * W, AllLanes{}, Group<Size>{});
      }
      for (; at < stop; ++at) {
        groups.body(start + at - first, row, at * W, int(at < full ? W : extent % W), Group<1>{});
      }
      if constexpr (OneRow) break;
    }
  }

  template <int W, bool OneRow, class Body>
  MF_METHOD void tasks(i64, i64, i64 extent, Body body) const {
    sweep<W, OneRow>(first_task, last_task, extent, body);
  }

  template <int W, bool OneRow, int Slots, class Body>
  MF_METHOD void steps(i64 first, i64 last, i64 extent, Body body) const {
    sweep<W, OneRow>(first, last, extent, body);
  }

  template <int W, bool OneRow, class Body>
  MF_METHOD void rows(i64 first, i64 last, i64 extent, Body body) const {
    sweep<W, OneRow>(first, last, extent, body);
  }

  // One tile of a matrix, row by row. `body` gets the spot, the row, the first column and the count of live
  // lanes.
  template <int W, int Side, class Body>
  MF_METHOD void tile(i64 top, i64 rows, i64 left, i64 columns, Body body) const {
    const u32 height = rows - top < Side ? rows - top : Side,
              width = columns - left < Side ? columns - left : Side;
    for (u32 row = 0; row < height; ++row) {
      u32 at = 0;
      for (; at + W <= width; at += W)
        body(Spot{row, at, row + 1 == height}, top + row, left + at, AllLanes{});
      if (at < width) body(Spot{row, at, row + 1 == height}, top + row, left + at, int(width - at));
    }
  }

  MF_METHOD void wait() const {}

  template <bool AcrossLanes, class Op, class V, int Siblings>
  MF_METHOD V total(const Accumulator<Op, V, Siblings>& accumulator) const {
    return AcrossLanes ? across_lanes<Op>(accumulator.value()) : accumulator.value();
  }

  MF_METHOD bool leads() const { return true; }
};

}  // namespace mf
