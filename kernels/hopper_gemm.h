// Dense matmul on Hopper.
//
// A persistent grid walks M x N tiles. The copy engine brings both factors in pieces of at most
// 64 x 64, and one or two warpgroups multiply, each its own rows. The two blocks of a cluster take
// neighbouring rows and share the loads of B.
#pragma once

#include "opkit/hopper_output.h"
#include "opkit/hopper_pipeline.h"
#include "opkit/split_k.h"

namespace opkit {

// What a tensor map does not tell of a factor.
struct FactorSteps {
  int32 layer;  // 1, or 0 if one matrix serves the whole batch
  int32 plane;  // from one third to the next, along the fastest axis
  int32 once;   // no later tile reads it again
};

struct GemmWork {
  GemmShape<int32> shape;
  TileGrid grid;  // of clusters
  uint32 tiles;
  FactorSteps a, b;
};

template <class T, Scheme How, int M, int N, int K, bool AlongKA, bool AlongKB, int Cluster,
          int Buffers, int RingBytes>
class HopperGemmTile {
  static constexpr int kConsumers = M > 64 ? 2 : 1, kStrips = M / 64 / kConsumers;
  static constexpr int kWidth = lesser(N, 64), kDepth = lesser(K, 64);
  // A slab is kDepth values of k of both factors. A step has several in a row, or one of each
  // plane.
  static constexpr int kSlabs = How == kThirds ? 3 : K / kDepth;
  static constexpr int kPieces = M / 64 + N / kWidth;  // of a slab

  using A = Box<M, kDepth, AlongKA>;
  using B = Box<N, kDepth, AlongKB>;
  using Writer = TileWriter<kStrips, N, kWidth, Buffers>;
  using Sums = float[kStrips * N / 2];
  static constexpr int kSlab = A::kBytes + B::kBytes;

  Pipeline<kConsumers * Writer::kSharedBytes, RingBytes, kConsumers, Cluster, 40> pipe_;

 public:
  static constexpr int kThreads = decltype(pipe_)::kThreads;

  template <class Out>
  OPKIT_DEVICE void run(const TensorMap& a, const TensorMap& b, const Out& out,
                        const GemmWork& work) {
    if (threadIdx.x == 32) a.prefetch(), b.prefetch(), out.prefetch();
    allow_next_launch();
    pipe_.run(
        [&](int warp) {
          await_previous_launch();
          each_task(work, [&](const Task& task) { produce(a, b, work, task, warp); });
        },
        [&](int index) {
          Writer writer(pipe_.spare, index);
          each_task(work, [&](const Task& task) { consume(out, writer, task, index); });
        });
  }

 private:
  struct Task {
    int layer, top, left;
    GemmShape<int32>::Part part;
  };

  template <class Do>
  OPKIT_DEVICE static void each_task(const GemmWork& work, Do run) {
    OPKIT_NO_UNROLL
    for (uint32 i = blockIdx.x / Cluster; i < work.tiles; i += gridDim.x / Cluster) {
      const auto place = work.grid.place(i);
      const int top = (place.row * Cluster + blockIdx.x % Cluster) * M;
      run(Task{place.layer, top, place.column * N, work.shape.part(place.layer)});
    }
  }

  // Each lane looks after one piece of a step.
  OPKIT_DEVICE void produce(const TensorMap& a, const TensorMap& b, const GemmWork& work,
                            const Task& task, int warp) {
    using PieceA = Box<64, kDepth, AlongKA>;
    using PieceB = Box<kWidth, kDepth, AlongKB>;
    const int slab = threadIdx.x % 32 / kPieces, piece = threadIdx.x % 32 % kPieces;
    const bool of_a = piece < M / 64, along_k = of_a ? AlongKA : AlongKB;
    const FactorSteps steps = of_a ? work.a : work.b;
    const int plane = How == kThirds ? slab * steps.plane : 0;
    const int line = (of_a ? task.top : task.left - M) + piece * 64 + (along_k ? 0 : plane);
    const int first = task.part.first + (How != kThirds ? slab * kDepth : along_k ? plane : 0);
    const int layer = task.part.batch * steps.layer;
    OPKIT_NO_UNROLL
    for (int done = 0; done < task.part.depth; done += K) {
      const auto room = pipe_.allot(kSlabs * kSlab);
      if (room.step % 4 != warp) continue;
      const Barrier arrived = pipe_.acquire(room, true, 0);
      const uint32 to = room.address + slab * kSlab + piece * PieceA::kBytes;
      if (slab < kSlabs && of_a) {
        PieceA::load(to, a, line, first + done, layer, arrived, work.a.once);
      } else if (slab < kSlabs && (piece + room.step) % Cluster == blockIdx.x % Cluster) {
        PieceB::template load<Cluster>(to, b, line, first + done, layer, arrived, work.b.once);
      }
      __syncwarp();
    }
  }

  template <class Out>
  OPKIT_DEVICE void consume(const Out& out, Writer& writer, const Task& task, int index) {
    Sums sums = {};
    if constexpr (How == kThirds) {
      accumulate_thirds(sums, task.part.depth, index);
    } else {
      accumulate(sums, task.part.depth, index);
    }
    writer.write(out, sums, task.layer, task.top, [&](int n) { return task.left + n; });
  }

  // A step is released only once the next is queued, so the tensor cores never run dry.
  OPKIT_DEVICE void accumulate(Sums& sums, int depth, int index) {
    OPKIT_NO_UNROLL
    for (int done = 0; done < depth; done += K) {
      const uint32 step = pipe_.wait().address;
      begin_wgmma();
      OPKIT_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) multiply(sums, step, index, slab, slab);
      commit_wgmma();
      wait_wgmma<1>();
      if (done > 0) pipe_.release(1);
    }
    finish_wgmma(sums);
    pipe_.release();
  }

  OPKIT_DEVICE void accumulate_thirds(Sums& sums, int depth, int index) {
    Sums leading = {}, others = {};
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
      for (int i = 0; i < kStrips * N / 2; ++i) sums[i] += leading[i];
    }
    finish_wgmma(others);
    pipe_.release();
    OPKIT_UNROLL
    for (int i = 0; i < kStrips * N / 2; ++i) sums[i] = join_thirds(sums[i], others[i]);
  }

  // Unless Add, the product replaces the sums.
  template <bool Add = true>
  OPKIT_DEVICE static void multiply(Sums& sums, uint32 step, int index, int slab_a, int slab_b) {
    const Descriptor a = A::descriptor(step + A::offset(index * kStrips * 64, 0));
    const Descriptor b = B::descriptor(step + A::kBytes);
    OPKIT_UNROLL
    for (int i = 0; i < kStrips * kDepth / 16; ++i) {
      const int strip = i % kStrips, k = i / kStrips * 16;
      Wgmma<T, N>::template run<AlongKA, AlongKB>(
          sums + strip * N / 2, a.moved(slab_a * kSlab + A::offset(strip * 64, k)),
          b.moved(slab_b * kSlab + B::offset(0, k)), Add || k > 0);
    }
  }
};

}  // namespace opkit
