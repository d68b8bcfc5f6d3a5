// How a wave holds and multiplies 16 x 16 matrices: with mma.sync if it has 32 lanes, and with MFMA
// if it has 64.
//
// A lane has kValues of a matrix, in kRows of its rows. Accumulators and operands are spread alike,
// so one product's result is the next one's operand with no exchange between lanes. The right
// operand of a product is held transposed.
//
// Fragments is that layout, which is the default. MfmaFragments is the layout of any one MFMA.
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
  static constexpr int kM = 16, kN = 16, kK = 16, kSteps = 1, kValues = 8, kRows = 2;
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
  OPKIT_DEVICE static void multiply(float* acc, const Operand& a, const Operand& b, int = 0) {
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

// How a wave multiplies kM x kK by kK x kN with the instruction Op. An MFMA spreads its result as
// the transpose of its operands, so they change places: the left one is Op's B.
//
// Op's blocks lie one below another, and one block of the right operand is broadcast to them. If N
// has two such blocks, Op is issued for each. A lane reads Pack values of k at once, and a product
// takes them in kSteps.
template <class Op, int N = Op::kSize, int Pack = Op::kPerLane>
struct MfmaFragments {
  static_assert(N == Op::kSize || (N == 2 * Op::kSize && Op::kBlocks > 1));
  static_assert(Pack % Op::kPerLane == 0 && Pack * sizeof(typename Op::Element) <= 16);
  using Operand = Vector<uint32, Pack * sizeof(typename Op::Element) / 4>;
  static constexpr int kM = Op::kSize * Op::kBlocks, kN = N, kK = Pack * Op::kTeamsAlongK;
  static constexpr int kValues = kM * kN / 64, kRows = Op::kSize == 4 ? 1 : Op::kBlocks;
  static constexpr int kSteps = Pack / Op::kPerLane;

  OPKIT_DEVICE static constexpr int slot(int i) { return Op::block(0, i % Op::kAccumulators); }
  OPKIT_DEVICE static int row(int slot) { return slot * Op::kSize + threadIdx.x % (kM / kRows); }
  OPKIT_DEVICE static int column(int i) {
    return i / Op::kAccumulators * Op::kSize + Op::row(threadIdx.x % 64, i % Op::kAccumulators);
  }

  // A lane's share of an operand. Teams take whole packs, so a step's values of k need not be
  // consecutive. That is harmless, since both operands use the same ones.
  template <bool Right>
  OPKIT_DEVICE static int line() {
    return threadIdx.x % (Right ? kN : kM);
  }
  OPKIT_DEVICE static int pack() { return threadIdx.x % 64 / Op::kSize % Op::kTeamsAlongK; }

  OPKIT_DEVICE static Operand read(const void* pack) {
    return load_vector<sizeof(Operand) / 4>(static_cast<const uint32*>(pack));
  }

  template <bool Right, class Tile>
  OPKIT_DEVICE static Operand load(Tile tile, int top, int left) {
    const auto own = [&](int i) {
      return &tile.at(top + line<Right>(), left + (pack() * Pack + i));
    };
    if constexpr (!Tile::kTransposed) return read(own(0));
    Vector<typename Tile::Element, Pack> values;
    OPKIT_UNROLL
    for (int i = 0; i < Pack; ++i) values.at[i] = *own(i);
    return __builtin_bit_cast(Operand, values);
  }

  template <class T>
  OPKIT_DEVICE static void multiply(float* acc, const Operand& a, const Operand& b, int step) {
    static_assert(kSame<T, typename Op::Element>, "the instruction takes another dtype");
    typename Op::Accumulators held[N / Op::kSize];
    __builtin_memcpy(held, acc, sizeof(held));
    issue<0>(held[0], a, b, step);
    if constexpr (N > Op::kSize) issue<1>(held[1], a, b, step);
    __builtin_memcpy(acc, held, sizeof(held));
  }

  template <int Block>
  OPKIT_DEVICE static void issue(typename Op::Accumulators& acc, const Operand& a, const Operand& b,
                                 int step) {
    typename Op::Operand x, y;
    __builtin_memcpy(&x, b.at + step * sizeof(x) / 4, sizeof(x));
    __builtin_memcpy(&y, a.at + step * sizeof(y) / 4, sizeof(y));
    Op::template add<__builtin_ctz(Op::kBlocks), Block>(acc, x, y);
  }
};

OPKIT_MFMA(MfmaOfHalves, 16x16x16f16, float16, 16, 4, 1);
#ifdef __gfx908__
OPKIT_MFMA(MfmaOfBfloats, 16x16x8bf16, bfloat16, 16, 2, 1);
#else
OPKIT_MFMA(MfmaOfBfloats, 16x16x16bf16_1k, bfloat16, 16, 4, 1);
#endif

// Both 16-bit dtypes are spread alike, though gfx908 takes bfloat16 in two halves.
struct Fragments : MfmaFragments<MfmaOfHalves> {
  static constexpr int kFirstPeer = 16;

  template <class T>
  OPKIT_DEVICE static void multiply(float* acc, const Operand& a, const Operand& b, int = 0) {
    using Op = typename Choice<kSame<T, float16>, MfmaOfHalves, MfmaOfBfloats>::Type;
    using Of = MfmaFragments<Op, 16, 4>;
    typename Op::Accumulators four = {acc[0], acc[1], acc[2], acc[3]};
    OPKIT_UNROLL
    for (int step = 0; step < Of::kSteps; ++step) Of::template issue<0>(four, a, b, step);
    OPKIT_UNROLL
    for (int i = 0; i < 4; ++i) acc[i] = four[i];
  }

  OPKIT_DEVICE static int run_start() { return column(0); }
  template <class T>
  OPKIT_DEVICE static Vector<T, 4> run(const float* values, int) {
    return {convert<T>(values[0]), convert<T>(values[1]), convert<T>(values[2]),
            convert<T>(values[3])};
  }
};

#endif

}  // namespace opkit
