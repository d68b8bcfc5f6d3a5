// Which lines of the other side a tile meets, found on the device as the tile goes.
//
// The other side is cut into units: a block of the mask, or a step of N lines if that is less. Each
// lane of a wave judges one unit, and those that the tile needs are gathered into full steps. So
// there are no lists to build. Only a step that a condition cuts pays for hiding single scores.
#pragma once

#include "opkit/attention/pass.h"
#include "opkit/tensor_cores.h"

namespace opkit::attention {

// A unit's word has its number above these flags. Bit b is set if the tile's b-th block of own
// lines does not meet the unit at all.
enum : uint32 { kCut = 16, kMixed = 32, kUnitShift = 6 };

template <class Form, bool Keys, int M, int N>
class Walk {
  using Id = typename Form::Id;
  static constexpr int kOwnBlock = Keys ? Form::kKeyBlock : Form::kQueryBlock;
  static constexpr int kOtherBlock = Keys ? Form::kQueryBlock : Form::kKeyBlock;

 public:
  static constexpr int kUnit = lesser(kOtherBlock, N), kParts = N / kUnit;
  static constexpr int kBlockRows = lesser(kOwnBlock, M), kBlocks = M / kBlockRows;
  static_assert(kBlocks <= 4);
  // A wave whose block a whole step lacks drops its results, so no single scores need hiding.
  static constexpr bool kPassesOver = Keys && kParts == 1 && kBlocks > 1;

  // Lane l has the word of part l % kParts. A part that the last step lacks lies past the end.
  struct Step {
    uint32 word, flags;
    int head;

    OPKIT_DEVICE uint32 word_of(int part) const {
      return kParts > 1 ? __shfl_sync(~0u, word, part) : word;
    }
    OPKIT_DEVICE bool passes_over(int row) const {
      return kPassesOver && flags >> row / kBlockRows & 1;
    }
    OPKIT_DEVICE static int start(uint32 word) { return (word >> kUnitShift) * kUnit; }

    // Sets the scores that a condition rules out to `value`. They start at the tile's `row`.
    template <int Rows>
    OPKIT_DEVICE void hide(Accumulators<Rows, N>& scores, float value, const Pass<Form>& pass,
                           const Task& task, int row) const {
      static_assert(Rows <= kBlockRows);
      using Scores = Accumulators<Rows, N>;
      const Pattern<Id>& pattern = pass.pattern;
      int lines[Scores::kSlots], starts[kParts];
      // For each part and row, the columns that are kept: `count` of them from `least` on.
      uint32 least[kParts][Scores::kSlots], count[kParts][Scores::kSlots];
      OPKIT_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const uint32 its = word_of(part);
        const bool absent = kBlocks > 1 && its >> row / kBlockRows & 1;
        starts[part] = start(its) - part * kUnit;
        OPKIT_UNROLL
        for (int i = 0; i < Scores::kSlots; ++i) {
          const int first = (lines[i] = pass.line(task, row + Scores::row(i))) + pattern.low;
          const int past = lesser(lines[i] + pattern.high + 1, pattern.other.length);
          least[part][i] = first - starts[part],
          count[part][i] = absent || past < first ? 0 : past - first;
        }
      }
      scores.map([&](float score, Place at) {
        const int part = Scores::left(at.index) / kUnit;
        return at.column - least[part][at.slot] < count[part][at.slot] ? score : value;
      });
      if constexpr (Form::kSegmented) {
        if (!(flags & kMixed)) return;
        Id ids[Scores::kSlots];
        OPKIT_UNROLL
        for (int i = 0; i < Scores::kSlots; ++i) ids[i] = pattern.own.id(task.batch, lines[i]);
        scores.map([&](float score, Place at) {
          const Id id =
              pattern.other.id(task.batch, starts[Scores::left(at.index) / kUnit] + at.column);
          return (id >= Id(0)) & (id == ids[at.slot]) ? score : value;
        });
      }
    }
  };

  // All lanes of a wave walk together.
  OPKIT_DEVICE Walk(const Pass<Form>& pass, const Task& task, int splits = 1)
      : pattern_(pass.pattern), task_(task), head_(task.head) {
    const int past = lesser(task.last + pattern_.high + 1, pattern_.other.length);
    begin_ = uint32(greater(task.first + pattern_.low, 0)) / kUnit;
    end_ = (past + kUnit - 1) / kUnit;
    if constexpr (Form::kSegmented) narrow();
    if (splits > 1) {
      const int share =
          (greater(end_ - begin_, 0) + splits * kParts - 1) / (splits * kParts) * kParts;
      begin_ += task.layer * share, end_ = lesser(end_, begin_ + share);
    }
    next_ = begin_;
    seek();
  }

