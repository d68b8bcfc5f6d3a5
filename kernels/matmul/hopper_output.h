// How a warpgroup's accumulators leave a Hopper kernel.
#pragma once

#include "opkit/arch/hopper.h"
#include "opkit/matmul/output.h"

namespace opkit {

// Threads write their own accumulators, which for 32 bits fills whole sectors.
template <class Out>
struct DirectOutput {
  static constexpr bool kReads = Out::kReads;

  Out output;
  int32 rows, columns;

  OPKIT_DEVICE void prefetch() const {}
};

// 16-bit results gather in shared memory, and then threads write them along the fastest axis.
template <class Out, bool RowMajor>
struct StagedOutput : DirectOutput<Out> {};

// Likewise, but TMA writes them, while the next tile runs.
template <class Out, bool RowMajor>
struct MappedOutput : DirectOutput<Out> {
  TensorMap map;

  OPKIT_DEVICE void prefetch() const { map.prefetch(); }
};

// One matrix for all layers, of which a tile may own only some rows. Threads write such a tile.
template <class Out>
struct RaggedOutput : MappedOutput<Out, true> {};

// Takes Strips x 64 rows of N accumulators. Their columns are runs of Side, which need not be
// neighbours in the output: `left(n)` is where column n goes, and is past the edge for one that is
// not wanted. If Ragged, a tile's rows end at its own `bottom`, which a MappedOutput cannot heed.
template <int Strips, int N, int Side, int Buffers, bool Ragged = false>
class TileWriter {
  static constexpr int kWidth = chunk_width(N);  // of a piece, which has 64 rows
  static constexpr int kBuffer = 64 * kWidth * 2, kBuffers = Buffers * 64 / kWidth;

 public:
  static constexpr int kSharedBytes = kBuffers * kBuffer;

  // `index` is the warpgroup's, and all warpgroups' buffers start at `shared`.
  OPKIT_DEVICE TileWriter(uint32 shared, int index)
      : buffers_(shared + index * kSharedBytes), index_(index) {}

  OPKIT_DEVICE ~TileWriter() { wait_stores<0>(); }

  // `top` is the row at which this warpgroup's strips start.
  template <class Out, class Acc, class Left>
  OPKIT_DEVICE void write(const Out& out, Acc* acc, int layer, int top, Left left, int bottom = 0) {
    bottom_ = bottom;
    // With no edge to test for, all reads go out together, and those of a bias are shared.
    bool inside = Out::kReads && top + Strips * 64 <= rows(out);
    OPKIT_UNROLL
    for (int n = 0; Out::kReads && n < N; n += Side) inside &= left(n) <= out.columns - Side;
    if (inside) {
      finish<true>(out, acc, layer, top, left);
    } else {
      finish<false>(out, acc, layer, top, left);
    }
    OPKIT_UNROLL
    for (int i = 0; i < Strips * N; i += kWidth) {
      write_piece(out, acc + i / 2, layer, top + i / N * 64,
                  [&](int n) { return left(i % N + n); });
    }
  }

 private:
  template <class Out>
  OPKIT_DEVICE int rows(const Out& out) const {
    return Ragged ? bottom_ : out.rows;
  }

  // Where this thread's accumulators i and i + 1 belong, and how many columns exist from there on.
  struct Pair {
    int row, column, count;
  };

  template <class Out, class Left>
  OPKIT_DEVICE Pair locate(const Out& out, int top, Left left, int i) const {
    const int n = i / 4 * 8 % N, row = top + 2 * i / N * 64 + warp_ * 16 + i % 4 * 4 + lane_ / 4;
    const int column = left(n / Side * Side) + n % Side + lane_ % 4 * 2;
    return {row, column, row < rows(out) ? out.columns - column : 0};
  }

  template <bool Inside, class Out, class Acc, class Left>
  OPKIT_DEVICE void finish(const Out& out, Acc* acc, int layer, int top, Left left) const {
    OPKIT_UNROLL
    for (int i = 0; i < Strips * N / 2; i += 2) {
      const Pair pair = locate(out, top, left, i);
      const auto done =
          out.output.finish(layer, pair.row, pair.column, Vector<Acc, 2>{acc[i], acc[i + 1]},
                            Inside ? 2 : pair.count);
      acc[i] = done.at[0], acc[i + 1] = done.at[1];
      // Or the compiler would keep all that was read until the stores, and spill it.
      if (Out::kReads) pin(acc[i], acc[i + 1]);
    }
  }

