// A portable product for four waves that share their right operand. On Hopper it is wgmma, since
// mma.sync reaches only part of the tensor cores' rate there. Elsewhere it is multiply().
#pragma once

#include "opkit/tensor_cores.h"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define OPKIT_HAS_WGMMA
#elif defined(OPKIT_CPU)
#if __has_include("sm_90a/intrinsics.h")
#define OPKIT_HAS_WGMMA
#endif
#endif

#ifdef OPKIT_HAS_WGMMA
#include "opkit/hopper.h"
#endif

namespace opkit {

// pipeline(), with swizzled SharedTiles for stages, from the start of dynamic shared memory on.
// `load` and `use` get a Stage in place of its number.
template <class Stage, int Stages, class Steps, class Load, class Use>
OPKIT_DEVICE void swizzled_pipeline(Steps steps, Load load, Use use) {
  using T = typename Stage::Element;
#ifdef OPKIT_HAS_WGMMA
  T* const first = reinterpret_cast<T*>(aligned_shared_memory());
  const auto landed = [] { fence_for_stores(); };
#else
  T* const first = shared_memory<T>();
  const auto landed = [] {};
#endif
  pipeline<Stages>(
      steps, [&](int step, int stage) { load(step, Stage{first + stage * Stage::kSize}); },
      [&](int step, int stage) { use(step, Stage{first + stage * Stage::kSize}); }, landed);
}

// acc += a @ b. Waves 4i to 4i + 3 must all make the call with one `b`: rows of such a stage,
// transposed.
template <int M, int N, class A, class T>
OPKIT_DEVICE void multiply_together(Accumulators<M, N>& acc, const A& a,
                                    SharedTile<T, 64, N, kSwizzled, true> b) {
  static_assert(N <= 256, "wgmma has at most 256 columns");
#ifdef OPKIT_HAS_WGMMA
  const RegisterTile<T, M, 64> held = to_registers(a);
  const SwizzledTile<T, 64, N, true> shared = {shared_address(b.data)};
  OPKIT_UNROLL
  for (float& value : acc.at) pin(value);
  begin_wgmma();
  OPKIT_UNROLL
  for (int k = 0; k < 64; k += 16) {
    OPKIT_UNROLL
    for (int i = 0; i < M; i += 16)
      Wgmma<T, N>::template run<true, true>(acc.fragment(i, 0), fragment_at(held, i, k),
                                            shared.from_row(k));
  }
  commit_wgmma(), finish_wgmma(acc.at);
#else
  multiply(acc, a, b);
#endif
}

}  // namespace opkit
