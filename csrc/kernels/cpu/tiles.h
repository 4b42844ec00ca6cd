// A matrix product is the outer loop of a pointwise kernel, which takes each tile of float32 sums while that
// is in the cache. The Method says how large a tile is, and fills it.
#define MF_MULTIPLIER(...) \
  Multiplier team { first_task, last_task, __VA_ARGS__ }

namespace mf {

constexpr int kTaskRows = 288, kTaskColumns = 48;  // at most, and as in _codegen/cpu.py

template <class T, class Method>
struct Tiles {
  i64 first_task, last_task;
  Matrix<T> left;
  typename Method::Right right;
  i64 rows, depth;
  const f32* current = nullptr;

  // The rows are cut into even bands, and tasks count along one band after another.
  template <int W, bool OneRow, class Body>
  MF_METHOD void tasks(i64, i64, i64 extent, Body body) {
    alignas(kLine) f32 tile[Method::kTileSize];
    const TileShape shape = Method::shape(rows);
    const i64 across = pieces(extent, kTaskColumns),
              band = rounded_up(pieces(rows, pieces(rows, kTaskRows)), 8);
    for (i64 start = first_task / across * across; start < last_task; start += across) {
      const i64 top = start / across * band, bottom = least(top + band, rows);
      const i64 end = least((last_task - start) * kTaskColumns, extent);
      for (i64 column = first_task > start ? (first_task - start) * kTaskColumns : 0; column < end;
           column += shape.columns) {
        for (i64 row = top; row < bottom; row += shape.rows) {
          const i64 height = least(shape.rows, bottom - row), width = least(shape.columns, end - column);
          Method::fill(tile, shape, left.from(row, 0), right.from(0, column), height, width, depth);
          for (i64 r = 0; r < height; ++r) {
            for (i64 at = 0; at < width; at += W) {
              current = tile + r * shape.pitch + at;
              body(0, row + r, column + at, int(least(W, width - at)));
            }
          }
        }
      }
    }
  }

  template <int W>
  MF_METHOD Vec<f32, W> product() const {
    return read_vector<Vec<f32, W>>(current);
  }

  MF_METHOD bool leads() const { return true; }
};

}  // namespace mf
