// Hopper's building blocks: tiles that TMA loads and wgmma multiplies, mbarriers, and a pipeline
// between a producer and consumers. They need a target with "wgmma".
#pragma once

#include "opkit/arch/hopper_pipeline.h"
#include "opkit/tensor_cores.h"

namespace opkit {

// Rows x Columns values of 16 bits at a shared address that is a multiple of 1024. Unless
// Transposed, its tensor map has a box of min(Columns, 64) x Rows, swizzled over that width.
template <class T, int Rows, int Columns, bool Transposed = false>
struct SwizzledTile {
  static constexpr int kWidth = Transposed ? Rows : Columns;
  static_assert(kWidth == 16 || kWidth == 32 || kWidth % 64 == 0, "TMA cannot swizzle this width");
  using Element = T;
  using Layout = Box<Rows, Columns, !Transposed>;
  static constexpr int kRows = Rows, kColumns = Columns, kBytes = Layout::kBytes;
  static constexpr bool kTransposed = Transposed;

  uint32 address;

  OPKIT_DEVICE auto transposed() const {
    return SwizzledTile<T, Columns, Rows, !Transposed>{address};
  }

  // For one thread. The copy reports kBytes to `arrived`.
  OPKIT_DEVICE void load(const TensorMap& map, int row, int column, int layer,
                         Barrier arrived) const {
    Layout::load(address, map, row, column, layer, arrived);
  }

  // This warp's 16 of the warpgroup's 64 rows.
  OPKIT_DEVICE RegisterTile<T, 16, Columns> warp_rows() const {
    RegisterTile<T, 16, Columns> held;
    OPKIT_UNROLL
    for (int k = 0; k < Columns; k += 16) {
      const uint32 corner = address + Layout::offset(threadIdx.x / 32 % 4 * 16, k);
      held.fragments[0][k / 16] = load_fragment<!Transposed>(Layout::fragment_row(corner));
    }
    return held;
  }

  OPKIT_DEVICE Descriptor from_column(int k) const {
    return Layout::descriptor(address).moved(Layout::offset(0, k));
  }
  OPKIT_DEVICE Descriptor from_row(int k) const { return transposed().from_column(k); }
};

// Keeps the compiler from moving work on `acc` across this point.
template <int N>
OPKIT_DEVICE void pin(Accumulators<16, N>& acc) {
  OPKIT_UNROLL
  for (int i = 0; i < N / 2; ++i) pin(acc.at[i]);
}

// Starts `acc += a @ b`, or `acc = a @ b` unless `add`, as one group. A warpgroup computes 64 rows,
// and each of its warps holds 16. `a` is a SwizzledTile, or this warp's rows as a RegisterTile.
template <int N, class A, class B>
OPKIT_DEVICE void start_multiply(Accumulators<16, N>& acc, A a, const B& b, bool add = true) {
  using T = typename B::Element;
  static_assert(B::kColumns == N, "shapes differ");
  constexpr bool kHeld = kSame<A, RegisterTile<T, 16, B::kRows>>;
  pin(acc);
  begin_wgmma();
  OPKIT_UNROLL
  for (int k = 0; k < B::kRows; k += 16) {
    if constexpr (kHeld) {
      Wgmma<T, N>::template run<true, B::kTransposed>(acc.at, fragment_at(a, 0, k), b.from_row(k),
                                                      add || k > 0);
    } else {
      static_assert(kSame<A, SwizzledTile<T, 64, B::kRows, A::kTransposed>>, "shapes differ");
      Wgmma<T, N>::template run<!A::kTransposed, B::kTransposed>(acc.at, a.from_column(k),
                                                                 b.from_row(k), add || k > 0);
    }
  }
  commit_wgmma();
}

// Waits for all but the newest Running groups, none of which may write `acc`.
template <int Running = 0, int N>
OPKIT_DEVICE void finish_multiply(Accumulators<16, N>& acc) {
  finish_wgmma<Running>(acc.at);
}

}  // namespace opkit
