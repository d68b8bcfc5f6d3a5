// How tasks and steps reach the consumers of Hopper's attention kernels.
//
// Thread blocks are persistent, and draw tasks from a counter, since a sparse task's cost is not
// known. One or two consumers own 64 lines each, which stay in shared memory beside the ring. The
// four producer warps all walk the pattern, and take turns to load a step.
#pragma once

#include "opkit/attention/softmax.h"
#include "opkit/hopper.h"

namespace opkit::attention {

// Of the other side's two operands, of the own ones, and of the statistics.
template <int Count>
struct Maps {
  TensorMap at[Count];
};

template <class Form, bool Keys, int Owned, int Consumers, int N, int SharedBytes>
class HopperPass {
 public:
  using T = typename Form::Element;
  using Walker = Walk<Form, Keys, 64 * Consumers, N>;
  using Step = typename Walker::Step;
  using Own = SwizzledTile<T, 64, Form::kD>;
  using Other = SwizzledTile<T, N, Form::kD>;
  using OwnMaps = Maps<2 + Owned + Keys>;
  static constexpr int kUnit = Walker::kUnit, kParts = Walker::kParts;

  // A step as a consumer gets it. `absent` has a bit for each part that none of its lines meets.
  struct Arrival : Step {
    uint32 address, absent;

    OPKIT_DEVICE bool last() const { return this->flags & kLast; }
  };

  OPKIT_DEVICE HopperPass(const OwnMaps& maps, const Pass<Form>& pass) : maps_(maps), pass_(pass) {}

  // Calls `produce(batch, walk)` in the producers for each task with steps, and
  // `consume(task, has steps)` in the consumers for every task.
  template <class Produce, class Consume>
  OPKIT_DEVICE void run(Produce produce, Consume consume) {
    if (threadIdx.x == 0)
      barrier(kOwnFree).init(4 * Consumers), barrier(0).init(4), barrier(1).init(4);
    if (threadIdx.x == 32) {
      OPKIT_UNROLL
      for (const TensorMap& map : maps_.at) map.prefetch();
    }
    if (kSkips && threadIdx.x < kZeroBytes / 16) {
      store_vector(pointer<uint32>(pipe_.spare + kOwnBytes) + 4 * threadIdx.x, Vector<uint32, 4>{});
      fence_for_stores();
    }
    allow_next_launch();
    pipe_.run(
        [&](int warp) {
          if constexpr (Consumers == 1) set_registers<kProducerRegisters, false>();
          if (kIsPrepared) await_previous_launch();
          index_ = warp, hand_out(produce);
        },
        [&](int consumer) {
          if constexpr (Consumers == 1) set_registers<256 - kProducerRegisters, true>();
          if (kIsPrepared) await_previous_launch();
          index_ = consumer;
          OPKIT_NO_UNROLL
          for (uint32 note; (note = pipe_.wait().note) != kEnd;) {
            pipe_.release();
            if (note % 2 == 0) release_own();
            consume(pass_.template task<Keys, 64 * Consumers>(note / 2), note % 2);
            // Or ptxas takes the whole loop for divergent, and uses no uniform registers in it.
            __syncwarp();
          }
        });
  }

  // For the producers. Loads Count of the other side's operands, from First on.
  template <int First, int Count>
  OPKIT_DEVICE void send(int batch, const Step& step, bool last) {
    const auto room = pipe_.allot(Count * Other::kBytes + Keys * 8 * N);
    if (room.step % 4 != index_) return;
    const int lane = threadIdx.x % 32, part = lane % kParts, chunk = lane / kParts;
    const Barrier arrived = pipe_.acquire(room, false, 0);
    // The lane that announces writes them, since racecheck misses an order that runs through two.
    OPKIT_UNROLL
    for (int i = 0; First == 0 && step.flags & kCut && i < kParts; ++i) {
      const uint32 its = step.word_of(i);
      if (lane == 0) word(room.step)[i] = its;
    }
    pipe_.announce(room, room.bytes, step.flags | last * kLast);
    const int start = Step::start(step.word),
              head = Keys ? step.head : pass_.group.quotient(step.head);
    const uint32 to = room.address + Other::Layout::offset(part * kUnit, 64 * chunk);
    OPKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (chunk >= Form::kD / 64) break;
      load_box(to + i * Other::kBytes, maps_.at[First + i], 64 * chunk, start, head, batch,
               arrived);
    }
    if constexpr (Keys) {
      const uint32 planes = room.address + 2 * Other::kBytes + 8 * part * kUnit;
      if (chunk == 0)
        load_box<1>(planes, maps_.at[4], start, batch * pass_.heads + head, 0, arrived, false);
    }
    __syncwarp();
  }

  // The rest is for the consumers.

  OPKIT_DEVICE int row() const { return 64 * index_ + threadIdx.x / 32 % 4 * 16; }
  OPKIT_DEVICE Own own(int i) const { return {pipe_.spare + (index_ * Owned + i) * Own::kBytes}; }
  OPKIT_DEVICE void release_own() const { arrive(kOwnFree); }

