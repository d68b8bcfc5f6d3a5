// Matrices in a wave's registers, and their products on tensor cores. One source runs on mma.sync,
// on MFMA and on the cpu backend. Sides are multiples of 16, and every lane must make each call.
//
// `Lanes` is the lane layout. A kernel for AMD alone may pick its instruction with an
// MfmaFragments, which then sets the dtype and what the sides are multiples of.
#pragma once

#include "opkit/arch/fragments.h"
#include "opkit/shared_tile.h"

namespace opkit {

// A product's left operand, or the transpose of its Right one.
template <class T, int Rows, int Columns, class Lanes = Fragments, bool Right = false>
struct RegisterTile {
  using Element = T;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kDown = Right ? Lanes::kN : Lanes::kM;  // the rows of a fragment
  static_assert(Rows % kDown == 0 && Columns % Lanes::kK == 0);

  typename Lanes::Operand fragments[Rows / kDown][Columns / Lanes::kK];
};

template <bool Right, class Lanes, class T, int Rows, int Columns>
OPKIT_DEVICE auto fragment_at(const RegisterTile<T, Rows, Columns, Lanes, Right>& tile, int row,
                              int column) {
  return tile.fragments[row / tile.kDown][column / Lanes::kK];
}

template <bool Right = false, class Lanes = Fragments, class T, int Rows, int Columns, int Pitch,
          bool Transposed>
OPKIT_DEVICE auto fragment_at(SharedTile<T, Rows, Columns, Pitch, Transposed> tile, int row,
                              int column) {
  return Lanes::template load<Right>(tile, row, column);
}

template <bool Right = false, class Lanes = Fragments, class Tile>
OPKIT_DEVICE auto to_registers(const Tile& tile) {
  RegisterTile<typename Tile::Element, Tile::kRows, Tile::kColumns, Lanes, Right> held;
  OPKIT_UNROLL
  for (int i = 0; i < Tile::kRows; i += held.kDown) {
    OPKIT_UNROLL
    for (int k = 0; k < Tile::kColumns; k += Lanes::kK)
      held.fragments[i / held.kDown][k / Lanes::kK] = fragment_at<Right, Lanes>(tile, i, k);
  }
  return held;
}

// Where an accumulator is: in its matrix, among its lane's values, and among its lane's rows.
struct Place {
  int row, column, index, slot;
};

// A float32 matrix. Each lane holds kCount of its values, which lie in kSlots of its rows.
template <int Rows, int Columns, class Lanes = Fragments>
struct Accumulators {
  static constexpr int kM = Lanes::kM, kN = Lanes::kN;  // the sides of a fragment
  static_assert(Rows % kM == 0 && Columns % kN == 0);
  static constexpr int kStrip = Columns / kN * Lanes::kValues;  // the values of kM rows
  static constexpr int kCount = Rows / kM * kStrip, kSlots = Rows / kM * Lanes::kRows;
  using PerRow = Vector<float, kSlots>;

  float at[kCount];

  OPKIT_DEVICE static int row(int slot) {
    return slot / Lanes::kRows * kM + Lanes::row(slot % Lanes::kRows);
  }

  // The column of value i, rounded down to kN. It is the same in all lanes.
  OPKIT_DEVICE static constexpr int left(int i) { return i % kStrip / Lanes::kValues * kN; }

  OPKIT_DEVICE static Place place(int i) {
    const int own = i % Lanes::kValues;
    const int slot = i / kStrip * Lanes::kRows + Lanes::slot(own);
    return {row(slot), left(i) + Lanes::column(own), i, slot};
  }

  // The steps of a product over `depth` values of k. See multiply_step().
  OPKIT_DEVICE static constexpr int steps(int depth) {
    return kCount / Lanes::kValues * (depth / Lanes::kK) * Lanes::kSteps;
  }

  OPKIT_DEVICE float* fragment(int row, int column) {
    return at + row / kM * kStrip + column / kN * Lanes::kValues;
  }

  // A copy of Count columns, from a constant multiple of kN on.
  template <int Count>
  OPKIT_DEVICE auto columns(int first) const {
    Accumulators<Rows, Count, Lanes> part;
    OPKIT_UNROLL
    for (int i = 0; i < part.kCount; ++i)
      part.at[i] = at[i / part.kStrip * kStrip + first / kN * Lanes::kValues + i % part.kStrip];
    return part;
  }

  // Replaces each value by `function(value, place)`.
  template <class Function>
  OPKIT_DEVICE void map(Function function) {
    OPKIT_UNROLL
    for (int i = 0; i < kCount; ++i) at[i] = function(at[i], place(i));
  }

  // For each slot, its row's values combined. Unless Whole, only this lane's: see join_lanes().
  template <bool Whole = true, class Combine>
  OPKIT_DEVICE PerRow reduce_rows(Combine combine) const {
    require_default_lanes();
    PerRow found;
    OPKIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      float& so_far = found.at[place(i).slot];
      so_far = i % kStrip < 2 * Fragments::kRows && i % 2 == 0 ? at[i] : combine(so_far, at[i]);
    }
    return Whole ? join_lanes(found, combine) : found;
  }

