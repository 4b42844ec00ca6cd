// Kernels that no loop nest describes. The work on a decoder's cache for one token is so little that a
// library's set-up would be most of it.
namespace mf {

// The tensors of a routine follow each other in its words, each as an address and its strides.
template <class T, int N>
struct Strided {
  Memory<T>* first;
  i64 strides[N];

  template <class... Indices>
  MF_METHOD Memory<T>* at(Indices... indices) const {
    i64 offset = 0, axis = 0;
    ((offset += indices * strides[axis++]), ...);
    return first + offset;
  }
};

// A task is the new rows of one head. The positions have been checked.
template <class T, int L>
struct CacheWrite {
  Strided<T, 4> cache;
  Strided<i64, 1> positions;
  Strided<T, 4> rows;
  i64 heads, tokens, size;

  MF_METHOD void run(i64 task) const {
    const i64 h = task % heads, b = task / heads;
    for (i64 s = 0; s < tokens; ++s)
      __builtin_memcpy(cache.at(b, h, *positions.at(s)), rows.at(b, h, s), size * sizeof(Memory<T>));
  }
};

// For each row of a result, `heads` gives the first index that names it, and `links` lead to the others. -1
// is none.
template <class I>
struct RowLists {
  const I* index;
  i64 *heads, *links;
  i64 count, rows, first_row;

  MF_METHOD void run(i64) const {
    for (i64 row = 0; row < rows; ++row) heads[row] = -1;
    for (i64 at = count - 1; at >= 0; --at) {
      const u64 row = u64(index[at]) - first_row;
      if (row >= u64(rows)) continue;
      links[at] = heads[row];
      heads[row] = at;
    }
  }
};

// A task adds up the list of one row, so that each result is written once and no two threads meet.
template <class T, int L>
struct RowSums {
  static constexpr int kStrip = 2048;

  const Memory<T>* source;
  Memory<T>* result;
  const i64 *heads, *links;
  i64 count, rows, width;

  MF_METHOD void run(i64 task) const {
    for (i64 start = 0; start < width; start += kStrip) {
      const i64 length = least(kStrip, width - start);
      const Memory<T>* strips = source + task / rows * count * width + start;
      Vec<Register<T>, L> sums[kStrip / L];
      // The next task's first row could be anywhere, so the hardware would not prefetch it.
      const i64 next = task % rows + 1 < rows ? heads[task % rows + 1] : -1;
      in_vectors<L>(length, [&](i64 v, auto) {
        sums[v / L] = Vec<Register<T>, L>{};
        if (next >= 0) will_read(strips + next * width + v);
      });
      for (i64 at = heads[task % rows]; at >= 0; at = links[at]) {
        in_vectors<L>(length, [&](i64 v, auto lanes) {
          sums[v / L] += load<T, L>(strips + at * width + v, Contiguous{}, lanes);
        });
      }
      in_vectors<L>(length, [&](i64 v, auto lanes) {
        store<T, L>(result + task * width + start + v, Contiguous{}, lanes, sums[v / L]);
      });
    }
  }
};

template <class Routine>
MF_INLINE void run_tasks(i64 first_task, i64 last_task, const i64* args) {
  const auto routine = read_vector<Routine>(args);
  for (i64 task = first_task; task < last_task; ++task) routine.run(task);
}

}  // namespace mf
