// Kernels that no loop nest describes. The work on a decoder's cache for one token is so little that a
// library's set-up would be most of it.
namespace mf {

constexpr int kWidestHead = 512;  // as in _codegen/routines.py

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

// A task is one query of one head.
template <class T, int L>
struct Attention {
  using V = Vec<f32, L>;
  static constexpr int kBlock = 32;

  Strided<T, 5> queries;
  Strided<T, 4> keys, values;
  Strided<T, 3> bias;
  Strided<i64, 1> count;
  Strided<T, 5> results;
  i64 heads, group, capacity, key_size, value_size;
  f64 scale;

  template <class Count>
  MF_INLINE V read(const Memory<T>* address, Count lanes) {
    return load<T, L>(address, Contiguous{}, lanes);
  }

  // The softmax goes block by block: what is summed so far shrinks whenever a higher score turns up.
  MF_METHOD void run(i64 task) const {
    const i64 g = task % group, h = task / group % heads, b = task / group / heads;
    const i64 length = least(*count.first > 1 ? *count.first : 1, capacity);
    const Memory<T>* query = queries.at(b, h, g);
    constexpr f32 none = -__builtin_inff();
    V sums[kWidestHead / L] = {}, weight = {};
    f32 highest = none, scores[kBlock];
    for (i64 start = 0; start < length; start += kBlock) {
      const i64 live = least(kBlock, length - start);
      const f32 before = highest;
      for (i64 s = 0; s < live; ++s) {
        V terms = {};
        in_vectors<L>(key_size, [&](i64 e, auto lanes) {
          terms += read(query + e, lanes) * read(keys.at(b, h, start + s) + e, lanes);
        });
        scores[s] = lanes_added(terms) * f32(scale) + read(bias.at(b, 0, start + s), 1)[0];
        highest = scores[s] > highest ? scores[s] : highest;
      }
      for (i64 s = live; s < kBlock; ++s) scores[s] = none;
      const f32 shift = highest == none ? 0 : highest;
      const V shrink = exp(splat<V>(before - shift));
      weight *= shrink;
      for (i64 v = 0; v < value_size; v += L) sums[v / L] *= shrink;
      for (i64 s = 0; s < kBlock; s += L) {
        const V weights = exp(read_vector<V>(scores + s) - shift);
        write_vector(scores + s, weights);
        weight += weights;
      }
      for (i64 s = 0; s < live; ++s) {
        in_vectors<L>(value_size, [&](i64 v, auto lanes) {
          sums[v / L] += scores[s] * read(values.at(b, h, start + s) + v, lanes);
        });
      }
    }
    const f32 all = lanes_added(weight),
              divisor = all == 0 ? 1 : all;  // a query that may see nothing gives zeros
    in_vectors<L>(value_size, [&](i64 v, auto lanes) {
      store<T, L>(results.at(b, h, g) + v, Contiguous{}, lanes, sums[v / L] / divisor);
    });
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
