// Matrices of 16-bit values in shared memory, their asynchronous loads, and a pipeline of stages.
#pragma once

#include "opkit/arch/async_copy.h"

namespace opkit {

// In place of a pitch: rows with no padding, of a multiple of 64 values, whose 16-byte pieces are
// shuffled. wgmma reads rows of 64 so.
constexpr int kSwizzled = 0;

// A view of Rows x Columns values. The default pitch puts eight neighbouring rows into different
// banks. Loads are the work of all Threads, and land at the pipeline's next wait. They read rows
// that start on 16 bytes, and fill what lies past `rows` or `columns` with zeros.
template <class T, int Rows, int Columns, int Pitch = Columns + 8, bool Transposed = false>
struct SharedTile {
  static_assert(sizeof(T) == 2 && Rows % 8 == 0 && Columns % 8 == 0);
  using Element = T;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kPitch = Pitch != kSwizzled ? Pitch : Transposed ? Rows : Columns;
  static_assert(Pitch > 0 || (Pitch == kSwizzled && kPitch % 64 == 0),
                "a swizzled row has a multiple of 64 values");
  static constexpr bool kTransposed = Transposed;
  static constexpr int kSize = (Transposed ? Columns : Rows) * kPitch;  // in values

  T* data;

  OPKIT_DEVICE T& at(int row, int column) const {
    const int slow = Transposed ? column : row, fast = Transposed ? row : column;
    return data[slow * kPitch + (Pitch > 0 ? fast : fast ^ (slow & 7) * 8)];
  }

  template <int PartRows, int PartColumns = Columns>
  OPKIT_DEVICE auto part(int row, int column = 0) const {
    static_assert(Pitch > 0 || (Transposed ? PartRows : PartColumns) == kPitch,
                  "a swizzled row stays whole");
    return SharedTile<T, PartRows, PartColumns, Pitch, Transposed>{&at(row, column)};
  }

  OPKIT_DEVICE auto transposed() const {
    return SharedTile<T, Columns, Rows, Pitch, !Transposed>{data};
  }

  template <int Threads, class Index>
  OPKIT_DEVICE void load(const T* from, Index stride, int rows, int columns) const {
    using Share = Runs<Threads>;
    from += Share::row() * stride + Share::column();
    copy<Threads>(rows, columns, [&](int row, bool) { return from + row * int64(stride); });
  }

  // Row r starts at `row_at(r)`, which is asked only for r < `rows`. `any` is some valid address.
  template <int Threads, class RowAt>
  OPKIT_DEVICE void gather(RowAt row_at, const T* any, int rows, int columns) const {
    using Share = Runs<Threads>;
    copy<Threads>(rows, columns, [&](int row, bool exists) {
      return exists ? row_at(Share::row() + row) + Share::column() : any;
    });
  }

 private:
  // A thread takes one run of 16 bytes in every kDown-th row.
  template <int Threads>
  struct Runs {
    static constexpr int kAcross = Columns / 8, kDown = Threads / kAcross;
    static_assert(!Transposed && kDown > 0);

    OPKIT_DEVICE static int row() { return threadIdx.x / kAcross; }
    OPKIT_DEVICE static int column() { return threadIdx.x % kAcross * 8; }
  };

  template <int Threads, class Source>
  OPKIT_DEVICE void copy(int rows, int columns, Source source) const {
    constexpr int kDown = Runs<Threads>::kDown;
    const int column = Runs<Threads>::column(), top = Runs<Threads>::row();
    if ((kDown > Rows || Threads % (Columns / 8)) && top >= lesser(kDown, Rows)) return;
    T* const first = &at(top, column);
    const auto start = [&](int below, int bytes) {
      OPKIT_UNROLL
      for (int row = 0; row < Rows; row += kDown) {
        if (row > 0 && row + kDown > Rows && top + row >= Rows) break;
        T* const to =
            Pitch > 0 || row % 8 == 0 ? first : &at(top + row % 8, column) - row % 8 * kPitch;
        copy_async<16>(to + row * kPitch, source(row, row < below), row < below ? bytes : 0);
      }
    };
    // A copy that may be cut short takes several times the instructions.
    const int left = columns - column;
    if (rows >= Rows && columns >= Columns) {
      start(Rows, 16);
    } else {
      start(rows - top, left >= 8 ? 16 : left > 0 ? 2 * left : 0);
    }
  }
};

// Calls `load(step, stage)` Stages - 1 steps ahead of `use(step, stage)`, with the waits and
// barriers between them. `steps` is their number, or a function that says whether a step exists. It
// is asked once about each, just before its load, until it says no. Every thread must make the
// call, and runs `landed()` between its wait and the barrier.
template <int Stages, class Steps, class Load, class Use, class... Landed>
OPKIT_DEVICE void pipeline(Steps steps, Load load, Use use, Landed... landed) {
  static_assert(Stages > 1);
  int end = 0x7fffffff;
  if constexpr (!__is_class(Steps)) end = int(steps);
  OPKIT_NO_UNROLL
  for (int step = 1 - Stages; step < end; ++step) {
    if (step >= 0) wait_copies<Stages - 2>(), (landed(), ...), __syncthreads();
    const int ahead = step + Stages - 1;
    if constexpr (__is_class(Steps)) {
      if (ahead < end && !steps(ahead)) end = ahead;
    }
    if (ahead < end) load(ahead, ahead % Stages);
    commit_copies();
    if (step >= 0) use(step, step % Stages);
  }
}

}  // namespace opkit