  template <class Out, class Acc, class Left>
  OPKIT_DEVICE void write_piece(const DirectOutput<Out>& out, const Acc* results, int layer,
                                int top, Left left) const {
    OPKIT_UNROLL
    for (int i = 0; i < kWidth / 2; i += 2) {
      const Pair pair = locate(out, top, left, i);
      if (pair.count <= 0) continue;
      out.output.store_finished(layer, pair.row, pair.column,
                                Vector<Acc, 2>{results[i], results[i + 1]}, pair.count);
    }
  }

  template <class Out, bool RowMajor, class Left>
  OPKIT_DEVICE void write_piece(const MappedOutput<Out, RowMajor>& out, const float* results,
                                int layer, int top, Left left) {
    if (warp_ == 0) wait_stores<kBuffers - 1>();
    const uint32 buffer = stage<typename Out::Element, RowMajor>(results);
    if (warp_ > 0) return;
    OPKIT_UNROLL
    for (int n = 0; n < kWidth; n += Side) {
      const int column = left(n), x = RowMajor ? column : top, y = RowMajor ? top : column;
      if (lane_ == 0) store_box(buffer + n * 128, out.map, x, y, layer);
    }
    commit_stores();
  }

  template <class Out, class Left>
  OPKIT_DEVICE void write_piece(const RaggedOutput<Out>& out, const float* results, int, int top,
                                Left left) {
    static_assert(Ragged && Side == 64);
    using Part = Box<64, Side, true>;
    if (warp_ == 0) wait_stores<kBuffers - 1>();
    const uint32 buffer = stage<typename Out::Element, true>(results);
    if (top + 64 <= bottom_) {
      if (warp_ == 0 && lane_ == 0) store_box(buffer, out.map, left(0), top, 0);
    } else if (const int n = lane_ % 8 * 8; left(n) < out.columns) {
      OPKIT_NO_UNROLL
      for (int row = threadIdx.x % 128 / 8; row < bottom_ - top; row += 16) {
        const uint32 from = Part::swizzled(buffer + Part::offset(row, n));
        Vector<uint32, 4> run;
        load_shared(from, run.at[0], run.at[1]), load_shared(from + 8, run.at[2], run.at[3]);
        store_vector(reinterpret_cast<uint32*>(out.output.out.at(0, top + row, left(n))), run);
      }
    }
    if (warp_ == 0) commit_stores();  // even an empty group, so that groups count the buffers
  }

  template <class Out, bool RowMajor, class Left>
  OPKIT_DEVICE void write_piece(const StagedOutput<Out, RowMajor>& out, const float* results,
                                int layer, int top, Left left) {
    using Part = Box<64, Side, RowMajor>;
    const uint32 buffer = stage<typename Out::Element, RowMajor>(results);
    // A thread takes every kStep-th value along the slow axis.
    constexpr int kStep = 128 / Part::kFast, kDown = RowMajor ? kStep : 0, kAcross = kStep - kDown;
    const int fast = threadIdx.x % Part::kFast, slow = threadIdx.x % 128 / Part::kFast;
    const int row = RowMajor ? slow : fast, column = RowMajor ? fast : slow;
    const auto& to = out.output.out;
    const int64 stride = to.at(0, kDown, kAcross) - to.at(0, 0, 0);
    OPKIT_UNROLL
    for (int n = 0; n < kWidth; n += Side) {
      const int start = left(n);
      const int below = rows(out) - top - row, beside = out.columns - start - column;
      // With one test for each value, the stores need no branch, and the reads go out together.
      const int inside = RowMajor ? (beside > 0) * below : (below > 0) * beside;
      auto* next = to.at(layer, top + row, start + column);
      uint32 from = buffer + n * 128 + Part::offset(row, column);
#pragma unroll 16
      for (int i = 0; i < Side / 2; ++i, next += stride, from += kStep * Part::kPitch) {
        typename Out::Element value;
        load_shared(Part::swizzled(from), value.bits);
        if (i * kStep < inside) *next = value;
      }
    }
  }

  // Fills the next buffer with the rounded results, and returns its address.
  template <class T, bool RowMajor>
  OPKIT_DEVICE uint32 stage(const float* results) {
    using Part = Box<64, Side, RowMajor>;
    const uint32 buffer = buffers_ + turn_++ % kBuffers * kBuffer;
    sync_warpgroup(index_);
    OPKIT_UNROLL
    for (int n = 0; n < kWidth; n += 16) {
      const uint32 corner = buffer + n / Side * Part::kBytes + Part::offset(warp_ * 16, n % Side);
      store_fragment<T, RowMajor>(Part::fragment_row(corner), results + n / 2);
    }
    fence_for_stores();
    sync_warpgroup(index_);
    return buffer;
  }

  const uint32 buffers_;
  const int index_, lane_ = threadIdx.x % 32, warp_ = uniform(threadIdx.x / 32 % 4);
  uint32 turn_ = 0;
  int bottom_ = 0;
};

}  // namespace opkit
