// A warpgroup that loads and warpgroups that multiply, joined by a ring of bytes in shared memory.
//
// Steps take only the bytes they need, so sparse steps, which are small, run further ahead than
// fixed stages would let them. A cluster's thread blocks must go through steps of equal sizes.
//
// One warp needs some 600 cycles to start a step's copies, so four share the work. Each follows
// the ring by itself with allot(), which is cheap, and step s is announced by warp s % 4.
#pragma once

#include "opkit/arch/hopper.h"

namespace opkit {

// The swizzle follows the address, which must not move with a kernel's static shared variables.
OPKIT_DEVICE char* aligned_shared_memory() {
  extern __shared__ __align__(1024) char opkit_ring[];
  return opkit_ring;
}

// The first Spare bytes of shared memory are left to the kernel, and Bytes to the ring.
template <int Spare, int Bytes, int Consumers, int Cluster, int ProducerRegisters = 56>
class Pipeline {
  static_assert(Consumers == 1 || Consumers == 2, "an SM has registers for two consumers");
  static constexpr int kSlots = 16;  // of barriers
  // Four fewer, so that no barrier can turn twice while a producer warp is between its steps.
  static constexpr int kInFlight = kSlots - 4;
  static constexpr int kBytesPerCycle = 80;  // a little more than an SM can receive

 public:
  static constexpr int kThreads = 128 * (Consumers + 1);

  // A step's place in the ring. `end` counts all bytes since the start, and may wrap.
  struct Room {
    int step;
    uint32 address, bytes, end;
  };

  // What consumers learn of a step: where its bytes are, and a word from the producer.
  struct Step {
    uint32 address, note;
  };

  const uint32 spare = shared_address(aligned_shared_memory());

  // Runs `produce(warp)` in the four producer warps, and `consume(index)` in each consumer.
  template <class Produce, class Consume>
  OPKIT_DEVICE void run(Produce produce, Consume consume) {
    if (spare % 1024) __trap();
    // A warp would set up its lanes' barriers one after another, so eight warps share them.
    const int warp = uniform(threadIdx.x / 32);
    if (warp < kSlots / 2 && threadIdx.x % 32 == 0) {
      OPKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        full(2 * warp + i).init(1), empty(2 * warp + i).init(4 * Consumers * Cluster);
      }
    }
    publish_barriers<Cluster>();
    if (warp >= 4 * Consumers) {
      if constexpr (Consumers > 1) set_registers<ProducerRegisters, false>();
      produce(warp % 4);
      // Other thread blocks arrive at this one's barriers, so it must outlive their last step.
      if (Cluster > 1 && (step_ + 3) % 4 == warp % 4) wait_until_consumed(step_ - 1);
    } else {
      if constexpr (Consumers > 1) set_registers<(504 - ProducerRegisters) / 2, true>();
      consume(warp / 4);
    }
  }

  // The number of the next step.
  OPKIT_DEVICE int step() const { return step_; }

  // Every producer warp calls this for every step.
  OPKIT_DEVICE Room allot(uint32 bytes) {
    const uint32 size = (bytes + 1023) & ~1023;
    if (head_ + size > Bytes) lap_ += Bytes, head_ = 0;
    if (threadIdx.x % 32 == (step_ & 31)) start_ = lap_ + head_;
    const Room room = {step_++, spare + Spare + head_, bytes, lap_ + head_ + size};
    head_ += size;
    return room;
  }

  // Waits until `room` is free. Its copies must then report to the barrier that is returned.
  OPKIT_DEVICE Barrier acquire(const Room& room, bool announce, uint32 note) const {
    // The first four steps would share the SM's bandwidth and land together, so they go in turn.
    if (room.step < 4) pause((room.address - spare - Spare) / kBytesPerCycle);
    const int clear = __popc(__ballot_sync(~0u, int(start_ + Bytes - room.end) >= 0));
    wait_until_consumed(greater(step_ - clear - 1, room.step - kInFlight));
    if (announce) this->announce(room, room.bytes, note);
    return full(room.step);
  }

  // For a warp that acquired a room without announcing it, and has filled all of it but the `bytes`
  // that TMA brings.
  OPKIT_DEVICE void announce(const Room& room, uint32 bytes, uint32 note = 0) const {
    if (threadIdx.x % 32 == 0) {
      store_shared(control(2, room.step), room.address, note);
      full(room.step).arrive_and_expect(bytes);
    }
  }

  OPKIT_DEVICE Step wait() {
    full(step_).wait(uint32(step_) / kSlots % 2);
    uint32 address, note;
    load_shared(control(2, step_++), address, note);
    return {uniform(address), uniform(note)};
  }

  // Frees the step that wait() gave last, or one so many before it.
  OPKIT_DEVICE void release(int before = 0) const {
    const Barrier done = empty(step_ - 1 - before);
    const uint32 lane = threadIdx.x % 32;
    if (lane < Cluster) Cluster > 1 ? done.arrive_at(lane) : done.arrive();
  }

 private:
  OPKIT_DEVICE uint32 control(int table, uint32 step) const {
    return spare + Spare + Bytes + 8 * (table * kSlots + step % kSlots);
  }
  OPKIT_DEVICE Barrier full(uint32 step) const { return {control(0, step)}; }
  OPKIT_DEVICE Barrier empty(uint32 step) const { return {control(1, step)}; }

  OPKIT_DEVICE void wait_until_consumed(int step) const {
    if (step >= 0) empty(step).wait(uint32(step) / kSlots % 2);
  }

  int step_ = 0;
  uint32 lap_ = 0, head_ = 0;
  uint32 start_ = -(1u << 30);  // lane i: where the latest step with number % 32 == i starts
};

}  // namespace opkit