  OPKIT_DEVICE bool done() const { return !waiting_; }

  OPKIT_DEVICE Step next() {
    Step step = {uint32(pattern_.other.length + kUnit - 1) / kUnit << kUnitShift, 0, head_};
    int part = 0;
    OPKIT_NO_UNROLL
    do {
      const uint32 word = __shfl_sync(~0u, word_, lowest(waiting_));
      if (threadIdx.x % kParts == part) step.word = word;
      step.flags |= word & (kCut | kMixed | kPassesOver * kNoBlock);
      waiting_ &= waiting_ - 1;
      seek();
    } while (++part < kParts && waiting_ && head_ == step.head);
    if (part < kParts) step.flags |= kCut;
    return step;
  }

 private:
  static constexpr uint32 kNoBlock = (1 << kBlocks) - 1;
  using Lanes = decltype(__ballot_sync(~0u, true));

  OPKIT_DEVICE static int lowest(Lanes lanes) {
    return (kWaveSize > 32 ? __ffsll(int64(lanes)) : __ffs(int32(lanes))) - 1;
  }
  OPKIT_DEVICE static int highest(Lanes lanes) {
    return kWaveSize > 32 ? 63 - __clzll(int64(lanes)) : 31 - __clz(int32(lanes));
  }

  // Leaves out the spans before and after those that may share an id with the tile's. Judging each
  // unit of the other documents would take as long as a short one's products.
  OPKIT_DEVICE void narrow() {
    constexpr int kUnits = IdRange::kSpan / kUnit;
    const IdRange ours = pattern_.own.span(task_.batch, uint32(task_.first) / IdRange::kSpan);
    int first = end_, past = 0;
    OPKIT_NO_UNROLL
    for (int at = uint32(begin_) / kUnits; at * kUnits < end_; at += kWaveSize) {
      const int span = at + threadIdx.x % kWaveSize;
      const Lanes met = __ballot_sync(
          ~0u, span * kUnits < end_ && ours.overlaps(pattern_.other.span(task_.batch, span)));
      if (!met) continue;
      first = lesser(first, (at + lowest(met)) * kUnits);
      past = (at + highest(met) + 1) * kUnits;
    }
    begin_ = greater(begin_, first), end_ = lesser(end_, past);
  }

  // Judges units until the tile needs one, or there are no more.
  OPKIT_DEVICE void seek() {
    OPKIT_NO_UNROLL
    while (!waiting_) {
      if (next_ >= end_) {
        if (!Keys || ++head_ == task_.head + task_.heads) return;
        next_ = begin_;
      }
      const int unit = next_ + threadIdx.x % kWaveSize;
      word_ = unit < end_ ? judge(unit) : kNoBlock;
      waiting_ = __ballot_sync(~0u, (word_ & kNoBlock) != kNoBlock);
      next_ += kWaveSize;
    }
  }

  OPKIT_DEVICE uint32 judge(int unit) const {
    const auto &own = pattern_.own, &other = pattern_.other;
    const int start = unit * kUnit, last = start + kUnit - 1;
    uint32 word = uint32(unit) << kUnitShift | (last >= other.length ? kCut : 0);
    IdRange theirs;
    if constexpr (Form::kSegmented) theirs = other.template range<kUnit>(task_.batch, start);
    OPKIT_NO_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const int top = task_.first + block * kBlockRows;
      const int bottom = lesser(top + kBlockRows - 1, task_.last);
      bool meets = top <= bottom && start <= bottom + pattern_.high &&
                   lesser(last, other.length - 1) >= top + pattern_.low;
      if (Form::kMasked && meets) {
        const int64 plane =
            task_.batch * pattern_.mask_batch_stride + head_ * pattern_.mask_head_stride;
        meets = pattern_.mask[plane + uint32(top) / kOwnBlock * own.mask_stride +
                              uint32(start) / kOtherBlock * other.mask_stride];
      }
      if (Form::kSegmented && meets) {
        const IdRange ours = own.template range<kBlockRows>(task_.batch, top);
        meets = ours.overlaps(theirs);
        if (meets && ours.mixed | theirs.mixed) word |= kCut | kMixed;
      }
      if (!meets) word |= !kPassesOver * kCut | 1 << block;
      if (start < bottom + pattern_.low || last > top + pattern_.high) word |= kCut;
    }
    return word;
  }

  const Pattern<Id>& pattern_;
  const Task task_;
  int head_, begin_, end_, next_;
  uint32 word_ = 0;
  Lanes waiting_ = 0;  // the lanes whose units are still to come
};

}  // namespace opkit::attention
