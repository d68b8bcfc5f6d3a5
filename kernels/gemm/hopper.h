// Matmul on Hopper.
//
// A persistent grid walks its scheduler's tiles. TMA brings the operands in pieces of LinesA and
// LinesB lines, and one or two warpgroups multiply, each its own rows. The two thread blocks of a
// cluster take neighbouring rows and share the loads of B. grouped/hopper.h adds other operands and
// outputs.
#pragma once

#include "opkit/matmul/hopper_output.h"
#include "opkit/arch/hopper_pipeline.h"
#include "opkit/matmul/repack.h"
#include "opkit/matmul/split_k.h"

namespace opkit {

// What a tensor map does not tell of an operand.
struct OperandSteps {
  int32 layer;  // 1, or 0 if one matrix serves the whole batch
  int32 plane;  // from one third to the next, along the fastest axis
  int32 once;   // no later tile reads it again
};

template <class Scheduler>
struct GemmWork {
  Scheduler scheduler;
  OperandSteps a, b;
};

struct BoxPlace {
  int line, k, layer;
};

// Where a piece of an operand is in its tensor map.
OPKIT_DEVICE BoxPlace place_in(const TensorMap&, BoxPlace at, const TileTask<int32>&) { return at; }

// Brings the M lines of an A that has no tensor map.
template <class Operand, int M>
struct Gatherer {
  static constexpr bool kUsed = false;

  OPKIT_DEVICE Gatherer(const Operand&, const TileTask<int32>&) {}
};

template <class Out, int Strips, int N, int Buffers, bool Ragged>
struct TaskWriter : TileWriter<Strips, N, chunk_width(N), Buffers, Ragged> {
  using TileWriter<Strips, N, chunk_width(N), Buffers, Ragged>::TileWriter;

  template <class Acc>
  OPKIT_DEVICE void write_task(const Out& out, Acc* acc, const TileTask<int32>& task, int top) {
    this->write(out, acc, task.layer, top, [&](int n) { return task.left + n; }, task.bottom);
  }
};

template <class T, Scheme How, int M, int N, int K, bool AlongKA, bool AlongKB, int Cluster,
          int Buffers, int RingBytes, int LinesA, int LinesB, int ProducerRegisters = 40>
class HopperGemmTile {
  static constexpr int kConsumers = M > 64 ? 2 : 1, kStrips = M / 64 / kConsumers;
  static constexpr int kWidth = chunk_width(N), kDepth = lesser(K, 64);
  // A slab is kDepth values of k of both operands. A step has several in a row, or one a plane.
  static constexpr int kSlabs = How == kThirds ? 3 : K / kDepth;
  static constexpr int kPiecesA = M / LinesA, kPieces = kPiecesA + N / LinesB;  // of a slab

  using A = Box<M, kDepth, AlongKA>;
  using B = Box<N, kDepth, AlongKB>;
  using Accumulators = Accumulator<How>[kStrips * N / 2];
  static constexpr int kSlab = A::kBytes + B::kBytes;
  static constexpr int kSpare = kConsumers * TileWriter<kStrips, N, kWidth, Buffers>::kSharedBytes;

  Pipeline<kSpare, RingBytes, kConsumers, Cluster, ProducerRegisters> pipe_;

 public:
  static constexpr int kThreads = decltype(pipe_)::kThreads;

  template <class OperandA, class MapB, class Out, class Scheduler>
  OPKIT_DEVICE void run(const OperandA& a, const MapB& b, const Out& out,
                        const GemmWork<Scheduler>& work) {
    if (threadIdx.x == 32) {
      if constexpr (!Gatherer<OperandA, M>::kUsed) a.prefetch();
      b.prefetch(), out.prefetch();
    }
    allow_next_launch();
    pipe_.run(
        [&](int warp) {
          await_previous_launch();
          for_each_task<M, N, Cluster>(work.scheduler, [&](const TileTask<int32>& task) {
            produce(a, b, work, task, warp);
          });
        },
        [&](int index) {
          TaskWriter<Out, kStrips, N, Buffers, Scheduler::kRagged> writer(pipe_.spare, index);
          for_each_task<M, N, Cluster>(work.scheduler, [&](const TileTask<int32>& task) {
            consume<Scheduler::kRagged>(out, writer, task, index);
          });
        });
  }

