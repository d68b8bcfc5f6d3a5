// Attention on Hopper, for heads of 64 and 128. A consumer multiplies its 64 lines by steps of N.
#pragma once

#include "opkit/attention/hopper_pass.h"

namespace opkit::attention {

// The weights of one step multiply v while the next step's scores become weights, so keys run one
// step ahead of values. With Holds, q is in registers. With Turns, the two consumers alternate.
template <class Form, int Consumers, int N, int SharedBytes, bool Holds, bool Turns>
OPKIT_DEVICE void hopper_forward(const Maps<3>& maps, const Pass<Form>& pass) {
  using T = typename Form::Element;
  using Tile = HopperPass<Form, false, 1, Consumers, N, SharedBytes>;
  using Other = typename Tile::Other;
  Tile tile(maps, pass);

  const auto produce = [&](int batch, auto& walk) {
    auto step = walk.next();
    tile.template send<0, 1>(batch, step, walk.done());
    OPKIT_NO_UNROLL
    for (bool more = true; more;) {
      const auto before = step;
      more = !walk.done();
      if (more) step = walk.next(), tile.template send<0, 1>(batch, step, walk.done());
      tile.template send<1, 1>(batch, before, false);
    }
  };

  const auto attend = [&](auto& softmax, auto& out, const auto& q) {
    Accumulators<16, N> scores;
    typename Tile::Arrival step, next = tile.receive();
    const auto start_scores = [&] {
      step = next;
      if (Turns) tile.take_turn();
      start_multiply(scores, q, Other{step.address}.transposed(), false);
    };
    // Its last branch also keeps ptxas from hoisting the following wait above the softmax.
    const auto weigh = [&] {
      if (!Holds && step.last()) tile.release_own();
      softmax.weigh(scores, step), pin(scores);
      if (!step.last()) next = tile.receive();
    };
    start_scores();
    if (Turns) tile.pass_turn();
    finish_multiply(scores), tile.release();
    if (Holds) tile.release_own();  // only now is it certain that q has been read
    weigh();
    auto weights = scores.template operand<T>();
    OPKIT_NO_UNROLL
    while (!step.last()) {
      const uint32 absent = step.absent;
      start_scores();
      start_multiply(out, weights, tile.present(tile.receive_plain(), absent));
      if (Turns) tile.pass_turn();
      finish_multiply<1>(scores), tile.release(1), weigh();
      finish_multiply(out), tile.release(!step.last());
      softmax.rescale(out);
      weights = scores.template operand<T>();
    }
    start_multiply(out, weights, tile.present(tile.receive_plain(), step.absent));
    finish_multiply(out), tile.release();
  };

  tile.run(produce, [&](const Task& task, bool has_steps) {
    Softmax<Form, 16> softmax(pass, task, tile.row());
    Accumulators<16, Form::kD> out = {};
    if (has_steps && Holds) {
      attend(softmax, out, tile.own(0).warp_rows());
    } else if (has_steps) {
      attend(softmax, out, tile.own(0));
    }
    softmax.store(out);
  });
}

// Owns q and the output's gradient and streams k and v, or with Keys the reverse.
template <class Form, bool Keys, int Consumers, int N, int SharedBytes>
OPKIT_DEVICE void hopper_backward(const Maps<4 + Keys>& maps, const Pass<Form>& pass) {
  using T = typename Form::Element;
  using Tile = HopperPass<Form, Keys, 2, Consumers, N, SharedBytes>;
  using Other = typename Tile::Other;
  Tile tile(maps, pass);

  const auto produce = [&](int batch, auto& walk) {
    OPKIT_NO_UNROLL
    do {
      const auto step = walk.next();
      tile.template send<0, 2>(batch, step, walk.done());
    } while (!walk.done());
  };

  tile.run(produce, [&](const Task& task, bool more) {
    const SoftmaxGradient<Form, Keys, 16, Tile::kUnit> softmax(pass, task, tile.row());
    Accumulators<16, Form::kD> d_own = {}, dv = {};
    OPKIT_NO_UNROLL
    while (more) {
      const auto step = tile.receive();
      const Other first = {step.address}, second = {step.address + Other::kBytes};
      Accumulators<16, N> weights, gradient;
      start_multiply(weights, tile.own(0), first.transposed(), false);
      start_multiply(gradient, tile.own(1), second.transposed(), false);
      finish_multiply<1>(weights);
      const bool drops = step.passes_over(tile.row());
      if (!drops) softmax.weigh(weights, step, tile.statistics(step));
      finish_multiply(gradient);
      more = !step.last();
      if (!more) tile.release_own();
      if (!drops) softmax.pull_back(gradient, weights, step, tile.statistics(step));
      auto rounded = weights.template operand<T>(), pulled = gradient.template operand<T>();
      if (drops) rounded = pulled = {};
      start_multiply(d_own, pulled, tile.present(first, step.absent));
      if (Keys) start_multiply(dv, rounded, tile.present(second, step.absent)), finish_multiply(dv);
      finish_multiply(d_own), tile.release();
    }
    softmax.store(0, d_own);
    if (Keys) softmax.store(1, dv);
  });
}

}  // namespace opkit::attention
