// The loops of a GPU kernel. A block does kTeams tasks, and a team of kMembers threads shares each one.
// Asking for few resident blocks keeps the assembler from spilling registers to fit more.
#define MF_KERNEL(name, words) \
  extern "C" __global__ void __launch_bounds__(kMembers* kTeams, kResident) name(const Arguments<words> args)
#define MF_TEAM                              \
  __shared__ Scratch<kScratchBytes> scratch; \
  const Team<Index, kMembers, kTeams, kAlongRows, kRagged> team { scratch.bytes }
#define MF_SHARED __shared__
// Not `auto`, because NVRTC 13.0 takes a generic lambda for host code.
#define MF_LIVE Live<kRagged>::Count

namespace mf {

template <bool Ragged>
struct Live {
  using Count = AllLanes;
};
template <>
struct Live<true> {
  using Count = int;
};

constexpr int kWarp = 32;

template <int Count>
struct Arguments {
  i64 words[Count];
  MF_METHOD i64 operator[](int i) const { return words[i]; }
};

template <int Bytes>
struct alignas(16) Scratch {
  u8 bytes[Bytes];
};

// A square that is written along one axis and read along the other. The spare column spreads both over the
// banks.
template <class T, int W, int Side>
struct Tile {
  T elements[Side][Side + 1];

  MF_METHOD void put(Spot spot, Vec<T, W> v) {
    MF_UNROLL for (int lane = 0; lane < W; ++lane) elements[spot.row][spot.column + lane] = v[lane];
  }

  template <class Count>
  MF_METHOD Vec<T, W> get(Spot spot, Count live) const {
    return each<T, W>(
        [&](int lane) { return lane < lanes<W>(live) ? elements[spot.column + lane][spot.row] : T(0); });
  }
};

template <class Op, class V, int Siblings>
struct Accumulator {
  V value = Op::template identity<V>();
  MF_METHOD void add(V v) { value = Op::combine(value, v); }
};

// Neighbouring threads take neighbouring memory: with AlongRows they are members of one team, and
// otherwise of neighbouring teams. Ragged says that the vector axis ends in a partial vector.
template <class Index, int Members, int Teams, bool AlongRows, bool Ragged>
struct Team {
  using Count = typename Live<Ragged>::Count;
  static constexpr int kSize = Members, kThreads = Members * Teams;
  static constexpr int kSpacing = AlongRows ? 1 : Teams;  // between two members' thread numbers
  u8* scratch;

  MF_INLINE int member() { return threadIdx.x / kSpacing % Members; }
  MF_INLINE Index task() {
    return Index(blockIdx.x) * Teams + Index(AlongRows ? threadIdx.x / Members : threadIdx.x % Teams);
  }
  MF_INLINE bool leads() { return member() == 0; }

  // A loop is flat: rows of `extent` elements, taken W at a time.
  template <int W, bool OneRow, class Body>
  MF_INLINE void visit(int slot, Index iteration, Index extent, Body& body) {
    const Index per_row = (extent + W - 1) / W;
    const Index row = OneRow ? 0 : iteration / per_row, first = (iteration - row * per_row) * W;
    if constexpr (Ragged && W > 1) {
      body(slot, row, first, int(extent - first < W ? extent - first : W));
    } else {
      body(slot, row, first, AllLanes{});
    }
  }

  template <int W, bool OneRow, class Body>
  MF_INLINE void tasks(Index, Index count, Index extent, Body body) {
    const Index task = Team::task();
    // Every thread must reach a block's barriers, so a spare team repeats the last task. It stores the
    // same values, and only kernels with teams of one write in place.
    if (Members > 1 || task < count) visit<W, OneRow>(0, task < count ? task : count - 1, extent, body);
  }

  template <int W, bool OneRow, int Slots, class Body>
  MF_INLINE void steps(Index first, Index last, Index extent, Body body) {
    if constexpr (Slots > 0) {
      // Only the last slot can be spare, so the others' loads are all in flight together.
      MF_UNROLL for (int slot = 0; slot < Slots; ++slot) {
        const Index step = first + slot * Members + member();
        if (slot < Slots - 1 || step < last) visit<W, OneRow>(slot, step, extent, body);
      }
    } else {
      _Pragma("unroll 4") for (Index step = first + member(); step < last; step += Members) {
        visit<W, OneRow>(0, step, extent, body);
      }
    }
  }

  // The rows of a band, which the whole team takes one after another.
  template <int W, bool OneRow, class Body>
  MF_INLINE void rows(Index first, Index last, Index extent, Body body) {
    for (Index row = first; row < last; ++row) visit<W, OneRow>(0, row, extent, body);
  }

  // One tile of a matrix. `body` gets the spot, the row, the first column and the count of live lanes.
  template <int W, int Side, class Body>
  MF_INLINE void tile(Index top, Index rows, Index left, Index columns, Body body) {
    MF_UNROLL for (int first = 0; first < Side * Side; first += Members * W) {
      const int at = first + member() * W;
      const Spot spot{u32(at / Side), u32(at % Side), false};
      const Index row = top + at / Side, column = left + at % Side;
      if (at < Side * Side && row < rows && column < columns) {
        if constexpr (Ragged && W > 1) {
          body(spot, row, column, int(columns - column < W ? columns - column : W));
        } else {
          body(spot, row, column, AllLanes{});
        }
      }
    }
  }

  MF_INLINE void wait() { __syncthreads(); }

  // Every member gets the result, combined in an order that depends only on the launch's shape.
  template <class Op, class V>
  MF_METHOD V across_members(V v) const {
    constexpr int reach = kSpacing * Members;  // the threads over which a team is spread
    MF_UNROLL for (int distance = kSpacing; distance < reach && distance < kWarp; distance *= 2) {
      v = Op::combine(
          v, each<Lane<V>, kWidth<V>>([&](int lane) { return __shfl_xor_sync(~0u, v[lane], distance); }));
    }
    if constexpr (Members > 1 && reach > kWarp) {
      // A team's results lie side by side, one for each of its warps, so that wide loads can fetch them.
      constexpr int apart = kSpacing > kWarp ? kSpacing : kWarp, parts = reach / apart;
      constexpr int per_lane = Teams * parts;
      const int team = AlongRows ? threadIdx.x / Members : threadIdx.x % Teams;
      Lane<V>* const shared = reinterpret_cast<Lane<V>*>(scratch) + team * parts;
      if (threadIdx.x % apart < kSpacing) {
        const int part = threadIdx.x % reach / apart;
        MF_UNROLL for (int lane = 0; lane < kWidth<V>; ++lane) shared[lane * per_lane + part] = v[lane];
      }
      __syncthreads();
      v = Op::template identity<V>();
      MF_UNROLL for (int part = 0; part < parts; ++part) {
        v = Op::combine(v,
                        each<Lane<V>, kWidth<V>>([&](int lane) { return shared[lane * per_lane + part]; }));
      }
      __syncthreads();  // before the next reduction reuses the scratch
    }
    return v;
  }

  template <bool AcrossLanes, class Op, class V, int Siblings>
  MF_METHOD V total(const Accumulator<Op, V, Siblings>& accumulator) const {
    if constexpr (AcrossLanes) {
      return splat<V>(across_members<Op>(Vec<Lane<V>, 1>{across_lanes<Op>(accumulator.value)[0]})[0]);
    } else {
      return across_members<Op>(accumulator.value);
    }
  }
};

}  // namespace mf
