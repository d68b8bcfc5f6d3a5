// A slice of one operand in LDS, for the matrix cores: its layout, and how it gets there.
//
// A pack is `Pack` consecutive values of k, so that one wide read feeds several instructions. The
// packs of neighbouring lines follow each other. An operand is loaded in runs of 16 bytes along its
// fastest axis, into registers, which transpose it if that axis is its lines. A SharedTile would
// make the MFMAs wait for each load, since AMD's copies are not asynchronous.
#pragma once

#include "opkit/arch/bounded_loads.h"
#include "opkit/arch/hints.h"
#include "opkit/matmul/matrix.h"

namespace opkit {

template <class T, int Lines, int K, int Pack, int Threads, bool AlongK>
struct MfmaPanel {
  static constexpr int kSize = Lines * K, kPacks = K / Pack;
  static constexpr int kBankRow = 128 / (Pack * sizeof(T));  // the packs that fill all 32 banks
  static_assert(kPacks <= kBankRow);

  // A thread moves patches of kWidth lines by kDepth values of k. It loads one as kRuns runs, and
  // writes each line of it in pieces of at least a word and at most a pack.
  static constexpr int kRun = lesser<int>(16 / sizeof(T), AlongK ? K : Lines);
  static constexpr int kWidth = AlongK ? 1 : kRun;
  static constexpr int kDepth =
      AlongK ? kRun : greater<int>(4 / sizeof(T), lesser(Pack, kSize / kRun / Threads));
  static constexpr int kRuns = AlongK ? 1 : kDepth, kPiece = lesser(kDepth, Pack);
  static constexpr int kPatches = kSize / (kWidth * kDepth);
  static constexpr int kRounds = (kPatches + Threads - 1) / Threads;

  // Where lines are few, threads that write together take kTogether packs, kApart apart.
  static constexpr int kAcross = Lines / kWidth;
  static constexpr int kTogether = AlongK ? 1 : greater(1, lesser(kPacks, kBankRow / kAcross));
  static constexpr int kApart = kPacks / kTogether;

  // The XOR spreads the packs that neighbouring threads write over all banks. Reads stay free of
  // conflicts too, though a 16-byte read serves lanes 0-3 with 20-23, 4-7 with 16-19, and so on.
  OPKIT_DEVICE static constexpr uint32 offset(uint32 line, uint32 pack) {
    const uint32 slot = (pack % kApart * kTogether + pack / kApart) * Lines + line;
    const uint32 turn = AlongK ? pack * lesser(kBankRow, Lines) / kPacks : slot / kBankRow % kWidth;
    return (slot ^ turn) * Pack;
  }

  // The same for `line + more`, where `more` is a constant. The XOR repeats, so most of it can be
  // an instruction's immediate offset, which takes no register.
  OPKIT_DEVICE static constexpr uint32 offset(uint32 line, uint32 more, uint32 pack) {
    constexpr uint32 kPeriod = kBankRow * kWidth;
    return offset(line + more % kPeriod, pack) + more / kPeriod * kPeriod * Pack;
  }

  // Rows lines from `top` on, by Columns values of k from `left` on, for to_registers(). The
  // panel's `start` in the stage is kept apart, so that it becomes an immediate offset too.
  template <int Rows, int Columns>
  struct Part {
    using Element = T;
    static constexpr int kRows = Rows, kColumns = Columns;

    const T* stage;
    uint32 start, top, left;

    template <bool Right, class Lanes>
    friend OPKIT_DEVICE auto fragment_at(Part part, int row, int column) {
      const uint32 pack = (part.left + column) / Pack + Lanes::pack();
      const uint32 line = part.top + Lanes::template line<Right>();
      return Lanes::read(part.stage + (part.start + offset(line, row, pack)));
    }
  };

  struct Place {
    int line, k;
  };

  // The corner of a thread's patch.
  OPKIT_DEVICE static Place place(int round, uint32 thread = threadIdx.x) {
    const uint32 patch = round * Threads + thread;
    if (AlongK) return {int(patch / (K / kRun)), int(patch % (K / kRun) * kRun)};
    constexpr int kSide = lesser(kBankRow, kAcross * kPacks), kParts = Pack / kPiece;
    const uint32 at = patch / (kSide * kParts) * kSide + patch % kSide, rank = at / kAcross;
    const uint32 pack = rank % kTogether * kApart + rank / kTogether;
    return {int(at % kAcross * kWidth), int(pack * Pack + patch / kSide % kParts * kPiece)};
  }

  // One thread's share of filling the panel from a MatrixOperand, of which `lines` lines exist.
  // Values past those and past a slice's `depth` are zero.
  //
  // It holds one slice in registers. kMoves moves write that to LDS and start to load the next, a
  // little at a time, so that they fit between MFMAs. Then comes complete().
  template <class Source>
  struct Filler {
    static constexpr bool kIdlers = kPatches < Threads;  // some threads have no patch
    static constexpr int kPieces = kWidth * kDepth / kPiece;
    static constexpr int kWrites = kIdlers ? 1 : kPieces;  // a branch takes all pieces at once
    static constexpr int kMoves = kRounds * (kWrites + kRuns);

