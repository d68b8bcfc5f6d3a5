// Dense times block-sparse on Hopper, for blocks of 16 to 128.
//
// What bounds this product is the traffic from L2, most of it for x. So a tile spans several block
// columns, which the host has grouped by likeness, and each slice of x is loaded once for all of
// them. A step is that slice and the pieces of W that exist beside it; a bit mask tells the
// consumers which. The two blocks of a cluster take neighbouring rows and share the loads of W.
// The grid is persistent, and follows schedule.h.
#pragma once

#include "opkit/block_sparse/schedule.h"
#include "opkit/matmul/hopper_output.h"
#include "opkit/arch/hopper_pipeline.h"

namespace opkit {

// One tile for each block of a cluster. A worker's last is followed by some with steps < 0.
struct alignas(16) Task {
  int32 first_step, steps, row, group;
};

struct SparseTables {
  const Task* groups;  // by rank, with no row
  // For each step: each piece's block of W or -1; k; and, a byte each, how many pieces it and the
  // next three steps have.
  const int32* steps;
  const int32* columns;  // the block columns of each group, padded with some past the edge
  int32 step_words;
  int32 once;         // no other tile reads a block of W
  Schedule schedule;  // its workers are clusters
};

// M x (Columns * Block) outputs, K words of k a step.
template <class T, Scheme How, int Block, int M, int Columns, int K, bool AlongKX, bool AlongKW,
          int Cluster, int Buffers, int RingBytes>
class HopperSparseTile {
  static constexpr int kConsumers = M > 64 ? 2 : 1, kStrips = M / 64 / kConsumers;
  static constexpr int kDepth = Block / kPerWord<How>;  // a block's words along k
  static constexpr int kSide = lesser(kDepth, 64);      // a piece's
  static constexpr int kPieces = K / kSide * Columns, kN = Columns * Block;
  static constexpr int kRecord = kPieces + 2;
  // Small pieces leave wgmma bound by reading x, unless x waits in registers.
  static constexpr bool kViaRegisters = Block <= 32;
  // The strips of one group of wgmma. Partial sums have 64 registers.
  static constexpr int kTogether = kPromoted<How> ? lesser(kStrips, 128 / Block) : kStrips;

  using Mma = Wgmma<T, Block, How>;
  using Partial = float[kTogether * Block / 2];
  using X = Box<M, K, AlongKX>;
  using W = Box<Block, kSide, AlongKW>;
  using Accumulators = Accumulator<How>[kStrips * kN / 2];
  using Writer = TileWriter<kStrips, kN, lesser(Block, 64), Buffers>;
  using Pipe = Pipeline<kConsumers * Writer::kSharedBytes, RingBytes, kConsumers, Cluster>;

  Pipe pipe_;
  const int lane_ = threadIdx.x % 32, rank_ = blockIdx.x % Cluster;

 public:
  static constexpr int kThreads = decltype(pipe_)::kThreads;

  template <class Out>
  OPKIT_DEVICE void run(const TensorMap& x, const TensorMap& w, const Out& out,
                        const SparseTables& tables) {
    if (threadIdx.x * 8 < tables.schedule.full.turns.value)
      prefetch_to_l2(tables.groups + threadIdx.x * 8);
    if (threadIdx.x == 32) x.prefetch(), w.prefetch(), out.prefetch();
    // Together the thread blocks draw the first slices of x and the steps into L2, while each still
    // works out its first task.
    if (threadIdx.x == 64) {
      const uint32 rows = tables.schedule.first_rows() * Cluster;
      X::prefetch(x, blockIdx.x % rows * M, blockIdx.x / rows * K, 0);
    }
    const int64 line = int64(threadIdx.x) * gridDim.x + blockIdx.x;
    if (line * 32 < tables.step_words) prefetch_to_l2(tables.steps + line * 32);
    Tasks tasks(tables);
    pipe_.run([&](int warp) { produce(x, w, tasks, tables, warp); },
              [&](int index) { consume(out, tasks, tables, index); });
  }

 private:
  // Reads eight tasks ahead. The lanes hold one word each: the compiler would move a value that
  // they all share to a uniform register at once, and so wait for the read.
  struct Tasks {
    int32 taken = 0, word;

    OPKIT_DEVICE Tasks(const SparseTables& tables) { read(tables); }

    OPKIT_DEVICE void read(const SparseTables& tables) {
      const auto tile = tables.schedule.tile(blockIdx.x / Cluster, taken + threadIdx.x % 32 / 4);
      const int field = threadIdx.x % 4;
      word = field == 2 ? tile.row : -(field == 1);
      if (field != 2 && tile.rank >= 0) word = (&tables.groups[tile.rank].first_step)[field];
    }

    OPKIT_DEVICE Task take(const SparseTables& tables) {
      const auto field = [&](int i) { return __shfl_sync(~0u, word, taken % 8 * 4 + i); };
      const Task task = {field(0), field(1), field(2), field(3)};
      if (++taken % 8 == 0) read(tables);
      return task;
    }
  };

  template <class Out>
  OPKIT_DEVICE void consume(const Out& out, Tasks tasks, const SparseTables& tables, int index) {
    Writer writer(pipe_.spare, index);
    for (Task task; (task = tasks.take(tables)).steps >= 0;) {
      const int column = lane_ < Columns ? tables.columns[task.group * Columns + lane_] : 0;
      Accumulators acc = {};
      Partial partial = {};
      OPKIT_NO_UNROLL
      for (int i = task.steps; i > 0; --i) multiply(acc, partial, index);
      writer.write(out, acc, 0, top(task) + index * kStrips * 64,
                   [&](int n) { return __shfl_sync(~0u, column, n / Block) * Block + n % Block; });
    }
  }

