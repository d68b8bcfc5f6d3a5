// wgmma of each width, as the GPU runs it.
//
// The instruction lists every accumulator, and an asm statement knows its operands only by number.
// So one table here lists a width's accumulators, and another the numbers that come after them.
#pragma once

#include "opkit/arch/mma.h"

namespace opkit {

// Parts of the instruction's text, for the "C" constraint.
template <class T, Scheme How>
struct WgmmaTypes;
template <>
struct WgmmaTypes<float16, kWhole> {
  static constexpr char kText[] = "k16.f32.f16.f16";
};
template <>
struct WgmmaTypes<bfloat16, kWhole> {
  static constexpr char kText[] = "k16.f32.bf16.bf16";
};
template <class T>
struct WgmmaTypes<T, kTf32> {
  static constexpr char kText[] = "k8.f32.tf32.tf32";
};
template <class T>
struct WgmmaTypes<T, kE4m3> {
  static constexpr char kText[] = "k32.f32.e4m3.e4m3";
};
template <class T>
struct WgmmaTypes<T, kE5m2> {
  static constexpr char kText[] = "k32.f32.e5m2.e5m2";
};
template <class T>
struct WgmmaTypes<T, kInt8> {
  static constexpr char kText[] = "k32.s32.s8.s8";
};

// Only 16-bit operands in shared memory have a flag for being transposed.
template <bool HasA, bool HasB, bool AlongKA, bool AlongKB>
struct WgmmaTransposes {
  static constexpr char kText[] = {HasA ? ',' : ' ', HasA ? '1' - AlongKA : ' ', HasB ? ',' : ' ',
                                   HasB ? '1' - AlongKB : ' ', 0};
};

template <int N>
struct WgmmaOfWidth;

#define OPKIT_NAMED(i) ",%" #i
#define OPKIT_FLOAT(i) , "+f"(d[i])
#define OPKIT_INTEGER(i) , "+r"(d[i])
// clang-format off
#define OPKIT_ISSUE(first, rest, signs, N, at_add, at_b, at_types, at_transposes, at_a, ...) \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #at_add ", 0;"                         \
               "wgmma.mma_async.sync.aligned.m64n" #N "%" #at_types                          \
               " {%0" OPKIT_N##N(OPKIT_NAMED) "}, " at_a ", %" #at_b                         \
               ", add" signs " %" #at_transposes "; }"                                       \
               : first(d[0]) OPKIT_N##N(rest)                                                \
               : "r"(+add), "l"(b), "C"(Types::kText), "C"(Transposes::kText), __VA_ARGS__)
// clang-format on
#define OPKIT_FORMS(Acc, first, rest, signs, N, i, j, k, l, a0, a1, a2, a3)                 \
  template <class Types, class Transposes>                                                  \
  OPKIT_DEVICE static void run(Acc* d, uint64 a, uint64 b, bool add) {                      \
    OPKIT_ISSUE(first, rest, signs, N, i, j, k, l, "%" #a0, "l"(a));                        \
  }                                                                                         \
  template <class Types, class Transposes>                                                  \
  OPKIT_DEVICE static void run(Acc* d, const Fragment& a, uint64 b, bool add) {             \
    OPKIT_ISSUE(first, rest, signs, N, i, j, k, l, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}", \
                "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]));                    \
  }
#define OPKIT_WIDTH(N, ...)                                         \
  template <>                                                       \
  struct WgmmaOfWidth<N> {                                          \
    OPKIT_FORMS(float, "+f", OPKIT_FLOAT, ", 1, 1", N, __VA_ARGS__) \
    OPKIT_FORMS(int32, "+r", OPKIT_INTEGER, "", N, __VA_ARGS__)     \
  }

