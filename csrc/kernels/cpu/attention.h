// Attention to a cache. It reads only the blocks of keys that the mask lets some query see, and reads those
// once for the queries of a group. The softmax goes block by block: what has been summed shrinks whenever a
// higher score turns up.
namespace mf {

constexpr int kWidestHead = 512;  // as in _codegen/routines.py

// The mask is of `M`: either booleans, or floats that are added to the scores.
template <class T, class M, int L>
struct Attention {
  using V = Vec<f32, L>;
  static constexpr int kBlock = 32;
  static constexpr f32 kNone = -__builtin_inff();

  Strided<T, 5> queries;
  Strided<T, 4> keys, values;
  Strided<M, 3> mask;
  Strided<T, 5> results;
  i64 heads, group, length, capacity, key_size, value_size, tiles;
  f64 scale;

  template <class Count>
  MF_INLINE V read(const Memory<T>* address, Count lanes) {
    return load<T, L>(address, Contiguous{}, lanes);
  }

  template <class Count>
  MF_INLINE V bias(const Memory<M>* address, Count lanes) {
    const auto given = load<M, L>(address, Contiguous{}, lanes);
    if constexpr (kSame<M, boolean>) {
      return select(given != 0, V{}, splat<V>(kNone));
    } else {
      return given;
    }
  }

  // Tells whether the bias of some key of a block is not `value`, which is 0 or kNone.
  MF_INLINE bool differs(const Memory<M>* row, i64 count, f32 value) {
    if (kSame<M, boolean> && count == kBlock) {
      const auto words = read_vector<Vec<u64, kBlock / 8>>(row) ^ (value == 0 ? 0x0101010101010101 : 0);
      return words[0] | words[1] | words[2] | words[3];
    }
    Vec<i32, L> found = {};
    in_vectors<L>(count, [&](i64 s, auto live) {
      found |= (bias(row + s, live) != value) & (lane_numbers<Vec<i32, L>>() < lanes<L>(live));
    });
    return any(found);
  }

  // Gives how many keys of a block must be read for a row. Later ones may hold anything.
  MF_INLINE i64 seen(const Memory<M>* row, i64 count) {
    if (!differs(row, count, kNone)) return 0;
    while (bias(row + count - 1, 1)[0] == kNone) --count;
    return count;
  }

  MF_INLINE V finite_or_zero(V highest) { return select(highest == kNone, V{}, highest); }

  // A query that may see nothing gives zeros.
  MF_INLINE V divisor(V weight) { return select(weight == 0, splat<V>(1), weight); }
};

// For one token. A task is Q queries of a group, and a vector's lanes lie along a key or a value.
template <class T, class M, int L, int Q>
struct TokenAttention : Attention<T, M, L> {
  using Base = Attention<T, M, L>;
  using Base::kBlock, Base::kNone, Base::read;
  using V = Vec<f32, L>;

  MF_METHOD void score(const f32 (&query)[Q][kWidestHead], const Memory<T>* first, i64 live,
                       f32 (&scores)[Q][kBlock]) const {
    const i64 stride = this->keys.strides[2];
    for (i64 s = 0; s < live; s += 4) {
      const Memory<T>* rows[4];
      MF_FULLY for (int i = 0; i < 4; ++i) rows[i] = first + least(s + i, live - 1) * stride;
      V terms[Q][4] = {};
      in_vectors<L>(this->key_size, [&](i64 e, auto lanes) MF_LAMBDA {
        MF_FULLY for (int i = 0; i < 4; ++i) {
          const V key = read(rows[i] + e, lanes);
          MF_FULLY for (int q = 0; q < Q; ++q) terms[q][i] += read_vector<V>(query[q] + e) * key;
        }
      });
      MF_FULLY for (int q = 0; q < Q; ++q) {
        add_totals(scores[q] + s, folded(terms[q][0]), folded(terms[q][1]), folded(terms[q][2]),
                   folded(terms[q][3]));
      }
    }
  }

  template <int N, class Count>
  MF_METHOD void add_values(const f32 (&weights)[Q][kBlock], const Memory<T>* row, i64 live, i64 v,
                            Count lanes, const V (&shrink)[Q], f32 (&sums)[Q][kWidestHead]) const {
    V part[Q][N];
    MF_FULLY for (int q = 0; q < Q; ++q) {
      MF_FULLY for (int n = 0; n < N; ++n) part[q][n] = read_vector<V>(sums[q] + v + n * L) * shrink[q];
    }
    for (i64 s = 0; s < live; ++s, row += this->values.strides[2]) {
      MF_FULLY for (int n = 0; n < N; ++n) {
        const V value = read(row + v + n * L, lanes);
        MF_FULLY for (int q = 0; q < Q; ++q) part[q][n] += weights[q][s] * value;
      }
    }
    MF_FULLY for (int q = 0; q < Q; ++q) {
      MF_FULLY for (int n = 0; n < N; ++n) write_vector(sums[q] + v + n * L, part[q][n]);
    }
  }