    OPKIT_DEVICE Filler(const Source& source, int lines)
        : source(source),
          lines(lines),
          lowest(kBuffered ? lesser<Index>(0, ((AlongK ? Lines : K) - 1) * source.slow_stride())
                           : 0) {
      OPKIT_UNROLL
      for (int i = 0; i < kRounds * kRuns; ++i) {
        const auto [line, k] = place(i / kRuns);
        const bool unlisted = Source::kGathers && (idle() || line >= lines);
        offsets[i] = unlisted ? 0 : source.offset(line, k + i % kRuns) - lowest;
      }
    }

    template <bool Writes, bool Loads>
    OPKIT_DEVICE void move(int number, T* panel, const T* from, int depth) {
      const int round = number / (kWrites + kRuns), part = number % (kWrites + kRuns);
      if (part >= kWrites) {
        if (Loads) load(round, part - kWrites, from, depth);
      } else if (Writes && !idle()) {
        OPKIT_UNROLL
        for (int i = 0; i < kPieces / kWrites; ++i) write(round, part + i, panel);
      }
    }

    // Whether any thread has a run that the moves leave out.
    OPKIT_DEVICE bool incomplete(int depth) const {
      return kStrides || (AlongK ? lesser(depth, K) : lesser(lines, Lines)) % kRun;
    }

    // Loads the runs that an edge cuts, or that are strided, value by value.
    OPKIT_DEVICE void complete(const T* from, int depth) {
      if (idle()) return;
      const uint32 thread = not_hoisted(threadIdx.x);
      OPKIT_UNROLL
      for (int i = 0; i < kRounds * kRuns; ++i) {
        const Place corner = place(i / kRuns, thread);
        const int line = corner.line, k = corner.k + i % kRuns;
        const int count = line >= lines || k >= depth ? 0 : AlongK ? depth - k : lines - line;
        if (!kStrides && (count == 0 || count >= kRun)) continue;
        const T* const first = count > 0 ? from + source.offset(line, k) : from;
        Vector<T, kRun> values;
        OPKIT_UNROLL
        for (int j = 0; j < kRun; ++j) {
          values.at[j] = load_or_zero<T>(first + j * source.fast_stride(), j < count);
        }
        held[i] = __builtin_bit_cast(Run, values);
      }
    }

   private:
    using Index = decltype(Source::line_stride);
    using Run = Words<kRun * sizeof(T)>;
    static constexpr bool kStrides = Source::kAccess == kStrided;
    // The host takes a 32-bit Index only if it holds 1024 times any stride, so a slice spans less
    // than a buffer does.
    static constexpr bool kBuffered =
        Source::kAccess == kVectors && !Source::kGathers && sizeof(Index) == 4;
    static_assert(greater(Lines, K) * sizeof(T) <= 1024);

    const Source& source;
    const int lines;
    const Index lowest;  // a buffer starts at a slice's lowest address, as a stride may be negative
    Index offsets[kRounds * kRuns];
    Run held[kRounds * kRuns];

    OPKIT_DEVICE static bool idle() { return kIdlers && threadIdx.x >= kPatches; }

    // Starts to load a run if it is whole. `from` is the slice's corner.
    OPKIT_DEVICE void load(int round, int run, const T* from, int depth) {
      const int i = round * kRuns + run;
      const auto [line, k] = place(round);
      const bool whole =
          !idle() && line + kWidth <= lines && k <= depth - (AlongK ? kRun : run + 1);
      if constexpr (kBuffered) {
        const uint32 offset = whole ? offsets[i] * sizeof(T) : RawBuffer::kBytes;
        held[i] = RawBuffer(from + lowest).load<sizeof(Run)>(offset);
      } else if constexpr (!kStrides) {
        held[i] = load_or_zero<Run>(from + offsets[i], whole);
      }
    }

    OPKIT_DEVICE void write(int round, int piece, T* panel) const {
      const Place corner = place(AlongK ? 0 : round);
      const uint32 more = AlongK ? round * Threads / (K / kRun) : piece;
      const uint32 k = corner.k + (AlongK ? piece * kPiece : 0);
      Vector<T, kPiece> values;
      OPKIT_UNROLL
      for (int i = 0; i < kPiece; ++i) {
        const auto run =
            __builtin_bit_cast(Vector<T, kRun>, held[round * kRuns + (AlongK ? 0 : i)]);
        values.at[i] = run.at[AlongK ? piece * kPiece + i : piece];
      }
      store_vector(
          reinterpret_cast<uint32*>(panel + offset(corner.line, more, k / Pack) + k % Pack),
          __builtin_bit_cast(Vector<uint32, sizeof(values) / 4>, values));
    }
  };
};

}  // namespace opkit