  OPKIT_DEVICE int top(const Task& task) const { return (task.row * Cluster + rank_) * M; }

  // What a producer warp needs of four steps: the sizes of all, and the `own`-th in full.
  struct Batch {
    int weight, rest;  // the rest is k in even lanes, and the counts in odd ones
  };

  OPKIT_DEVICE Batch read(const int32* steps, int first, int own) const {
    const int32* const records = steps + int64(first) * kRecord;
    const int32* const record = records + own * kRecord;
    return {lane_ < kPieces ? record[lane_] : -1, (lane_ % 2 ? records + 1 : record)[kPieces]};
  }

  // Each batch is read while the one before it is worked on.
  OPKIT_DEVICE void produce(const TensorMap& x, const TensorMap& w, Tasks tasks,
                            const SparseTables& tables, int warp) {
    const int32* const steps = tables.steps;
    Task task = tasks.take(tables);
    Batch ahead = read(steps, task.first_step, warp);
    for (Task next; task.steps >= 0; task = next) {
      next = tasks.take(tables);
      const int own = (warp - pipe_.step()) & 3, next_own = (own - task.steps) & 3;
      if (task.steps == 0) ahead = read(steps, next.first_step, next_own);
      for (int done = 0; done < task.steps; done += 4) {
        const Batch batch = ahead;
        const int k = __shfl_sync(~0u, batch.rest, 0), counts = __shfl_sync(~0u, batch.rest, 1);
        const int left = task.steps - done;
        ahead = read(steps, left > 4 ? task.first_step + done + 4 : next.first_step,
                     left > 4 ? own : next_own);
        typename Pipe::Room room;
        OPKIT_UNROLL
        for (int i = 0; i < 4 && i < left; ++i) {
          const auto its = pipe_.allot(X::kBytes + (counts >> 8 * i & 255) * W::kBytes);
          if (i == own) room = its;
        }
        if (own >= left) continue;

        const uint32 mask = __ballot_sync(~0u, batch.weight >= 0);
        const int place = __popc(mask & ((1u << lane_) - 1));
        const uint32 to = room.address + X::kBytes + place * W::kBytes;
        const int depth = uint32(k + lane_ / Columns * kSide) % kDepth;
        const Barrier arrived = pipe_.acquire(room, true, mask);
        if (lane_ == 0) X::load(room.address, x, top(task), k, 0, arrived);
        if (batch.weight >= 0 && uint32(place + warp) % Cluster == rank_) {
          W::template load<Cluster>(to, w, 0, depth, batch.weight, arrived, tables.once);
        }
      }
    }
  }

  OPKIT_DEVICE void multiply(Accumulators& acc, Partial& partial, int index) {
    const auto step = pipe_.wait();
    const uint32 own = step.address + X::offset(index * kStrips * 64, 0);
    Fragment held[kStrips][K / 16];
    OPKIT_UNROLL
    for (int i = 0; kViaRegisters && i < kStrips * K / 16; ++i) {
      const int strip = i % kStrips, k = i / kStrips;
      const uint32 corner =
          own + X::offset(threadIdx.x / 32 % 4 * 16, 0) + X::offset(strip * 64, k * 16);
      held[strip][k] = load_fragment<AlongKX>(X::fragment_row(corner));
    }
    const Descriptor x = X::descriptor(own);
    Descriptor w = W::descriptor(step.address + X::kBytes);
    OPKIT_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      if (!(step.note >> piece & 1)) continue;
      // Starts the piece's product with kTogether strips, whose accumulators are `apart`.
      const auto start = [&](Accumulator<How>* first, int apart, int first_strip) {
        begin_wgmma();
        OPKIT_UNROLL
        for (int i = 0; i < kTogether * kSide / 16; ++i) {
          const int strip = first_strip + i % kTogether, depth = i / kTogether * 16;
          const int k = piece / Columns * kSide + depth;
          const bool add = !kPromoted<How> || depth > 0;
          auto* const to = first + i % kTogether * apart;
          const Descriptor from_w = w.moved(W::offset(0, depth));
          if constexpr (kViaRegisters) {
            Mma::template run<true, AlongKW>(to, held[strip][k / 16], from_w, add);
          } else {
            Mma::template run<AlongKX, AlongKW>(to, x.moved(X::offset(strip * 64, k)), from_w, add);
          }
        }
        commit_wgmma();
      };
      auto* const column = acc + piece % Columns * Block / 2;
      if constexpr (kPromoted<How>) {
        // While this warpgroup adds, the other has the tensor cores.
        OPKIT_UNROLL
        for (int strip = 0; strip < kStrips; strip += kTogether) {
          start(partial, Block / 2, strip);
          finish_wgmma(partial);
          OPKIT_UNROLL
          for (int i = 0; i < kTogether * Block / 2; ++i) {
            column[(strip + i / (Block / 2)) * kN / 2 + i % (Block / 2)] += partial[i];
          }
        }
      } else {
        start(column, kN / 2, 0);
      }
      w = w.moved(W::kBytes);
    }
    if constexpr (!kPromoted<How>) finish_wgmma(acc);
    pipe_.release();
  }
};

}  // namespace opkit