 private:
  // Each lane looks after one piece of a step.
  template <class OperandA, class MapB, class Work>
  OPKIT_DEVICE void produce(const OperandA& a, const MapB& b, const Work& work,
                            const TileTask<int32>& task, int warp) {
    using PieceA = Box<LinesA, kDepth, AlongKA>;
    using PieceB = Box<LinesB, kDepth, AlongKB>;
    const int slab = threadIdx.x % 32 / kPieces, piece = threadIdx.x % 32 % kPieces;
    const bool of_a = piece < kPiecesA, along_k = of_a ? AlongKA : AlongKB;
    const OperandSteps steps = of_a ? work.a : work.b;
    const int plane = How == kThirds ? slab * steps.plane : 0;
    const int within = of_a ? piece * LinesA : M + (piece - kPiecesA) * LinesB;  // the slab's lines
    const int line = (of_a ? task.top : task.left - M) + within + (along_k ? 0 : plane);
    const int first = task.first + (How != kThirds ? slab * kDepth : along_k ? plane : 0);
    const int layer = task.batch * steps.layer;
    const Gatherer<OperandA, M> gatherer(a, task);
    constexpr bool kGathers = Gatherer<OperandA, M>::kUsed;
    OPKIT_NO_UNROLL
    for (int done = 0; done < task.depth; done += K) {
      const auto room = pipe_.allot(kSlabs * kSlab);
      if (room.step % 4 != warp) continue;
      const Barrier arrived = pipe_.acquire(room, !kGathers, 0);
      const uint32 to = room.address + slab * kSlab + within * 2 * kDepth;
      if (slab < kSlabs && of_a) {
        if constexpr (!kGathers) {
          const BoxPlace at = place_in(a, {line, first + done, layer}, task);
          PieceA::load(to, a, at.line, at.k, at.layer, arrived, work.a.once);
        }
      } else if (slab < kSlabs) {
        const BoxPlace at = place_in(b, {line, first + done, layer}, task);
        if (Cluster > 1 && !task.shares_b) {
          PieceB::load(to, b, at.line, at.k, at.layer, arrived);
        } else if ((piece + room.step) % Cluster == blockIdx.x % Cluster) {
          PieceB::template load<Cluster>(to, b, at.line, at.k, at.layer, arrived, work.b.once);
        }
      }
      __syncwarp();
      if constexpr (kGathers) {
        // While this warp waits, the other three start the next steps.
        OPKIT_UNROLL
        for (int i = 0; i < kSlabs; ++i) {
          gatherer.start(room.address - pipe_.spare + i * kSlab, done + i * kDepth);
        }
        commit_copies(), wait_copies<0>(), fence_for_stores(), __syncwarp();
        pipe_.announce(room, kSlabs * B::kBytes);
      }
    }
  }

  template <bool Ragged, class Out, class Writer>
  OPKIT_DEVICE void consume(const Out& out, Writer& writer, const TileTask<int32>& task,
                            int index) {
    const int top = task.top + index * kStrips * 64;
    if (Ragged && top >= task.bottom) {
      // With no rows of its own, a warpgroup leaves the tensor cores to the other.
      OPKIT_NO_UNROLL
      for (int done = 0; done < task.depth; done += K) pipe_.wait(), pipe_.release();
      return;
    }
    Accumulators acc = {};
    if constexpr (How == kThirds) {
      accumulate_thirds(acc, task.depth, index);
    } else if constexpr (kPromoted<How>) {
      accumulate_promoted(acc, task.depth, index);
    } else {
      accumulate<Ragged>(acc, task.depth, index);
    }
    writer.write_task(out, acc, task, top);
  }

  // A step is released only once the next is queued, so the tensor cores never run dry.
  template <bool MayBeEmpty>
  OPKIT_DEVICE void accumulate(Accumulators& acc, int depth, int index) {
    OPKIT_NO_UNROLL
    for (int done = 0; done < depth; done += K) {
      const uint32 step = pipe_.wait().address;
      begin_wgmma();
      OPKIT_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) multiply(acc, step, index, slab, slab);
      commit_wgmma();
      wait_wgmma<1>();
      if (done > 0) pipe_.release(1);
    }
    finish_wgmma(acc);
    if (!MayBeEmpty || depth > 0) pipe_.release();
  }