  MF_METHOD void run(i64 task) const {
    const i64 first = task % this->tiles * Q, h = task / this->tiles % this->heads,
              b = task / this->tiles / this->heads;
    const i64 width = this->value_size;
    alignas(kLine) f32 query[Q][kWidestHead], sums[Q][kWidestHead];
    V highest[Q], weight[Q] = {}, shrink[Q];
    for (int q = 0; q < Q; ++q) {
      const Memory<T>* const own = this->queries.at(b, h, least(first + q, this->group - 1));
      in_vectors<L>(this->key_size,
                    [&](i64 e, auto lanes) { write_vector(query[q] + e, read(own + e, lanes)); });
      for (i64 v = 0; v < width; v += L) write_vector(sums[q] + v, V{});
      highest[q] = splat<V>(kNone);
    }
    for (i64 start = 0; start < this->capacity; start += kBlock) {
      const Memory<M>* const mask = this->mask.at(b, 0, start);
      const i64 live = Base::seen(mask, least(kBlock, this->capacity - start));
      if (!live) continue;
      alignas(kLine) f32 scores[Q][kBlock] = {};
      score(query, this->keys.at(b, h, start), live, scores);
      for (int q = 0; q < Q; ++q) {
        const V before = highest[q];
        in_vectors<L>(live, [&](i64 s, auto count) {
          const V biased = read_vector<V>(scores[q] + s) * f32(this->scale) + Base::bias(mask + s, count);
          const V kept = select(lane_numbers<Vec<i32, L>>() < lanes<L>(count), biased, splat<V>(kNone));
          write_vector(scores[q] + s, kept);
          highest[q] = select(kept > highest[q], kept, highest[q]);
        });
        highest[q] = across_lanes<Max>(highest[q]);
        const V shift = Base::finite_or_zero(highest[q]);
        weight[q] *= shrink[q] = exp(before - shift);
        for (i64 s = 0; s < live; s += L) {
          const V weights = exp(read_vector<V>(scores[q] + s) - shift);
          write_vector(scores[q] + s, weights);
          weight[q] += weights;
        }
      }
      const Memory<T>* const values = this->values.at(b, h, start);
      i64 v = 0;
      for (; v + 4 * L <= width; v += 4 * L) add_values<4>(scores, values, live, v, AllLanes{}, shrink, sums);
      in_vectors<L>(width - v, [&](i64 at, auto lanes) {
        add_values<1>(scores, values, live, v + at, lanes, shrink, sums);
      });
    }
    for (int q = 0; q < Q && first + q < this->group; ++q) {
      const V total = Base::divisor(splat<V>(lanes_added(weight[q])));
      in_vectors<L>(width, [&](i64 v, auto lanes) {
        store<T, L>(this->results.at(b, h, first + q) + v, Contiguous{}, lanes,
                    read_vector<V>(sums[q] + v) / total);
      });
    }
  }
};

// For several tokens. A task is kRows queries, counted through a group and then the tokens, and each has a
// lane. So a softmax needs no other lane, and both products take keys and values as they lie.
template <class T, class M, int L>
struct PromptAttention : Attention<T, M, L> {
  using Base = Attention<T, M, L>;
  using Base::kBlock, Base::kNone;
  using V = Vec<f32, L>;
  static constexpr int C = 3, kRows = C * L, R = 4;  // as in _codegen/routines.py
  using Row = V[C];

  // Row r of `sums` becomes `keep` times itself, plus the rows of `right` weighted by row r of `left`.
  template <bool Keeps>
  __attribute__((noinline)) static void multiply(Matrix<f32> left, i64 rows, const Row* right, i64 depth,
                                                 const Row& keep, Row* sums) {
    for (i64 row = 0; row < rows; row += R) {
      V part[R][C];
      MF_FULLY for (int r = 0; r < R; ++r) {
        MF_FULLY for (int c = 0; c < C; ++c) part[r][c] = Keeps ? sums[row + r][c] * keep[c] : V{};
      }
      const f32* factors = left.first + row * left.row_stride;
      for (i64 k = 0; k < depth; ++k, factors += left.column_stride) {
        V terms[C];
        MF_FULLY for (int c = 0; c < C; ++c) terms[c] = in_register(right[k][c]);
        MF_FULLY for (int r = 0; r < R; ++r) {
          const V factor = splat<V>(factors[r * left.row_stride]);
          MF_FULLY for (int c = 0; c < C; ++c) part[r][c] += factor * terms[c];
        }
      }
      MF_FULLY for (int r = 0; r < R; ++r) {
        MF_FULLY for (int c = 0; c < C; ++c) sums[row + r][c] = part[r][c];
      }
    }
  }

