// Matrices in a wave's registers, and their products on tensor cores. One source runs on mma.sync,
// on MFMA and on the cpu backend. Sides are multiples of 16, and every lane must make each call.
#pragma once

#include "opkit/arch/fragments.h"
#include "opkit/shared_tile.h"

namespace opkit {

// An operand.
template <class T, int Rows, int Columns>
struct RegisterTile {
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);
  using Element = T;
  static constexpr int kRows = Rows, kColumns = Columns;

  Fragments::Operand fragments[Rows / 16][Columns / 16];
};

template <class T, int Rows, int Columns>
OPKIT_DEVICE Fragments::Operand fragment_at(const RegisterTile<T, Rows, Columns>& tile, int row,
                                            int column) {
  return tile.fragments[row / 16][column / 16];
}

// `Right` only hints that it will be a product's right operand.
template <bool Right = false, class T, int Rows, int Columns, int Pitch, bool Transposed>
OPKIT_DEVICE Fragments::Operand fragment_at(SharedTile<T, Rows, Columns, Pitch, Transposed> tile,
                                            int row, int column) {
  return Fragments::load<Right>(tile, row, column);
}

template <class Tile>
OPKIT_DEVICE auto to_registers(const Tile& tile) {
  RegisterTile<typename Tile::Element, Tile::kRows, Tile::kColumns> held;
  OPKIT_UNROLL
  for (int i = 0; i < Tile::kRows; i += 16) {
    OPKIT_UNROLL
    for (int k = 0; k < Tile::kColumns; k += 16)
      held.fragments[i / 16][k / 16] = fragment_at(tile, i, k);
  }
  return held;
}

// Where an accumulator is: in its matrix, among its lane's values, and among its lane's rows.
struct Place {
  int row, column, index, slot;
};

// A float32 matrix. Each lane holds kCount of its values, which lie in kSlots of its rows.
template <int Rows, int Columns>
struct Accumulators {
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);
  static constexpr int kStrip = Columns / 16 * Fragments::kValues;  // the values of 16 rows
  static constexpr int kCount = Rows / 16 * kStrip, kSlots = Rows / 16 * Fragments::kRows;
  using PerRow = Vector<float, kSlots>;

  float at[kCount];

  OPKIT_DEVICE static int row(int slot) {
    return slot / Fragments::kRows * 16 + Fragments::row(slot % Fragments::kRows);
  }

  // The column of value i, rounded down to 16. It is the same in all lanes.
  OPKIT_DEVICE static constexpr int left(int i) { return i % kStrip / Fragments::kValues * 16; }

  OPKIT_DEVICE static Place place(int i) {
    const int own = i % Fragments::kValues;
    const int slot = i / kStrip * Fragments::kRows + Fragments::slot(own);
    return {row(slot), left(i) + Fragments::column(own), i, slot};
  }

  OPKIT_DEVICE float* fragment(int row, int column) {
    return at + row / 16 * kStrip + column / 16 * Fragments::kValues;
  }

  // A copy of Count columns, from a constant multiple of 16 on.
  template <int Count>
  OPKIT_DEVICE Accumulators<Rows, Count> columns(int first) const {
    Accumulators<Rows, Count> part;
    OPKIT_UNROLL
    for (int i = 0; i < part.kCount; ++i)
      part.at[i] = at[i / part.kStrip * kStrip + first / 16 * Fragments::kValues + i % part.kStrip];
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
    OPKIT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const bool exists = row(slot) < rows;
      store_row(exists ? row_at(row(slot)) : nullptr, slot, exists, columns);
    }
  }

 private:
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
template <int M, int N, class A, class B>
OPKIT_DEVICE void multiply(Accumulators<M, N>& acc, const A& a, const B& b) {
  using T = typename A::Element;
  static_assert(kHalf<T> && kSame<T, typename B::Element>, "the operands need one 16-bit dtype");
  static_assert(A::kRows == M && A::kColumns == B::kRows && B::kColumns == N, "shapes differ");
  static_assert(A::kColumns % 16 == 0);
  OPKIT_UNROLL
  for (int k = 0; k < A::kColumns; k += 16) {
    Fragments::Operand from_a[M / 16];
    OPKIT_UNROLL
    for (int i = 0; i < M; i += 16) from_a[i / 16] = fragment_at(a, i, k);
    OPKIT_UNROLL
    for (int j = 0; j < N; j += 16) {
      const Fragments::Operand from_b = fragment_at<true>(b.transposed(), j, k);
      OPKIT_UNROLL
      for (int i = 0; i < M; i += 16)
        Fragments::multiply<T>(acc.fragment(i, j), from_a[i / 16], from_b);
    }
  }
}

}  // namespace opkit
