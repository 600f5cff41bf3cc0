// The steps by which ranks enter a call, hand over data, fail and leave. Each function is one
// thread's step, and runs on the device or on host threads. docs/internals/protocol.md argues the
// order.
#pragma once

// Or CUDA 12.9 has each access test for a thread's local memory, where none of ours lies.
#define _LIBCUDACXX_ATOMIC_UNSAFE_AUTOMATIC_STORAGE
#include <cuda/atomic>

#include "kernels/protocol/group.h"

#ifndef __CUDA_ARCH__
#include <chrono>
#include <cstdlib>
#include <thread>
#endif

namespace jax_overlap {

inline constexpr auto kRelaxed = cuda::std::memory_order_relaxed;
inline constexpr auto kAcquire = cuda::std::memory_order_acquire;
inline constexpr auto kRelease = cuda::std::memory_order_release;
inline constexpr auto kAcquireRelease = cuda::std::memory_order_acq_rel;

// On the device a fence or the end of a kernel carries these orders. ThreadSanitizer sees neither.
#ifdef __CUDA_ARCH__
inline constexpr auto kPostOrder = kRelaxed, kCountOrder = kRelaxed, kExitOrder = kAcquire;
#else
inline constexpr auto kPostOrder = kRelease, kCountOrder = kAcquireRelease,
                      kExitOrder = kAcquireRelease;
#endif

template <typename T>
JO_HOST_DEVICE auto across_ranks(T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(word);
}

template <typename T>
JO_HOST_DEVICE auto within_rank(T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_device>(word);
}

#ifdef __CUDA_ARCH__
// For a word in shared memory. An atomic_ref would keep its 64-bit address in registers, and spill.
struct within_cta {
  const u32 at;

  JO_DEVICE explicit within_cta(int& word) : at(__cvta_generic_to_shared(&word)) {}

  JO_DEVICE int load(cuda::std::memory_order order) const {
    int value;
    if (order == kRelaxed) {
      asm volatile("ld.relaxed.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(at) : "memory");
    } else {
      asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(at) : "memory");
    }
    return value;
  }
  JO_DEVICE void store(int value, cuda::std::memory_order) const {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(at), "r"(value) : "memory");
  }
};
#else
inline auto within_cta(int& word) { return cuda::atomic_ref<int, cuda::thread_scope_block>(word); }
#endif

