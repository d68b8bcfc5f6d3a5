// A slice of one factor in LDS, for the matrix cores: its layout, and how it gets there.
//
// Pack values of k lie together, so that one wide read feeds several instructions, and the packs of
// neighbouring lines follow each other. A factor of any layout passes through registers, which
// transpose it if its lines are the fastest axis.
#pragma once

#include "opkit/matrix.h"
#include "opkit/mfma.h"

namespace opkit {

// Values in transit stay whole words: the compiler would wait for a load in order to split them.
template <int Bytes>
struct Words {
  using Word = typename Choice<Bytes == 2, unsigned short, uint32>::Type;
  typedef Word Type __attribute__((vector_size(Bytes)));
};

template <class T, int Lines, int K, int Pack, int Threads, bool AlongK>
struct MfmaPanel {
  static constexpr int kSize = Lines * K, kPacks = K / Pack;
  static constexpr int kBankRow = 128 / (Pack * sizeof(T));  // the packs that fill all 32 banks
  static_assert(kPacks <= kBankRow);

  // A thread moves patches of kWidth lines by one pack, as kRuns runs along the fastest axis.
  static constexpr int kWidth =
      AlongK ? 1 : greater(1, lesser(lesser(4, Lines / kBankRow), Lines* kPacks / Threads));
  static constexpr int kRun = AlongK ? Pack : kWidth, kRuns = AlongK ? 1 : Pack;
  static constexpr int kAcross = AlongK ? kPacks : Lines / kWidth;
  static constexpr int kPatches = Lines / kWidth * kPacks;
  static constexpr int kRounds = (kPatches + Threads - 1) / Threads;

  // The XOR spreads the packs that neighbouring threads write over all banks. Reads stay free of
  // conflicts too, though a 16-byte read serves lanes 0-3 with 20-23, 4-7 with 16-19, and so on.
  OPKIT_DEVICE static constexpr uint32 offset(uint32 line, uint32 pack) {
    const uint32 turn = AlongK ? pack * lesser(kBankRow, Lines) / kPacks : line / kBankRow % kWidth;
    return (pack * Lines + (line ^ turn)) * Pack;
  }

  template <int Count>
  using Bits = typename Words<Count * sizeof(T)>::Type;

  Bits<kRun> held[kRounds][kRuns];

  // Starts to read the slice at `from`. With Edge, all past `lines` and `depth` becomes zero.
  template <bool Edge, class Source>
  OPKIT_DEVICE void fetch(const Source& source, const T* from, int lines, int depth) {
    for_patches([&](int round, int line, int pack) {
      OPKIT_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const int k = pack * Pack + run;
        const int count = !Edge    ? kRun
                          : AlongK ? (line < lines ? depth - k : 0)
                                   : (k < depth ? lines - line : 0);
        held[round][run] = read(source, from + source.offset(line, k), count);
      }
    });
  }

  OPKIT_DEVICE void put(T* panel) const {
    for_patches([&](int round, uint32 line, uint32 pack) {
      OPKIT_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        Vector<T, Pack> values;
        OPKIT_UNROLL
        for (int k = 0; k < Pack; ++k) {
          const auto run = __builtin_bit_cast(Vector<T, kRun>, held[round][AlongK ? 0 : k]);
          values.at[k] = run.at[AlongK ? k : i];
        }
        store_vector(reinterpret_cast<uint32*>(panel + offset(line + i, pack)),
                     __builtin_bit_cast(Vector<uint32, sizeof(values) / 4>, values));
      }
    });
  }

 private:
  template <class Visit>
  OPKIT_DEVICE static void for_patches(Visit visit) {
    if (kPatches < Threads && threadIdx.x >= kPatches) return;
    OPKIT_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const uint32 patch = round * Threads + threadIdx.x;
      const uint32 fast = patch % kAcross, slow = patch / kAcross;
      visit(round, AlongK ? slow : fast * kWidth, AlongK ? fast : slow);
    }
  }

  // The first `count` values of a run, then zeros.
  template <class Source>
  OPKIT_DEVICE static Bits<kRun> read(const Source& source, const T* from, int count) {
    if (Source::kAccess != kStrided && count >= kRun) {
      // An AMD GPU makes a wide load from any address.
      constexpr int kAlignment = Source::kAccess == kVectors ? sizeof(Bits<kRun>) : sizeof(T);
      Bits<kRun> bits;
      __builtin_memcpy(&bits, __builtin_assume_aligned(from, kAlignment), sizeof(bits));
      return bits;
    }
    Vector<T, kRun> run = {};
    OPKIT_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i < count) run.at[i] = from[i * source.fast_stride()];
    }
    return __builtin_bit_cast(Bits<kRun>, run);
  }
};

}  // namespace opkit
