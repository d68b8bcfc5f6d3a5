// The arithmetic between attention's products, on accumulators of scores. Powers are of two.
#pragma once

#include "opkit/attention/walk.h"

namespace opkit::attention {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

OPKIT_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// One instruction, since it flushes subnormals.
OPKIT_DEVICE float power_of_two(float x) {
#ifdef OPKIT_CUDA
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(OPKIT_HIP)
  return __builtin_amdgcn_exp2f(x);
#else
  return exp2f(x);
#endif
}

// A query's largest scaled score so far, and the sum of its weights relative to that.
struct alignas(8) Running {
  float top, sum;

  // What to subtract from scores. With no key yet, any finite number will do.
  OPKIT_DEVICE float base() const { return top == minus_infinity() ? 0 : top; }
  OPKIT_DEVICE float log_sum_exp() const { return (top + log2f(sum)) * kLn2; }
  OPKIT_DEVICE float normalised(float value) const {
    const float share = value * __fdividef(1, sum);
    return sum == 0 ? 0 : share;
  }
};

// The online softmax of a wave's Rows queries, which start at the tile's `row`.
template <class Form, int Rows>
class Softmax {
  using Slots = Accumulators<Rows, 16>;

 public:
  OPKIT_DEVICE Softmax(const Pass<Form>& pass, const Task& task, int row)
      : pass_(pass), task_(task), row_(row) {
    OPKIT_UNROLL
    for (Running& running : running_) running = {minus_infinity(), 0};
  }

  // Turns scores into weights. The output so far must then be rescaled, before they add to it.
  template <int N, class Step>
  OPKIT_DEVICE void weigh(Accumulators<Rows, N>& scores, const Step& step) {
    // The largest score is the largest scaled one only for a positive scale.
    float scale = pass_.scale > 0 ? pass_.scale * kLog2E : kLog2E;
    if (!(pass_.scale > 0)) scores.map([&](float score, Place) { return score * pass_.scale; });
    if (step.flags & kCut) step.hide(scores, minus_infinity(), pass_, task_, row_);
    const auto tops = scores.reduce_rows([](float a, float b) { return fmaxf(a, b); });
    bool is_large = false;
    OPKIT_UNROLL
    for (int i = 0; i < Slots::kSlots; ++i) {
      const float before = running_[i].top;
      running_[i].top = fmaxf(before, tops.at[i] * scale);
      factors_.at[i] = power_of_two(before - running_[i].base());
      is_large |= fabsf(running_[i].base()) > 256;
    }
    // A fused product keeps what the top lost in rounding, which for a large top moves the largest
    // weight away from one. So round the products too. Adding zero keeps them from being fused.
    if (is_large) scores.map([&](float score, Place) { return fmaf(score, scale, 0); }), scale = 1;
    scores.map([&](float score, Place at) {
      return power_of_two(fmaf(score, scale, -running_[at.slot].base()));
    });
    const auto sums = scores.template reduce_rows<false>(add);
    OPKIT_UNROLL
    for (int i = 0; i < Slots::kSlots; ++i)
      running_[i].sum = fmaf(running_[i].sum, factors_.at[i], sums.at[i]);
  }

  template <int D>
  OPKIT_DEVICE void rescale(Accumulators<Rows, D>& out) const {
    bool moved = false;  // after the first steps, a top rarely does
    OPKIT_UNROLL
    for (float factor : factors_.at) moved |= factor != 1;
    if (!__ballot_sync(~0u, moved)) return;
    out.map([&](float value, Place at) { return value * factors_.at[at.slot]; });
  }

  template <int D>
  OPKIT_DEVICE void store(Accumulators<Rows, D>& out) {
    finish([&](int64 at, Running running) {
      if (pass_.statistics) pass_.statistics[at] = running.log_sum_exp();
    });
    out.map([&](float value, Place at) { return running_[at.slot].normalised(value); });
    const auto row_at = [&](int row) { return pass_.row_in(pass_.results[0], task_, row_ + row); };
    out.scatter(row_at, pass_.rows(task_) - row_, Form::kD);
  }

  // The result for one share of the keys, as Joining takes it.
  struct alignas(16) Partial {
    float out[Form::kD];
    Running running;
  };