  // Copies a block as floats, with whole vectors in each row and a multiple of R rows.
  MF_INLINE i64 widen(const Memory<T>* first, i64 stride, i64 live, i64 size, f32* to) {
    const i64 pitch = rounded_up(size, L);
    for (i64 s = 0; s < rounded_up(live, R); ++s) {
      const Memory<T>* const row = first + least(s, live - 1) * stride;
      in_vectors<L>(size,
                    [&](i64 e, auto lanes) { write_vector(to + s * pitch + e, Base::read(row + e, lanes)); });
    }
    return pitch;
  }

  MF_METHOD void run(i64 task) const {
    const i64 group = this->group, tiles = this->tiles, h = task / tiles % this->heads,
              b = task / tiles / this->heads;
    // Short and long rows of a causal mask take turns, so that threads get equal work.
    const i64 turn = task % tiles, first = (turn % 2 ? tiles - 1 - turn / 2 : turn / 2) * kRows;
    const i64 rows = least(kRows, group * this->length - first), width = this->value_size;
    const i64 first_token = first / group, last_token = (first + rows - 1) / group;
    Row query[kWidestHead], sums[kWidestHead], scores[kBlock], highest, weight = {}, shrink = {};
    alignas(kLine) f32 block[kBlock * kWidestHead];
    for (i64 r = 0; r < kRows; ++r) {
      const i64 at = first + least(r, rows - 1);
      const Memory<T>* const own = this->queries.at(b, h, at % group, at / group);
      for (i64 e = 0; e < this->key_size; ++e)
        query[e][r / L][r % L] = load<T, L>(own + e, Uniform{}, AllLanes{})[0] * f32(this->scale);
    }
    __builtin_memset(sums, 0, rounded_up(width, R) * sizeof(Row));
    MF_FULLY for (int c = 0; c < C; ++c) highest[c] = splat<V>(kNone);
    for (i64 start = 0; start < this->capacity; start += kBlock) {
      i64 live = 0;
      bool is_biased = false;
      for (i64 token = first_token, count = least(kBlock, this->capacity - start); token <= last_token;
           ++token) {
        const i64 own = Base::seen(this->mask.at(b, token, start), count);
        live = own > live ? own : live;
        is_biased |= !own || Base::differs(this->mask.at(b, token, start), count, 0);
      }
      if (!live) continue;
      i64 pitch = widen(this->keys.at(b, h, start), this->keys.strides[2], live, this->key_size, block);
      multiply<false>({block, pitch, 1}, live, query, this->key_size, shrink, scores);
      for (i64 r = 0; is_biased && r < rows; ++r) {
        const Memory<M>* const mask = this->mask.at(b, (first + r) / group, start);
        alignas(kLine) f32 biases[kBlock];
        in_vectors<L>(live,
                      [&](i64 s, auto lanes) { write_vector(biases + s, Base::bias(mask + s, lanes)); });
        for (i64 s = 0; s < live; ++s) scores[s][r / L][r % L] += biases[s];
      }
      for (int c = 0; c < C; ++c) {
        V top = highest[c], total = {};
        for (i64 s = 0; s < live; ++s) top = select(scores[s][c] > top, scores[s][c], top);
        const V shift = Base::finite_or_zero(top);
        for (i64 s = 0; s < live; ++s) total += scores[s][c] = exp(scores[s][c] - shift);
        shrink[c] = exp(highest[c] - shift);
        weight[c] = weight[c] * shrink[c] + total;
        highest[c] = top;
      }
      pitch = widen(this->values.at(b, h, start), this->values.strides[2], live, width, block);
      multiply<true>({block, 1, pitch}, width, scores, live, shrink, sums);
    }
    for (i64 v = 0; v < width; ++v) {
      MF_FULLY for (int c = 0; c < C; ++c) sums[v][c] /= Base::divisor(weight[c]);
    }
    for (i64 r = 0; r < rows; ++r) {
      Memory<T>* const result = this->results.at(b, h, (first + r) % group, (first + r) / group);
      in_vectors<L>(width, [&](i64 v, auto lanes) {
        const V column = load<f32, L>(reinterpret_cast<const f32*>(sums + v) + r, i64(kRows), lanes);
        store<T, L>(result + v, Contiguous{}, lanes, column);
      });
    }
  }
};

}  // namespace mf
