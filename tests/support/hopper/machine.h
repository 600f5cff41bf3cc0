// An emulated Hopper card, which runs the kernels' own source on one host thread.
//
// Each CUDA thread is a fiber. A seeded scheduler runs warps in random order, puts some to sleep,
// and completes asynchronous work late, so a run repeats exactly and a missing wait shows as a
// wrong number. Memory is sequentially consistent: a missing fence does not show.
#pragma once

#include <setjmp.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <source_location>
#include <vector>

namespace hopper {

using u32 = std::uint32_t;
using u64 = std::uint64_t;
using Work = std::function<void()>;
using Place = std::source_location;

inline constexpr int kSharedBytes = 227 << 10;

struct Barrier {
  int waiting = 0, round = 0;

  // Returns the round that this arrival belongs to.
  int arrive(int threads) { return ++waiting < threads ? round : (waiting = 0, round++); }
};

struct Cluster;

struct Block {
  alignas(1024) std::byte shared[kSharedBytes];
  Cluster* cluster;
  unsigned index, blocks, threads;
  unsigned running;
  Barrier barrier;
};

struct Cluster {
  std::array<Block, 2> blocks;
  Barrier barrier;
};

struct Warp;

struct Thread {
  jmp_buf context;
  Warp* warp;
  Block* block;
  unsigned index;
  int cluster_round;
  u32 awaited;  // The barrier in shared memory that it waits at, for the report of a deadlock.
  std::vector<Work> copies, stores;  // In flight.

  // For the scheduler.
  Work body;
  void* stack;
  bool started, ended;
  bool (*ready)(const void*);
  const void* condition;
};

struct Warp {
  std::vector<Thread> threads;
  Barrier barrier;
  u64 values[2][32];
  Place place;
  std::deque<std::vector<Work>> multiplications{1};  // In committed groups, and an open one.
  u64 asleep_until = 0;
};

// The thread that is running.
Thread& self();

[[noreturn]] void fail(const char* what, const Place& place = Place::current());

void suspend();

template <typename Condition>
void wait_until(const Condition& condition) {
  if (condition()) return;
  self().condition = &condition;
  self().ready = [](const void* it) { return (*static_cast<const Condition*>(it))(); };
  suspend();
}

// Every lane's value. All of a warp's lanes must call it from the same place.
const u64* exchange(u64 value, const Place& place);

// Does `work` some turns from now.
void later(Work work);
bool one_in(int odds);

// Runs the streams side by side, to their ends.
void run(u64 seed, const std::vector<Work>& streams);

// For a stream. Returns when the kernel has ended. If the card is crowded, its clusters run one
// after another.
void launch(int blocks, int threads, const Work& kernel);
void set_crowded(bool crowded);

}  // namespace hopper
