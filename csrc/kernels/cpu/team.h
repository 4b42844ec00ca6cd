// The loops of a CPU kernel. A thread takes a range of tasks, and does each one alone.
#define MF_KERNEL(name, words) extern "C" void name(i64 first_task, i64 last_task, const i64* args)
#define MF_TEAM \
  Team team { first_task, last_task }
#define MF_LIVE auto

namespace mf {

// Sums in two levels, so that the rounding error of a long row stays small.
template <class Op, class V>
struct Accumulator {
  V recent = Op::template identity<V>(), earlier = recent;
  u32 count = 0;

  MF_METHOD void add(V v) {
    recent = Op::combine(recent, v);
    if (kSame<Op, Sum> && kIsFloat<Lane<V>> && __builtin_expect(++count % 64 == 0, 0)) {
      earlier += recent;
      recent = V{};
    }
  }
};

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

  template <int W, bool OneRow, class Body>
  MF_METHOD void tasks(i64, i64, i64 extent, Body body) const {
    sweep<W, OneRow>(first_task, last_task, extent, body);
  }

  template <int W, bool OneRow, int Slots, class Body>
  MF_METHOD void steps(i64 first, i64 last, i64 extent, Body body) const {
    sweep<W, OneRow>(first, last, extent, body);
  }

  template <bool AcrossLanes, class Op, class V>
  MF_METHOD V total(const Accumulator<Op, V>& accumulator) const {
    const V v = Op::combine(accumulator.earlier, accumulator.recent);
    return AcrossLanes ? across_lanes<Op>(v) : v;
  }

  MF_METHOD bool leads() const { return true; }
};

}  // namespace mf
