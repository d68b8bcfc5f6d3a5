// How a warpgroup's sums leave a Hopper kernel.
#pragma once

#include "opkit/hopper.h"
#include "opkit/product.h"

namespace opkit {

// Threads write their own sums, which for float32 fills whole sectors.
template <class Out>
struct DirectOutput {
  Out product;
  int32 rows, columns;
};

// 16-bit results gather in shared memory, and then threads write them along the fastest axis.
template <class Out, bool RowMajor>
struct StagedOutput {
  DirectOutput<Out> direct;
};

// Likewise, but the copy engine writes them, while the next tile runs.
template <class Out, bool RowMajor>
struct MappedOutput {
  DirectOutput<Out> direct;
  TensorMap map;
};

// Takes 64 x Width sums at a time. Their columns are runs of Side, which need not be neighbours
// in the output: `left(n)` is where column n goes, and is past the edge for one that is not wanted.
template <int Width, int Side, int Buffers>
class TileWriter {
 public:
  static constexpr int kBuffer = 64 * 64 * 2, kSharedBytes = Buffers * kBuffer;

  // `index` is the warpgroup's, and all warpgroups' buffers start at `shared`.
  OPKIT_DEVICE TileWriter(uint32 shared, int index)
      : buffers_(shared + index * kSharedBytes), index_(index) {}

  OPKIT_DEVICE ~TileWriter() { wait_stores<0>(); }

  template <class Out, class Left>
  OPKIT_DEVICE void write(const DirectOutput<Out>& out, const float* sums, int layer, int top,
                          Left left) const {
    OPKIT_UNROLL
    for (int i = 0; i < Width / 2; i += 2) {
      const Pair pair = locate(out, top, left, i);
      if (pair.count <= 0) continue;
      out.product.store(layer, pair.row, pair.column, Vector<float, 2>{sums[i], sums[i + 1]},
                        pair.count);
    }
  }

  template <class Out, bool RowMajor, class Left>
  OPKIT_DEVICE void write(const MappedOutput<Out, RowMajor>& out, const float* sums, int layer,
                          int top, Left left) {
    if (warp_ == 0) wait_stores<Buffers - 1>();
    const uint32 buffer = stage<RowMajor>(out.direct, sums, layer, top, left);
    if (warp_ > 0) return;
    OPKIT_UNROLL
    for (int n = 0; n < Width; n += Side) {
      const int column = left(n), x = RowMajor ? column : top, y = RowMajor ? top : column;
      if (lane_ == 0) store_box(buffer + n * 128, out.map, x, y, layer);
    }
    commit_stores();
  }

  template <class Out, bool RowMajor, class Left>
  OPKIT_DEVICE void write(const StagedOutput<Out, RowMajor>& out, const float* sums, int layer,
                          int top, Left left) {
    using Part = Box<64, Side, RowMajor>;
    const auto& direct = out.direct;
    const uint32 buffer = stage<RowMajor>(direct, sums, layer, top, left);
    const int fast = threadIdx.x % Part::kFast, first = threadIdx.x % 128 / Part::kFast;
    OPKIT_UNROLL
    for (int n = 0; n < Width; n += Side) {
      const int start = left(n);
#pragma unroll 8
      for (int i = 0; i < Side / 2; ++i) {
        const int slow = first + i * (128 / Part::kFast);
        const int row = RowMajor ? slow : fast, column = RowMajor ? fast : slow;
        const uint32 from = Part::swizzled(buffer + n * 128 + Part::offset(row, column));
        typename Out::Element value;
        asm volatile("ld.shared.b16 %0, [%1];" : "=h"(value.bits) : "r"(from));
        if (top + row < direct.rows && start + column < direct.columns) {
          *direct.product.out.at(layer, top + row, start + column) = value;
        }
      }
    }
  }

 private:
  // Where this thread's sums i and i + 1 belong, and how many columns exist from there on.
  struct Pair {
    int row, column, count;
  };

  template <class Out, class Left>
  OPKIT_DEVICE Pair locate(const DirectOutput<Out>& out, int top, Left left, int i) const {
    const int n = i / 4 * 8, row = top + warp_ * 16 + i % 4 * 4 + lane_ / 4;
    const int column = left(n / Side * Side) + n % Side + lane_ % 4 * 2;
    return {row, column, row < out.rows ? out.columns - column : 0};
  }

  // Fills the next buffer with the rounded results, and returns its address.
  template <bool RowMajor, class Out, class Left>
  OPKIT_DEVICE uint32 stage(const DirectOutput<Out>& out, const float* sums, int layer, int top,
                            Left left) {
    using Part = Box<64, Side, RowMajor>;
    float results[Width / 2];
    OPKIT_UNROLL
    for (int i = 0; i < Width / 2; i += 2) {
      const Pair pair = locate(out, top, left, i);
      const auto done = out.product.finish(layer, pair.row, pair.column,
                                           Vector<float, 2>{sums[i], sums[i + 1]}, pair.count);
      results[i] = done.at[0], results[i + 1] = done.at[1];
    }
    const uint32 buffer = buffers_ + turn_++ % Buffers * kBuffer;
    sync_warpgroup(index_);
    OPKIT_UNROLL
    for (int n = 0; n < Width; n += 16) {
      const uint32 corner = buffer + n / Side * Part::kBytes + Part::offset(warp_ * 16, n % Side);
      store_fragment<typename Out::Element, RowMajor>(Part::fragment_row(corner), results + n / 2);
    }
    fence_for_stores();
    sync_warpgroup(index_);
    return buffer;
  }

  const uint32 buffers_;
  const int index_, lane_ = threadIdx.x % 32, warp_ = uniform(threadIdx.x / 32 % 4);
  uint32 turn_ = 0;
};

}  // namespace opkit
