// Attention for every head size and block, on the portable building blocks.
//
// A thread block takes one task: M own lines, of which each wave has WaveM. The own operands stay
// in shared memory, and the other side's pass through two stages of N lines. Heads are padded with
// zeros to Width. M is at most a block of the mask, so that absent blocks are never read.
#pragma once

#include "opkit/attention/softmax.h"

namespace opkit::attention {

template <class Form, bool Keys, int Owned, int M, int N, int WaveM, int Width>
struct TiledPass {
  using T = typename Form::Element;
  using Walker = Walk<Form, Keys, M, N>;
  using Step = typename Walker::Step;
  // cp.async into padded rows costs half as much again in traffic from L2. A swizzle costs address
  // arithmetic, which is more than a narrow head's backward pass gains.
  static constexpr bool kSwizzles =
      kWaveSize == 32 && (Width == 128 || (Width == 64 && Owned == 1));
  static constexpr int kPitch = kSwizzles ? kSwizzled : Width + 8;
  using Own = SharedTile<T, M, Width, kPitch>;
  using Other = SharedTile<T, N, Width, kPitch>;
  static constexpr int kThreads = M / WaveM * kWaveSize, kUnit = Walker::kUnit;
  static constexpr int kStage = 2 * Other::kSize + (Keys ? 4 * N : 0);
  static_assert(Walker::kBlocks == 1);

  const Pass<Form>& pass;
  const Task task = pass.template task<Keys, M>(blockIdx.x);
  const int row = threadIdx.x / kWaveSize * WaveM;

  OPKIT_DEVICE auto own(int i) const { return whole_own(i).template part<WaveM>(row); }

  // Calls `use(step, first operand, second operand, statistics)` for each step.
  template <class Use>
  OPKIT_DEVICE void stream(int splits, Use use) const {
    Walker walk(pass, task, splits);
    if (walk.done()) return;
    OPKIT_UNROLL
    for (int i = 0; i < Owned; ++i) {
      const auto row_at = [&](int r) { return pass.row_in(pass.own[i], task, r); };
      whole_own(i).template gather<kThreads>(row_at, pass.own[i].data, pass.rows(task), Form::kD);
    }
    Step now, ahead;
    pipeline<2>([&](int) { return !walk.done(); },
                [&](int step, int stage) {
                  load(ahead = walk.next(), stage);
                  if (step == 0) now = ahead;
                },
                [&](int, int stage) {
                  use(now, other(stage, 0), other(stage, 1), statistics(stage));
                  now = ahead;
                });
  }

 private:
  OPKIT_DEVICE static Own whole_own(int i) { return {shared_memory<T>() + i * Own::kSize}; }
  OPKIT_DEVICE static Other other(int stage, int i) {
    return {whole_own(Owned).data + stage * kStage + i * Other::kSize};
  }
  OPKIT_DEVICE static float* statistics(int stage) {
    return reinterpret_cast<float*>(other(stage, 2).data);
  }

  OPKIT_DEVICE void load(const Step& step, int stage) const {
    const int head = Keys ? step.head : pass.group.quotient(step.head);
    OPKIT_UNROLL
    for (int part = 0; part < Walker::kParts; ++part) {
      const int start = Step::start(step.word_of(part)), lines = pass.pattern.other.length - start;
      OPKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const auto& from = pass.other[i];
        other(stage, i)
            .template part<kUnit>(part * kUnit)
            .template load<kThreads>(from.at(task.batch, head, start), from.stride, lines,
                                     Form::kD);
      }
      if (Keys && threadIdx.x < kUnit / 2) {
        const int plane = threadIdx.x / (kUnit / 4), line = threadIdx.x % (kUnit / 4) * 4;
        const int64 at =
            pass.position(task.batch, head, start + line) + plane * pass.statistics_plane;
        copy_async<16>(statistics(stage) + 2 * part * kUnit + 4 * threadIdx.x, pass.statistics + at,
                       line < lines ? 16 : 0);
      }
    }
  }
};

// With Splits, a task may take only a share of the keys.
template <class Form, int M, int N, int WaveM, int Width, bool Splits>
OPKIT_DEVICE void tiled_forward(const Pass<Form>& pass) {
  if (Splits) allow_next_launch();
  const TiledPass<Form, false, 1, M, N, WaveM, Width> tile = {pass};
  Softmax<Form, WaveM> softmax(pass, tile.task, tile.row);
  Accumulators<WaveM, Width> out = {};
  tile.stream(Splits ? pass.splits : 1, [&](const auto& step, auto k, auto v, const float*) {
    Accumulators<WaveM, N> scores = {};
    multiply(scores, tile.own(0), k.transposed());
    softmax.weigh(scores, step);
    softmax.rescale(out);
    multiply(out, scores.template operand<typename Form::Element>(), v);
  });
  Splits&& pass.splits > 1 ? softmax.store_partial(out) : softmax.store(out);
}

// Owns q and the output's gradient and streams k and v, or with Keys the reverse. A task computes
// one of Slices of the gradients' columns, since a wide head's would not fit in registers.
template <class Form, bool Keys, int M, int N, int WaveM, int Width, int Slices>
OPKIT_DEVICE void tiled_backward(const Pass<Form>& pass) {
  using T = typename Form::Element;
  using Tile = TiledPass<Form, Keys, 2, M, N, WaveM, Width>;
  constexpr int kSlice = Width / Slices;
  const Tile tile = {pass};
  const SoftmaxGradient<Form, Keys, WaveM, Tile::kUnit> softmax(pass, tile.task, tile.row);
  const int left = Slices > 1 ? tile.task.layer * kSlice : 0;
  Accumulators<WaveM, kSlice> d_own = {}, dv = {};
  tile.stream(1, [&](const auto& step, auto first, auto second, const float* statistics) {
    Accumulators<WaveM, N> weights = {}, gradient = {};
    multiply(weights, tile.own(0), first.transposed());
    softmax.weigh(weights, step, statistics);
    if (Keys) multiply(dv, weights.template operand<T>(), second.template part<N, kSlice>(0, left));
    multiply(gradient, tile.own(1), second.transposed());
    softmax.pull_back(gradient, weights, step, statistics);
    multiply(d_own, gradient.template operand<T>(), first.template part<N, kSlice>(0, left));
  });
  softmax.store(0, d_own, left);
  if (Keys) softmax.store(1, dv, left);
}

}  // namespace opkit::attention