  template <int D>
  OPKIT_DEVICE void store_partial(const Accumulators<Rows, D>& out) {
    Partial* const partials = static_cast<Partial*>(pass_.scratch) + task_.layer;
    finish([&](int64 at, Running running) { partials[at * pass_.splits].running = running; });
    const auto row_at = [&](int row) {
      return +partials[pass_.position(task_, row_ + row) * pass_.splits].out;
    };
    out.scatter(row_at, pass_.rows(task_) - row_, Form::kD);
  }

 private:
  OPKIT_DEVICE static float add(float a, float b) { return a + b; }

  // Completes the sums, and has one lane of each query `write` its own.
  template <class Write>
  OPKIT_DEVICE void finish(Write write) {
    typename Slots::PerRow sums;
    OPKIT_UNROLL
    for (int i = 0; i < Slots::kSlots; ++i) sums.at[i] = running_[i].sum;
    sums = Slots::join_lanes(sums, add);
    OPKIT_UNROLL
    for (int i = 0; i < Slots::kSlots; ++i) {
      running_[i].sum = sums.at[i];
      const int row = row_ + Slots::row(i);
      if (Slots::place(0).column == 0 && row < pass_.rows(task_))
        write(pass_.position(task_, row), running_[i]);
    }
  }

  const Pass<Form>& pass_;
  const Task& task_;
  const int row_;
  Running running_[Slots::kSlots];
  typename Slots::PerRow factors_;
};

// The same rows in a backward pass. With Keys, scores are transposed, and a step brings its
// queries' `statistics`: for each part, its log-sum-exps and then its deltas.
template <class Form, bool Keys, int Rows, int Unit>
class SoftmaxGradient {
  using Slots = Accumulators<Rows, 16>;

 public:
  OPKIT_DEVICE SoftmaxGradient(const Pass<Form>& pass, const Task& task, int row)
      : pass_(pass), task_(task), row_(row) {
    OPKIT_UNROLL
    for (int i = 0; i < 2 * Slots::kSlots * !Keys; ++i) {
      const int64 at = pass.position(task, lesser(row + Slots::row(i / 2), pass.rows(task) - 1));
      own_[i % 2].at[i / 2] = pass.statistics[at + i % 2 * pass.statistics_plane];
    }
  }

  template <int N, class Step>
  OPKIT_DEVICE void weigh(Accumulators<Rows, N>& scores, const Step& step,
                          const float* statistics) const {
    map_with(scores, 0, statistics, [&](float score, Place, float lse) {
      return power_of_two(fmaf(score, pass_.scale * kLog2E, -lse));
    });
    if (step.flags & kCut) step.hide(scores, 0, pass_, task_, row_);
  }

  // Turns the gradient of the weights into that of the scores, but for the scale.
  template <int N, class Step>
  OPKIT_DEVICE void pull_back(Accumulators<Rows, N>& gradient, const Accumulators<Rows, N>& weights,
                              const Step& step, const float* statistics) const {
    map_with(gradient, 1, statistics, [&](float value, Place at, float delta) {
      return weights.at[at.index] * (value - delta);
    });
    // A hidden score's gradient may have come from a NaN.
    if (step.flags & kCut)
      gradient.map([&](float value, Place at) { return weights.at[at.index] == 0 ? 0 : value; });
  }

  // Result 0 is dq or dk, and result 1 is dv.
  template <int Columns>
  OPKIT_DEVICE void store(int result, Accumulators<Rows, Columns>& gradient, int left = 0) const {
    if (result == 0) gradient.map([&](float value, Place) { return value * pass_.scale; });
    const auto row_at = [&](int row) {
      return pass_.row_in(pass_.results[result], task_, row_ + row) + left;
    };
    gradient.scatter(row_at, pass_.rows(task_) - row_, Form::kD - left);
  }

 private:
  // Also gives `function` the statistic of each value's query.
  template <int N, class Function>
  OPKIT_DEVICE void map_with(Accumulators<Rows, N>& values, int plane, const float* statistics,
                             Function function) const {
    Vector<float, 2> pair;
    values.map([&](float value, Place at) {
      const int part = values.left(at.index) / Unit;
      if (Keys && at.index % 2 == 0)
        pair = load_vector<2>(statistics + (part + plane) * Unit + at.column);
      return function(value, at, Keys ? pair.at[at.index % 2] : own_[plane].at[at.slot]);
    });
  }

  const Pass<Form>& pass_;
  const Task& task_;
  const int row_;
  typename Slots::PerRow own_[2];
};

}  // namespace opkit::attention
