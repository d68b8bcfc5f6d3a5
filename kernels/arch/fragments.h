// How a wave holds and multiplies 16 x 16 matrices: with mma.sync if it has 32 lanes, and with MFMA
// if it has 64.
//
// A lane has kValues of a matrix, in kRows of its rows. Accumulators and operands are spread alike,
// so one product's result is the next one's operand with no exchange between lanes. The right
// operand of a product is held transposed.
#pragma once

#if OPKIT_WAVE_SIZE == 32 && defined(OPKIT_HIP)
#error tensor-core blocks need mma.sync or MFMA; test target.features in is_available
#elif OPKIT_WAVE_SIZE == 32
#include "opkit/arch/mma.h"
#else
#include "opkit/arch/mfma.h"
#endif

namespace opkit {

// Two values rounded to a 16-bit float, in one word.
template <class T>
OPKIT_DEVICE uint32 round_pair(float low, float high) {
  static_assert(kHalf<T>);
#ifdef OPKIT_CUDA
  uint32 both;
  if constexpr (kSame<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
  return both;
#else
  return T(low).bits | uint32(T(high).bits) << 16;
#endif
}

#if OPKIT_WAVE_SIZE == 32

struct Fragments {
  using Operand = Fragment;
  static constexpr int kValues = 8, kRows = 2;
  static constexpr int kFirstPeer = 1;  // a row's four lanes differ in this bit and the next

  OPKIT_DEVICE static constexpr int slot(int i) { return i / 2 % 2; }
  OPKIT_DEVICE static int row(int slot) { return threadIdx.x % 32 / 4 + 8 * slot; }
  OPKIT_DEVICE static int column(int i) { return threadIdx.x % 4 * 2 + (i / 4 * 8 + i % 2); }

  // mma takes a Right operand's words 0 and 2 from neighbouring registers. So they are loaded into
  // such, which spares two moves for each mma.
  template <bool Right, class Tile>
  OPKIT_DEVICE static Operand load(Tile tile, int top, int left) {
    const FragmentRow<!Tile::kTransposed, Right> own;
    const Fragment words =
        load_fragment<!Tile::kTransposed>(&tile.at(top + own.line, left + own.k));
    return {words.at[0], words.at[Right ? 2 : 1], words.at[Right ? 1 : 2], words.at[3]};
  }

  template <class T, Scheme How = kWhole>
  OPKIT_DEVICE static void multiply(float* acc, const Operand& a, const Operand& b) {
    OPKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      mma<T, How>(reinterpret_cast<float (&)[4]>(acc[4 * half]), a, b.at[half], b.at[half + 2]);
    }
  }

  // Four neighbouring values of the row in `slot`, from column run_start() on. Lanes trade pairs.
  OPKIT_DEVICE static int run_start() { return threadIdx.x % 2 * 8 + (threadIdx.x & 2) * 2; }
  template <class T>
  OPKIT_DEVICE static Vector<T, 4> run(const float* values, int slot) {
    const float *const near = values + 2 * slot, *const far = near + 4;
    const bool odd = threadIdx.x % 2;
    if constexpr (kHalf<T>) {
      const uint32 a = round_pair<T>(near[0], near[1]), b = round_pair<T>(far[0], far[1]);
      const uint32 got = shuffle_xor(odd ? a : b, 1);
      const Vector<uint32, 2> words = {odd ? got : a, odd ? b : got};
      return __builtin_bit_cast(Vector<T, 4>, words);
    } else {
      Vector<T, 4> four;
      OPKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float got = shuffle_xor(odd ? near[i] : far[i], 1);
        four.at[i] = convert<T>(odd ? got : near[i]),
        four.at[i + 2] = convert<T>(odd ? far[i] : got);
      }
      return four;
    }
  }
};

#else

struct Fragments {
  using Operand = Vector<uint32, 2>;
  static constexpr int kValues = 4, kRows = 1, kFirstPeer = 16;

  OPKIT_DEVICE static constexpr int slot(int) { return 0; }
  OPKIT_DEVICE static int row(int) { return threadIdx.x % 16; }
  OPKIT_DEVICE static int column(int i) { return threadIdx.x % 64 / 16 * 4 + i; }

  template <bool Right, class Tile>
  OPKIT_DEVICE static Operand load(Tile tile, int top, int left) {
    Vector<typename Tile::Element, 4> four;
    if constexpr (Tile::kTransposed) {
      OPKIT_UNROLL
      for (int i = 0; i < 4; ++i) four.at[i] = tile.at(top + row(0), left + column(i));
    } else {
      four = load_vector<4>(&tile.at(top + row(0), left + column(0)));
    }
    return __builtin_bit_cast(Operand, four);
  }

  // An MFMA spreads its result as the transpose of its operands, so they change places.
  template <class T>
  OPKIT_DEVICE static void multiply(float* acc, const Operand& a, const Operand& b) {
    typename OfHalves::Accumulators four = {acc[0], acc[1], acc[2], acc[3]};
    const uint64 whole_a = __builtin_bit_cast(uint64, a), whole_b = __builtin_bit_cast(uint64, b);
    if constexpr (kSame<T, float16>) {
      OfHalves::add<0, 0>(four, whole_b, whole_a);
    } else {
#ifdef __gfx908__
      OfBfloats::add<0, 0>(four, b.at[0], a.at[0]), OfBfloats::add<0, 0>(four, b.at[1], a.at[1]);
#else
      OfBfloats::add<0, 0>(four, whole_b, whole_a);
#endif
    }
    OPKIT_UNROLL
    for (int i = 0; i < 4; ++i) acc[i] = four[i];
  }

  OPKIT_DEVICE static int run_start() { return column(0); }
  template <class T>
  OPKIT_DEVICE static Vector<T, 4> run(const float* values, int) {
    return {convert<T>(values[0]), convert<T>(values[1]), convert<T>(values[2]),
            convert<T>(values[3])};
  }

 private:
  OPKIT_MFMA(OfHalves, 16x16x16f16, float16, 16, 4, 1);
#ifdef __gfx908__
  OPKIT_MFMA(OfBfloats, 16x16x8bf16, bfloat16, 16, 2, 1);
#else
  OPKIT_MFMA(OfBfloats, 16x16x16bf16_1k, bfloat16, 16, 4, 1);
#endif
};

#endif

}  // namespace opkit