  OPKIT_DEVICE void accumulate_thirds(Accumulators& acc, int depth, int index) {
    Accumulators leading = {}, others = {};
    OPKIT_NO_UNROLL
    for (int done = 0; done < depth; done += K) {
      const uint32 step = pipe_.wait().address;
      begin_wgmma();
      multiply<false>(leading, step, index, 0, 0);
      commit_wgmma();
      OPKIT_UNROLL
      for (int i = 1; i < 7; ++i) {
        if (i / 3 + i % 3 < 3) multiply(others, step, index, i / 3, i % 3);
      }
      commit_wgmma();
      finish_wgmma<1>(leading);
      if (done > 0) pipe_.release(1);
      OPKIT_UNROLL
      for (int i = 0; i < kStrips * N / 2; ++i) acc[i] += leading[i];
    }
    finish_wgmma(others);
    pipe_.release();
    OPKIT_UNROLL
    for (int i = 0; i < kStrips * N / 2; ++i) acc[i] = join_thirds(acc[i], others[i]);
  }

  // A part is one slab of one strip, over all columns or half of them. Its partial sums are added
  // to `acc` while the tensor cores work on the other warpgroup's part; and if registers hold two
  // sets of partial sums, also on this one's next. None runs on into the next step, since ptxas
  // would then serialise them all.
  static constexpr int kHalves = N > 128 ? 2 : 1, kPartWidth = N / kHalves;
  static constexpr int kParts = kSlabs * kStrips * kHalves;
  static constexpr int kSets = kParts > 1 && kStrips* N / 2 + kPartWidth <= 192 ? 2 : 1;
  using Partial = float[kPartWidth / 2];

  OPKIT_DEVICE void accumulate_promoted(Accumulators& acc, int depth, int index) {
    Partial partial[kSets] = {};
    OPKIT_NO_UNROLL
    for (int done = 0; done < depth; done += K) {
      const uint32 step = pipe_.wait().address;
      if (kSets == 2) multiply_part(partial[0], step, index, 0);
      OPKIT_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int ahead = part + kSets - 1;
        if (ahead < kParts) multiply_part(partial[ahead % kSets], step, index, ahead);
        Partial& sums = partial[part % kSets];
        if (part < kParts - 1) {
          finish_wgmma<kSets - 1>(sums);
        } else {
          finish_wgmma(sums), pipe_.release();
        }
        float* const to = acc + part % (kStrips * kHalves) * kPartWidth / 2;
        OPKIT_UNROLL
        for (int i = 0; i < kPartWidth / 2; ++i) to[i] += sums[i];
      }
    }
  }

  OPKIT_DEVICE static void multiply_part(Partial& partial, uint32 step, int index, int part) {
    const int slab = part / (kStrips * kHalves), strip = part / kHalves % kStrips;
    const Descriptor a = A::descriptor(step + A::offset(index * kStrips * 64, 0));
    const Descriptor b = B::descriptor(step + A::kBytes);
    OPKIT_UNROLL
    for (float& value : partial) pin(value);  // the additions that read them come first
    begin_wgmma();
    OPKIT_UNROLL
    for (int k = 0; k < kDepth; k += 16) {
      Wgmma<T, kPartWidth, How>::template run<true, true>(
          partial, a.moved(slab * kSlab + A::offset(strip * 64, k)),
          b.moved(slab * kSlab + B::offset(part % kHalves * kPartWidth, k)), k > 0);
    }
    commit_wgmma();
  }

  // Unless Add, the product replaces the accumulators.
  template <bool Add = true>
  OPKIT_DEVICE static void multiply(Accumulators& acc, uint32 step, int index, int slab_a,
                                    int slab_b) {
    const Descriptor a = A::descriptor(step + A::offset(index * kStrips * 64, 0));
    const Descriptor b = B::descriptor(step + A::kBytes);
    OPKIT_UNROLL
    for (int i = 0; i < kStrips * kDepth / 16; ++i) {
      const int strip = i % kStrips, k = i / kStrips * 16;
      Wgmma<T, N, How>::template run<AlongKA, AlongKB>(
          acc + strip * N / 2, a.moved(slab_a * kSlab + A::offset(strip * 64, k)),
          b.moved(slab_b * kSlab + B::offset(0, k)), Add || k > 0);
    }
  }
};

}  // namespace opkit
