// What attention's kernels are given, and how they share out the work.
//
// In a pass, a thread block owns some lines of one side and streams the other side past them. It
// owns queries for the output and for dq, and keys for dk and dv. So each result has one writer.
#pragma once

#include "opkit/dtypes.h"
#include "opkit/scheduler.h"

namespace opkit::attention {

// All that a binary is specific to. `Id` is the type of segment ids, or bool if there are none.
template <class T, int D, int QueryBlock, int KeyBlock, bool Masked, class SegmentId>
struct Form {
  using Element = T;
  using Id = SegmentId;
  static constexpr int kD = D, kQueryBlock = QueryBlock, kKeyBlock = KeyBlock;
  static constexpr bool kMasked = Masked, kSegmented = !kSame<Id, bool>;
};

template <class T>
struct Rows {
  T* data;
  int64 batch_stride, head_stride, stride;

  OPKIT_DEVICE T* at(int batch, int head, int line) const {
    return data + batch * batch_stride + head * head_stride + line * stride;
  }
};

// The segment ids of some lines, padding aside. Unless `mixed`, they all have the same one.
struct alignas(16) IdRange {
  // One is stored for every kLines, and one for each span of kInSpan of those.
  static constexpr int kLines = 16, kInSpan = 32, kSpan = kLines * kInSpan;
  static constexpr int32 kMost = 0x7fffffff;

  int32 least = kMost, most = -1, mixed = 0;

  OPKIT_DEVICE void include(IdRange other) {
    least = lesser(least, other.least), most = greater(most, other.most);
    mixed |= other.mixed | (least != most);
  }
  OPKIT_DEVICE bool overlaps(IdRange other) const {
    return greater(least, other.least) <= lesser(most, other.most);
  }
};

// The queries or the keys.
template <class Id>
struct Side {
  int32 length, spans;
  int64 mask_stride, id_stride;
  const Id* ids;
  IdRange *ranges, *span_ranges;

  OPKIT_DEVICE IdRange span(int batch, int i) const { return span_ranges[batch * spans + i]; }
  OPKIT_DEVICE Id id(int batch, int line) const {
    return ids[batch * id_stride + lesser(line, length - 1)];
  }

  template <int Lines>
  OPKIT_DEVICE IdRange range(int batch, int first) const {
    IdRange all;
    const int at = batch * spans * IdRange::kInSpan + uint32(first) / IdRange::kLines;
    OPKIT_UNROLL
    for (int i = 0; i < Lines / IdRange::kLines; ++i) all.include(ranges[at + i]);
    return all;
  }
};

// Own line i meets other line j if low <= j - i <= high, the mask has their block, and their ids
// are equal and not negative.
template <class Id>
struct Pattern {
  Side<Id> own, other;
  int32 low, high;
  const uint8* mask;
  int64 mask_batch_stride, mask_head_stride;
};

// A tile's rows start at `top`, and hold the lines `first` to `last`. It streams once for each of
// `heads` query heads from `head` on. `layer` is its share of the keys, or of a gradient's columns.
struct Task {
  int batch, own_head, head, heads, top, first, last, layer;
};

template <class Form>
struct Pass {
  using T = typename Form::Element;

  Pattern<typename Form::Id> pattern;
  TileGrid grid;  // its rows are the batch and the own heads, and its columns their tiles
  Divisor<int32> own_heads, group;
  Divisor<int32> packed;  // query heads that take turns in the rows of a tile
  int32 tasks, tiles, splits, heads;
  float scale;
  Rows<const T> own[2], other[2];
  Rows<T> results[2];
  float* statistics;  // forward: the log-sum-exp, or null. Backward: see prepare.h.
  int64 statistics_pitch, statistics_plane;
  void* scratch;  // partial results, or the count of tasks that are taken

  // Under a causal mask, the last queries and the first keys have most to do, and so come first.
  // The grid is walked backwards, since a short band of heads at the end would balance badly.
  template <bool Keys, int M>
  OPKIT_DEVICE Task task(int index) const {
    const auto place = grid.place(tasks - 1 - index);
    const int own_head = own_heads.remainder(place.row);
    const int top = (Keys ? tiles - 1 - place.column : place.column) * M;
    return {own_heads.quotient(place.row),
            own_head,
            own_head * (Keys ? group.value : packed.value),
            Keys ? group.value : 1,
            top,
            packed.quotient(top),
            lesser(packed.quotient(top + M - 1), pattern.own.length - 1),
            place.layer};
  }

  OPKIT_DEVICE int rows(const Task& task) const {
    return packed.value * pattern.own.length - task.top;
  }
  OPKIT_DEVICE int line(const Task& task, int row) const { return packed.quotient(task.top + row); }
  OPKIT_DEVICE int head(const Task& task, int row) const {
    return task.own_head * packed.value + packed.remainder(task.top + row);
  }
  template <class Value>
  OPKIT_DEVICE Value* row_in(const Rows<Value>& array, const Task& task, int row) const {
    return array.at(task.batch, head(task, row), line(task, row));
  }
  // Of a query, among those of all heads and the whole batch.
  OPKIT_DEVICE int64 position(int batch, int head, int line) const {
    return (batch * heads + head) * statistics_pitch + line;
  }
  OPKIT_DEVICE int64 position(const Task& task, int row) const {
    return position(task.batch, head(task, row), line(task, row));
  }
};

}  // namespace opkit::attention