  OPKIT_DEVICE Arrival receive() {
    const int number = pipe_.step();
    const auto [address, flags] = pipe_.wait();
    Arrival step = {{Walker::kPassesOver ? flags : 0, flags, 0}, address, 0};
    if (flags & kCut) step.word = *word(number);
    if constexpr (kSkips) {
      constexpr uint32 kEach = Walker::kBlocks / 2, kAll = (1 << kEach) - 1;
      step.absent = __ballot_sync(~0u, (step.word >> kEach * index_ & kAll) == kAll);
    }
    return step;
  }
  OPKIT_DEVICE Other receive_plain() { return {pipe_.wait().address}; }
  OPKIT_DEVICE void release(int before = 0) const { pipe_.release(before); }

  OPKIT_DEVICE const float* statistics(const Arrival& step) const {
    return pointer<float>(step.address + 2 * Other::kBytes);
  }

  // An operand with zeros for its `absent` parts. Weights of zero would still spread a NaN.
  struct Present : Other {
    uint32 absent, zeros;

    OPKIT_DEVICE Descriptor from_row(int k) const {
      Descriptor found = Other::from_row(k);
      // Every chunk of 64 columns is then at the same place.
      if (kSkips && absent >> k / kUnit & 1) found.low = (zeros & 0x3ffff) / 16;
      return found;
    }
  };
  OPKIT_DEVICE Present present(Other operand, uint32 absent) const {
    return {operand, absent, pipe_.spare + kOwnBytes};
  }

  // Two consumers take turns to start products, so that one's softmax overlaps the other's.
  OPKIT_DEVICE void take_turn() { barrier(index_).wait((turns_++ + 1 - index_) % 2); }
  OPKIT_DEVICE void pass_turn() const { arrive(1 - index_); }

 private:
  enum : uint32 { kLast = 1 << kUnitShift, kOwnFree = 2, kEnd = ~0u };
  // Else the launch before this one only zeroes the counter, and a first task need not wait for it.
  static constexpr bool kIsPrepared = Owned > 1 || Form::kSegmented;
  static constexpr bool kSkips = Consumers > 1 && Walker::kBlocks > 1;
  static constexpr int kOwnBytes = Consumers * Owned * Own::kBytes, kZeroBytes = 2048;
  static constexpr int kControl = kOwnBytes + kSkips * kZeroBytes, kSpare = kControl + 1024;
  // A producer that reads segments needs more. Consumers that hold wide dk and dv cannot spare
  // them.
  static constexpr bool kRoomy = Form::kSegmented && !(Keys && Form::kD > 64);
  static constexpr int kProducerRegisters = 24 + 8 * Consumers * (1 + kRoomy);

  template <class Value>
  OPKIT_DEVICE Value* pointer(uint32 address) const {
    return reinterpret_cast<Value*>(shared_memory<char>() + (address - pipe_.spare));
  }
  // The control bytes hold the words of 16 steps, two tickets and three barriers.
  OPKIT_DEVICE uint32* word(uint32 step) const {
    return pointer<uint32>(pipe_.spare + kControl) + step % 16 * 8 + threadIdx.x % kParts;
  }
  OPKIT_DEVICE uint32& ticket(uint32 turn) const {
    return pointer<uint32>(pipe_.spare + kControl + 512)[turn % 2];
  }
  OPKIT_DEVICE Barrier barrier(uint32 i) const { return {pipe_.spare + kControl + 520 + 8 * i}; }

  OPKIT_DEVICE void arrive(int at) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier(at).arrive();
  }

  // A task opens with a step of no room in the ring, which brings the own operands.
  template <class Produce>
  OPKIT_DEVICE void hand_out(Produce produce) {
    OPKIT_NO_UNROLL
    for (uint32 index = blockIdx.x; index < pass_.tasks; ++turns_) {
      const Task task = pass_.template task<Keys, 64 * Consumers>(index);
      Walker walk(pass_, task);
      if (auto room = pipe_.allot(0); room.step % 4 == index_) {
        barrier(kOwnFree).wait((turns_ + 1) % 2);
        room.bytes = walk.done() ? 0 : kOwnBytes;
        const Barrier arrived = pipe_.acquire(room, true, 2 * index + !walk.done());
        if (!walk.done()) load_own(task, arrived);
      }
      if (!walk.done()) produce(task.batch, walk);
      if (!kIsPrepared) await_previous_launch();
      if (threadIdx.x % 128 == 0)
        ticket(turns_) = gridDim.x + atomicAdd(static_cast<uint32*>(pass_.scratch), 1u);
      sync_warpgroup(0);
      index = uniform(ticket(turns_));
    }
    if (const auto room = pipe_.allot(0); room.step % 4 == index_) pipe_.acquire(room, true, kEnd);
  }

  OPKIT_DEVICE void load_own(const Task& task, Barrier arrived) const {
    if (threadIdx.x % 32 == 0) {
      OPKIT_UNROLL
      for (int i = 0; i < Consumers * Owned; ++i) {
        OPKIT_UNROLL
        for (int column = 0; column < Form::kD; column += 64) {
          load_box(pipe_.spare + i * Own::kBytes + Own::Layout::offset(0, column),
                   maps_.at[2 + i % Owned], column, task.top + i / Owned * 64, task.own_head,
                   task.batch, arrived);
        }
      }
    }
    __syncwarp();
  }

  const OwnMaps& maps_;
  const Pass<Form>& pass_;
  Pipeline<kSpare, (SharedBytes - kSpare) / 1024 * 1024 - 1024, Consumers, 1, kProducerRegisters>
      pipe_;
  int index_;         // of the producer warp, or of the consumer
  uint32 turns_ = 0;  // a producer's tasks, or a consumer's turns
};

}  // namespace opkit::attention