#define OPKIT_N8(F) F(1) F(2) F(3)
#define OPKIT_N16(F) OPKIT_N8(F) F(4) F(5) F(6) F(7)
#define OPKIT_N24(F) OPKIT_N16(F) F(8) F(9) F(10) F(11)
#define OPKIT_N32(F) OPKIT_N24(F) F(12) F(13) F(14) F(15)
#define OPKIT_N40(F) OPKIT_N32(F) F(16) F(17) F(18) F(19)
#define OPKIT_N48(F) OPKIT_N40(F) F(20) F(21) F(22) F(23)
#define OPKIT_N56(F) OPKIT_N48(F) F(24) F(25) F(26) F(27)
#define OPKIT_N64(F) OPKIT_N56(F) F(28) F(29) F(30) F(31)
#define OPKIT_N72(F) OPKIT_N64(F) F(32) F(33) F(34) F(35)
#define OPKIT_N80(F) OPKIT_N72(F) F(36) F(37) F(38) F(39)
#define OPKIT_N88(F) OPKIT_N80(F) F(40) F(41) F(42) F(43)
#define OPKIT_N96(F) OPKIT_N88(F) F(44) F(45) F(46) F(47)
#define OPKIT_N104(F) OPKIT_N96(F) F(48) F(49) F(50) F(51)
#define OPKIT_N112(F) OPKIT_N104(F) F(52) F(53) F(54) F(55)
#define OPKIT_N120(F) OPKIT_N112(F) F(56) F(57) F(58) F(59)
#define OPKIT_N128(F) OPKIT_N120(F) F(60) F(61) F(62) F(63)
#define OPKIT_N136(F) OPKIT_N128(F) F(64) F(65) F(66) F(67)
#define OPKIT_N144(F) OPKIT_N136(F) F(68) F(69) F(70) F(71)
#define OPKIT_N152(F) OPKIT_N144(F) F(72) F(73) F(74) F(75)
#define OPKIT_N160(F) OPKIT_N152(F) F(76) F(77) F(78) F(79)
#define OPKIT_N168(F) OPKIT_N160(F) F(80) F(81) F(82) F(83)
#define OPKIT_N176(F) OPKIT_N168(F) F(84) F(85) F(86) F(87)
#define OPKIT_N184(F) OPKIT_N176(F) F(88) F(89) F(90) F(91)
#define OPKIT_N192(F) OPKIT_N184(F) F(92) F(93) F(94) F(95)
#define OPKIT_N200(F) OPKIT_N192(F) F(96) F(97) F(98) F(99)
#define OPKIT_N208(F) OPKIT_N200(F) F(100) F(101) F(102) F(103)
#define OPKIT_N216(F) OPKIT_N208(F) F(104) F(105) F(106) F(107)
#define OPKIT_N224(F) OPKIT_N216(F) F(108) F(109) F(110) F(111)
#define OPKIT_N232(F) OPKIT_N224(F) F(112) F(113) F(114) F(115)
#define OPKIT_N240(F) OPKIT_N232(F) F(116) F(117) F(118) F(119)
#define OPKIT_N248(F) OPKIT_N240(F) F(120) F(121) F(122) F(123)
#define OPKIT_N256(F) OPKIT_N248(F) F(124) F(125) F(126) F(127)

OPKIT_WIDTH(8, 4, 5, 6, 7, 8, 9, 10, 11);
OPKIT_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15);
OPKIT_WIDTH(24, 12, 13, 14, 15, 16, 17, 18, 19);
OPKIT_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23);
OPKIT_WIDTH(40, 20, 21, 22, 23, 24, 25, 26, 27);
OPKIT_WIDTH(48, 24, 25, 26, 27, 28, 29, 30, 31);
OPKIT_WIDTH(56, 28, 29, 30, 31, 32, 33, 34, 35);
OPKIT_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39);
OPKIT_WIDTH(72, 36, 37, 38, 39, 40, 41, 42, 43);
OPKIT_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, 47);
OPKIT_WIDTH(88, 44, 45, 46, 47, 48, 49, 50, 51);
OPKIT_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55);
OPKIT_WIDTH(104, 52, 53, 54, 55, 56, 57, 58, 59);
OPKIT_WIDTH(112, 56, 57, 58, 59, 60, 61, 62, 63);
OPKIT_WIDTH(120, 60, 61, 62, 63, 64, 65, 66, 67);
OPKIT_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71);
OPKIT_WIDTH(136, 68, 69, 70, 71, 72, 73, 74, 75);
OPKIT_WIDTH(144, 72, 73, 74, 75, 76, 77, 78, 79);
OPKIT_WIDTH(152, 76, 77, 78, 79, 80, 81, 82, 83);
OPKIT_WIDTH(160, 80, 81, 82, 83, 84, 85, 86, 87);
OPKIT_WIDTH(168, 84, 85, 86, 87, 88, 89, 90, 91);
OPKIT_WIDTH(176, 88, 89, 90, 91, 92, 93, 94, 95);
OPKIT_WIDTH(184, 92, 93, 94, 95, 96, 97, 98, 99);
OPKIT_WIDTH(192, 96, 97, 98, 99, 100, 101, 102, 103);
OPKIT_WIDTH(200, 100, 101, 102, 103, 104, 105, 106, 107);
OPKIT_WIDTH(208, 104, 105, 106, 107, 108, 109, 110, 111);
OPKIT_WIDTH(216, 108, 109, 110, 111, 112, 113, 114, 115);
OPKIT_WIDTH(224, 112, 113, 114, 115, 116, 117, 118, 119);
OPKIT_WIDTH(232, 116, 117, 118, 119, 120, 121, 122, 123);
OPKIT_WIDTH(240, 120, 121, 122, 123, 124, 125, 126, 127);
OPKIT_WIDTH(248, 124, 125, 126, 127, 128, 129, 130, 131);
OPKIT_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135);

// `a` is a descriptor's bits or a Fragment.
template <class T, Scheme How, int N, bool AlongKA, bool AlongKB, class A>
OPKIT_DEVICE void issue_wgmma(Accumulator<How>* acc, const A& a, uint64 b, bool add) {
  constexpr bool kFlags = kTransposable<How>;
  using Transposes = WgmmaTransposes<kFlags && !kSame<A, Fragment>, kFlags, AlongKA, AlongKB>;
  using Types = WgmmaTypes<T, How == kThirds ? kWhole : How>;
  WgmmaOfWidth<N>::template run<Types, Transposes>(acc, a, b, add);
}

}  // namespace opkit
