// How a warp sends lines, and what else its tiles and its errands have in common.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/fused/exchange.cuh"
#include "kernels/fused/serving/job.h"
#include "kernels/protocol/lines.h"

namespace jax_overlap::serving {

inline constexpr int kCellColumns = kStripColumns / kLineCells;

using Values = float[kCellColumns];

JO_DEVICE int cell_in_line() { return ptx::lane_now() % kLineCells; }
JO_DEVICE int line_in_warp() { return ptx::lane_now() / kLineCells; }

JO_DEVICE uint4 vector_in(const Cell& cell) {
  return {cell.word(0), cell.mark(0), cell.word(1), cell.mark(1)};
}

JO_DEVICE Cell cell_of(uint4 vector) {
  return {u64{vector.y} << 32 | vector.x, u64{vector.w} << 32 | vector.z};
}

// By a whole warp, whose lanes each hold a cell.
JO_DEVICE Tail tail_of(uint4 vector, u32 stamp) {
  const int first_lane = ptx::lane() / kLineCells * kLineCells;
  return Tail::of(__ballot_sync(ptx::kAllLanes, vector.x & 1) >> first_lane,
                  __ballot_sync(ptx::kAllLanes, vector.z & 1) >> first_lane, stamp);
}

template <DType kDType>
JO_DEVICE void unpack(Values& values, uint4 vector) {
  Word<kDType>::unpack(values, vector.x);
  Word<kDType>::unpack(values + 2, vector.y);
  Word<kDType>::unpack(values + 4, vector.z);
  Word<kDType>::unpack(values + 6, vector.w);
}

template <DType kDType>
JO_DEVICE uint4 sum_of(uint4 a, uint4 b) {
  using Pair = Word<kDType>;
  return {Pair::sum(a.x, b.x), Pair::sum(a.y, b.y), Pair::sum(a.z, b.z), Pair::sum(a.w, b.w)};
}

// Lane 0 gets the queue's next ticket, which stays in flight until it is used.
JO_DEVICE int claim(u32* queue) {
  const int ticket = ptx::lane_now() == 0 ? ptx::take_ticket(queue) : 0;
  __syncwarp();
  return ticket;
}

inline constexpr int kNobody = -1;

// A warp's wait, which its lanes go through together: a loop that they may leave one by one would
// cost the code after it its uniform registers. `missing()` gives a lane the rank that it still
// waits for, or kNobody. False on a fault.
template <typename Missing>
JO_DEVICE bool await_together(Call& call, FaultKind kind, Missing missing) {
  constexpr u32 kEagerPolls = 16, kPollsPerCheck = 64;
  u64 start = 0;
  bool late = false;
#pragma unroll 1
  for (u32 polls = 1;; ++polls) {
    const int culprit = missing();
    const u32 waiting = __ballot_sync(ptx::kAllLanes, culprit != kNobody);
    if (waiting == 0) break;
    if (polls > kEagerPolls) nap(50);
    if (polls % kPollsPerCheck != 0 && !late) continue;
    const Fault own{kind, call.rank, __shfl_sync(ptx::kAllLanes, culprit, __ffs(waiting) - 1),
                    call.sequence};
    u64 fault = within_rank(call.group->fault).load(kRelaxed);
    fault = fault != 0 ? fault : across_ranks(call.own->abort).load(kRelaxed);
    fault = ptx::from_lane_0(fault == 0 && late ? own.pack() : fault);
    if (fault != 0) {
      fail(call, fault);
      __syncwarp();
      return false;
    }
    const u64 now = clock_ns();
    start = start != 0 ? start : now;
    const u64 timeout = kind == FaultKind::kStalled  ? local_timeout_ns(call)
                        : kind == FaultKind::kSilent ? lines_timeout_ns(call)
                                                     : call.timeout_ns;
    late = __any_sync(ptx::kAllLanes, now - start > timeout);  // It polls once more.
  }
  __syncwarp();
  return true;
}

// For this rank's own warps.
template <typename Condition>
JO_DEVICE bool await_own(Call& call, Condition arrived) {
  return await_together(call, FaultKind::kStalled, [&] { return arrived() ? kNobody : call.rank; });
}

// By one whole warp.
JO_DEVICE void read_group(const Job& job, Exchange& exchange) {
  if (ptx::lane() == 0) {
    std::byte* const spill = job.group->spill;
    begin_exchange(job, exchange);
    exchange.spill = spill;
  }
  __syncwarp();
  if (const int rank = ptx::lane(); rank < job.plan.ranks) {
    exchange.outgoing[rank] = inbox_at(exchange.call, rank);
    exchange.incoming[rank] = inbox_from(exchange.call, rank);
  }
}

// A cell's share of a norm's scale. It is loaded early, and widened late.
template <DType kDType>
struct ScaleCell {
  uint4 vectors[2];

  JO_DEVICE static ScaleCell load_if(bool exists, const Norm& norm, const void* scale, int column) {
    const auto* from = static_cast<const std::byte*>(scale) + column * norm.scale_bytes();
    return {ptx::load_vector_if(exists, from),
            ptx::load_vector_if(exists && norm.scale == NormScale::kWide, from + kVectorBytes)};
  }

  JO_DEVICE void widen(const Norm& norm, Values& scales) const {
    if (norm.scale == NormScale::kWide) {
      memcpy(scales, vectors, sizeof(Values));
    } else {
      unpack<kDType>(scales, vectors[0]);
    }
#pragma unroll
    for (float& scale : scales) scale += norm.offset;
  }
};

// A row's factor has its sign set, to tell it from a counter at rest.
inline constexpr u32 kFactorMark = u32{1} << 31;

// Lane 0 writes one row of a trace, if there is one.
struct Tracer {
  const Job& job;
  int row;

  JO_DEVICE void claimed(TraceKind kind) const {
    write([=](TraceEvent& event) { event = {kind, blockIdx.x, clock_ns(), 0, 0}; });
  }
  JO_DEVICE void ready() const {
    write([](TraceEvent& event) { event.ready = clock_ns(); });
  }
  JO_DEVICE void done() const {
    write([](TraceEvent& event) { event.done = clock_ns(); });
  }
  JO_DEVICE void write(auto change) const {
    if (job.instruments.trace == nullptr) return;
    if (ptx::lane_now() == 0) change(job.instruments.trace[row]);
    __syncwarp();
  }
};

}  // namespace jax_overlap::serving