  template <class Combine>
  OPKIT_DEVICE static PerRow join_lanes(PerRow parts, Combine combine) {
    require_default_lanes();
    OPKIT_UNROLL
    for (float& part : parts.at) {
      part = combine(part, shuffle_xor(part, Fragments::kFirstPeer));
      part = combine(part, shuffle_xor(part, 2 * Fragments::kFirstPeer));
    }
    return parts;
  }

  // Rounded to T, as the left operand of another product.
  template <class T>
  OPKIT_DEVICE RegisterTile<T, Rows, Columns> operand() const {
    require_default_lanes();
    RegisterTile<T, Rows, Columns> tile;
    OPKIT_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      auto& words = tile.fragments[i / kStrip][left(i) / 16].at;
      words[i % Fragments::kValues / 2] = round_pair<T>(at[i], at[i + 1]);
    }
    return tile;
  }

  // Converts and writes the first `rows` x `columns`. Rows must start at a multiple of four values.
  template <class T, class Index>
  OPKIT_DEVICE void store(T* to, Index stride, int rows, int columns) const {
    scatter([&](int row) { return to + row * stride; }, rows, columns);
  }

  // The same, with row r at `row_at(r)`.
  template <class RowAt>
  OPKIT_DEVICE void scatter(RowAt row_at, int rows, int columns) const {
    require_default_lanes();
    OPKIT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const bool exists = row(slot) < rows;
      store_row(exists ? row_at(row(slot)) : nullptr, slot, exists, columns);
    }
  }

 private:
  OPKIT_DEVICE static void require_default_lanes() {
    static_assert(kSame<Lanes, Fragments>, "this needs the default lane layout; use map or place");
  }

  template <class T>
  OPKIT_DEVICE void store_row(T* to, int slot, bool exists, int columns) const {
    OPKIT_UNROLL
    for (int j = 0; j < Columns; j += 16) {
      const float* const values =
          at + slot / Fragments::kRows * kStrip + j / 16 * Fragments::kValues;
      const Vector<T, 4> run = Fragments::run<T>(values, slot % Fragments::kRows);
      const int first = j + Fragments::run_start();
      if (exists && (j + 16 <= columns || first + 4 <= columns)) {
        store_vector(to + first, run);
      } else if (exists && columns % 4) {
        OPKIT_UNROLL
        for (int i = 0; i < 3; ++i) {
          if (first + i < columns) to[first + i] = run.at[i];
        }
      }
    }
  }
};

// acc += a @ b. `b` is a SharedTile, and `a` one too or a RegisterTile.
template <int M, int N, class Lanes, class A, class B>
OPKIT_DEVICE void multiply(Accumulators<M, N, Lanes>& acc, const A& a, const B& b) {
  using T = typename A::Element;
  static_assert(kHalf<T> && kSame<T, typename B::Element>, "the operands need one 16-bit dtype");
  static_assert(A::kRows == M && A::kColumns == B::kRows && B::kColumns == N, "shapes differ");
  static_assert(A::kColumns % Lanes::kK == 0);
  OPKIT_UNROLL
  for (int k = 0; k < A::kColumns; k += Lanes::kK) {
    typename Lanes::Operand from_a[M / Lanes::kM];
    OPKIT_UNROLL
    for (int i = 0; i < M; i += Lanes::kM)
      from_a[i / Lanes::kM] = fragment_at<false, Lanes>(a, i, k);
    OPKIT_UNROLL
    for (int j = 0; j < N; j += Lanes::kN) {
      const auto from_b = fragment_at<true, Lanes>(b.transposed(), j, k);
      OPKIT_UNROLL
      for (int step = 0; step < Lanes::kSteps; ++step) {
        OPKIT_UNROLL
        for (int i = 0; i < M; i += Lanes::kM)
          Lanes::template multiply<T>(acc.fragment(i, j), from_a[i / Lanes::kM], from_b, step);
      }
    }
  }
}

// One of the acc.steps(K) steps of acc += a @ b', for a kernel that spreads other work among them.
// Consecutive steps have different accumulators, so that none waits for the one before.
template <int M, int N, int K, class Lanes, class T>
OPKIT_DEVICE void multiply_step(Accumulators<M, N, Lanes>& acc,
                                const RegisterTile<T, M, K, Lanes>& a,
                                const RegisterTile<T, N, K, Lanes, true>& b, int step) {
  constexpr int kDown = M / Lanes::kM, kAcross = N / Lanes::kN;
  const int i = step % kDown, j = step / kDown % kAcross, round = step / (kDown * kAcross);
  const int k = round / Lanes::kSteps;
  Lanes::template multiply<T>(acc.fragment(i * Lanes::kM, j * Lanes::kN), a.fragments[i][k],
                              b.fragments[j][k], round % Lanes::kSteps);
}

}  // namespace opkit