JO_HOST_DEVICE u64 clock_ns() {
#ifdef __CUDA_ARCH__
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
#else
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

#ifndef __CUDA_ARCH__
// Where one host thread plays many of the device's, it takes their turns here.
inline thread_local void (*host_nap)() = [] { std::this_thread::yield(); };
// What a trap does to a host that plays the device.
inline void (*host_trap)() = std::abort;
#endif

JO_HOST_DEVICE void nap([[maybe_unused]] u32 ns) {
#ifdef __CUDA_ARCH__
  __nanosleep(ns);
#else
  host_nap();
#endif
}

// One CTA's copy of its Group, for one call.
struct Call {
  Group* group;
  int rank;
  int ranks;
  u64 sequence;
  u64 signature;
  u64 timeout_ns;
  Mailbox* own;  // Null in a closed group.
  Mailbox* mailbox[kMaxRanks];
  std::byte* workspace[kMaxRanks];
  u32* rows_done;
  int failed;  // Some wait of this CTA gave up, or the group had failed before.

  JO_HOST_DEVICE int parity() const { return int(sequence & 1); }
  JO_HOST_DEVICE int distance_from(int writer) const {
    return writer - rank + (writer < rank ? ranks : 0);
  }
  JO_HOST_DEVICE int distance_at(int owner) const {
    return rank - owner + (rank < owner ? ranks : 0);
  }
  JO_HOST_DEVICE bool has_failed() { return within_cta(failed).load(kRelaxed) != 0; }
};

// ---- Faults ----

// Keeps the first fault. The CTA that leaves last tells the host and the peers.
JO_HOST_DEVICE void fail(Call& call, u64 packed_fault) {
  u64 none = 0;
  within_rank(call.group->fault).compare_exchange_strong(none, packed_fault, kRelaxed);
  within_cta(call.failed).store(1, kRelaxed);
}

JO_HOST_DEVICE void fail(Call& call, FaultKind kind, int peer) {
  fail(call, Fault{kind, call.rank, peer, call.sequence}.pack());
}

// Only the call that failed tells the peers: by the next they may have freed their memory.
JO_HOST_DEVICE void announce_fault(const Call& call) {
  Group& group = *call.group;
  if (call.own == nullptr || across_ranks(*group.report).load(kRelaxed) != 0) return;
  const u64 fault = within_rank(group.fault).load(kRelaxed);
  across_ranks(*group.report).store(fault, kRelaxed);
  JO_NO_UNROLL
  for (int peer = 0; peer < call.ranks; ++peer) {
    across_ranks(call.mailbox[peer]->abort).store(fault, kRelaxed);
  }
}

// CUDA's error names no cause, and XLA may end the process on it. So the host gets this long to
// print the report first.
inline constexpr u64 kReportNs = 100000000;

// Ends all work of the CUDA context, and so fails the execution. It follows announce_fault().
JO_HOST_DEVICE void trap() {
#ifdef __CUDA_ARCH__
  cuda::atomic_thread_fence(kAcquireRelease, cuda::thread_scope_system);
#endif
  JO_NO_UNROLL
  for (const u64 end = clock_ns() + kReportNs; clock_ns() < end;) nap(10000);
#ifdef __CUDA_ARCH__
  __trap();
#else
  host_trap();
#endif
}

// Polls until `arrived()`. Gives up on a fault here or at a peer, or at the deadline blames
// `culprit()`.
template <typename Culprit, typename Condition>
JO_HOST_DEVICE bool await_or_blame(Call& call, u64 timeout_ns, FaultKind kind, Culprit culprit,
                                   Condition arrived) {
  constexpr u32 kEagerPolls = 16, kPollsPerCheck = 64;
  u64 deadline = 0;
  JO_NO_UNROLL
  for (u32 polls = 1; !arrived(); ++polls) {
    if (polls > kEagerPolls) nap(100);
    if (polls % kPollsPerCheck != 0) continue;
    u64 fault = within_rank(call.group->fault).load(kRelaxed);
    if (fault == 0) fault = across_ranks(call.own->abort).load(kRelaxed);
    const u64 now = clock_ns();
    if (deadline == 0) deadline = now + timeout_ns;
    if (fault == 0 && now > deadline && !arrived()) {
      fault = Fault{kind, call.rank, culprit(), call.sequence}.pack();
    }
    if (fault != 0) {
      fail(call, fault);
      return false;
    }
  }
  return true;
}

template <typename Condition>
JO_HOST_DEVICE bool await(Call& call, u64 timeout_ns, FaultKind kind, int peer, Condition arrived) {
  return await_or_blame(call, timeout_ns, kind, [=] { return peer; }, arrived);
}

// A wait on this rank's own warps outlasts theirs on peers, so that the peer gets the blame.
JO_HOST_DEVICE u64 local_timeout_ns(const Call& call) { return 4 * call.timeout_ns + 1000000000; }

// ---- Entering ----

// A signature is one word: a set top bit, so that zeroed memory never matches, 15 bits of the
// sequence number and 48 of the call's hash. A slot holds this call's or that of the call before
// last, so 15 bits tell them apart.
inline constexpr int kSignatureHashBits = 48;

JO_HOST_DEVICE void begin_call(Call& call, Group* group, int ranks, u64 hash, int position) {
  // All loads come before any store, so that they overlap.
  Call fresh;
  const bool open = group->open != 0, misplaced = group->position != position;
  fresh.group = group;
  fresh.rank = group->rank;
  fresh.ranks = ranks;
  fresh.sequence = group->sequence;
  fresh.timeout_ns = group->timeout_ns;
  fresh.rows_done = group->rows_done;
  fresh.failed = within_rank(group->fault).load(kRelaxed) != 0;
  for (int peer = 0; peer < kMaxRanks; ++peer) {
    fresh.mailbox[peer] = group->mailbox[peer];
    fresh.workspace[peer] = group->workspace[peer];
  }
  fresh.signature =
      u64{1} << 63 | fresh.sequence << kSignatureHashBits | hash >> (64 - kSignatureHashBits);
  call = fresh;
  call.own = open ? call.mailbox[call.rank] : nullptr;
  if (!open || misplaced) fail(call, open ? FaultKind::kMisplaced : FaultKind::kClosed, call.rank);
}

// How many CTAs of this call started before this one. The first posts the signature.
JO_HOST_DEVICE u32 entry_order(Group* group) {
  return within_rank(group->blocks_entered).fetch_add(1, kRelaxed);
}

// Once for each cluster. The last `spare` of `clusters` to start take no tiles, so one that is
// running always does.
JO_HOST_DEVICE bool is_spare_cluster(Group* group, int clusters, int spare) {
  if (spare == 0) return false;
  return int(within_rank(group->clusters_entered).fetch_add(1, kRelaxed)) >= clusters - spare;
}

// Also says that this rank has left the call before. Pairs with await_signature's acquire: this
// rank's reads of the peer's workspace in that call come before the peer's writes in this one.
// On the device those reads ended with their kernel, so the store needs no fence.
JO_HOST_DEVICE void post_signature(const Call& call, int peer) {
  across_ranks(call.mailbox[peer]->signature[call.parity()][call.distance_at(peer)])
      .store(call.signature, kPostOrder);
}

JO_HOST_DEVICE u64 read_signature(const Call& call, int peer) {
  return across_ranks(call.own->signature[call.parity()][call.distance_from(peer)]).load(kAcquire);
}

JO_HOST_DEVICE bool is_current(const Call& call, u64 signature) {
  return (signature ^ call.signature) >> kSignatureHashBits == 0;
}

JO_HOST_DEVICE bool await_signature(Call& call, int peer) {
  u64 seen = 0;
  const auto entered = [&] { return is_current(call, seen = read_signature(call, peer)); };
  if (!await(call, call.timeout_ns, FaultKind::kAbsent, peer, entered)) return false;
  if (seen != call.signature) fail(call, FaultKind::kMismatch, peer);
  return seen == call.signature;
}

// ---- Realigning inputs ----

// The CTAs that are running claim these pieces, so the wait depends on none that has yet to
// start.
inline constexpr int kRealignedPieces = 256;

JO_HOST_DEVICE int claim_realignment(const Call& call) {
  return int(within_rank(call.group->realignments_claimed).fetch_add(1, kRelaxed));
}

// Pairs with await_realignment(): a piece is copied before any CTA reads the inputs.
JO_HOST_DEVICE void count_realignment(const Call& call) {
  within_rank(call.group->realignments_done).fetch_add(1, kRelease);
}

JO_HOST_DEVICE void await_realignment(Call& call) {
  if (call.has_failed()) return;
  await(call, local_timeout_ns(call), FaultKind::kStalled, call.rank, [&] {
    return within_rank(call.group->realignments_done).load(kAcquire) == kRealignedPieces;
  });
}

// ---- Handing over data ----

// One fence serves all the post_flag and finishes_chunk steps that follow it on this thread; with
// them it forms the release that await_flag acquires.
JO_HOST_DEVICE void release_data() {
#ifdef __CUDA_ARCH__
  cuda::atomic_thread_fence(kAcquireRelease, cuda::thread_scope_system);
#endif
}

JO_HOST_DEVICE void post_flag(const Call& call, int reader, int index) {
  across_ranks(call.mailbox[reader]->flag[call.distance_at(reader)][index])
      .store(call.sequence, kPostOrder);
}

JO_HOST_DEVICE bool await_flag(Call& call, int writer, int index) {
  u64& flag = call.own->flag[call.distance_from(writer)][index];
  const u64 sequence = call.sequence;
  return await(call, call.timeout_ns, FaultKind::kSilent, writer,
               [&] { return across_ranks(flag).load(kAcquire) >= sequence; });
}

// Counts `rows` toward a chunk that several tiles share. True for the tile that completes it, which
// then calls release_data again: that acquires the other tiles' rows and releases them all.
JO_HOST_DEVICE bool finishes_chunk(const Call& call, int counter, int rows, int chunk_rows) {
  const auto done = within_rank(call.rows_done[counter]);
  if (done.fetch_add(rows, kCountOrder) + rows != u32(chunk_rows)) return false;
  done.store(0, kRelaxed);
  return true;
}

// Pairs with arrivals(): a pulled piece is written before a tile reads it.
JO_HOST_DEVICE void count_arrival(const Call& call, int counter) {
  within_rank(call.rows_done[counter]).fetch_add(1, kRelease);
}

JO_HOST_DEVICE u32 arrivals(const Call& call, int counter) {
  return within_rank(call.rows_done[counter]).load(kAcquire);
}

// ---- Leaving ----

struct Departure {
  bool last;    // Every other CTA has left, and its writes are visible.
  bool failed;  // For the last CTA: the call's outputs are not to be trusted.
};

JO_HOST_DEVICE u64 read_abort(const Call& call) {
  return call.own != nullptr ? across_ranks(call.own->abort).load(kRelaxed) : 0;
}

JO_HOST_DEVICE void heed_abort(Call& call) {
  if (const u64 abort = read_abort(call)) fail(call, abort);
}

JO_HOST_DEVICE void fence_within_rank() {
#ifdef __CUDA_ARCH__
  cuda::atomic_thread_fence(kAcquireRelease, cuda::thread_scope_device);
#endif
}

// What a CTA's writes are to the last CTA.
enum class Writes {
  kUnproven,  // It may have to copy them, or to replace them after a peer's fault.
  kProven,    // Right unless this CTA has failed, and in their place. It has called heed_abort().
};

// Called once per block, after all its threads have finished. Nobody waits on the counter.
// A peer that has failed may have overwritten its workspace, so the abort word is read last.
JO_HOST_DEVICE Departure leave_call(Call& call, u32 blocks, Writes writes = Writes::kUnproven) {
  constexpr u32 kFailedBlock = 1 << 16;
  Group& group = *call.group;
  // Each CTA's release pairs with the last CTA's acquire. The load overlaps the first fence.
  if (writes == Writes::kUnproven) {
    const u64 abort = read_abort(call);
    fence_within_rank();
    if (abort != 0) fail(call, abort);
  }
  const bool failed = call.has_failed();
  if (failed) fence_within_rank();
  const u32 mine = failed ? kFailedBlock + 1 : 1;
  const u32 left = within_rank(group.blocks_exited).fetch_add(mine, kExitOrder) + mine;
  if (left % kFailedBlock != blocks) return {false, false};

  group.blocks_entered = group.blocks_exited = group.next_tile = group.next_transfer = 0;
  group.next_stage = group.realignments_claimed = group.realignments_done = 0;
  group.clusters_entered = 0;
  group.link_busy_until = 0;
  group.sequence = call.sequence + 1;
  if (left < kFailedBlock) return {true, false};
  announce_fault(call);
  if (group.traps) trap();
  return {true, true};
}

}  // namespace jax_overlap
