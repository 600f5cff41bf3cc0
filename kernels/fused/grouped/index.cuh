// Checks `rows` and inverts it, in the scratch. A dispatch needs each token's first row, and a
// combine all of them, in order, so that its sums repeat bit for bit.
//
// The work comes in passes, each of which needs the one before. The warps that are running claim
// its pieces in order, so no wait depends on a CTA that has yet to start.
#pragma once

#include "kernels/fused/grouped/tiles.cuh"
#include "kernels/fused/movers/turn.cuh"

namespace jax_overlap::grouped {

struct Index {
  const Job& job;

  // Dispatch. By token: the complement of its first row, so that zero is none.
  JO_DEVICE u32* first_rows() const { return reinterpret_cast<u32*>(job.operands.scratch); }
  // By chunk of rows: the slices that are there, of the tokens whose first row it holds.
  JO_DEVICE u32* pulled() const { return first_rows() + job.plan.all_tokens; }

  // Combine. By token: how many rows it has, and where they end in `sorted`. A chunk's follow on.
  JO_DEVICE int* counts() const { return reinterpret_cast<int*>(job.operands.scratch); }
  JO_DEVICE int* ends() const { return counts() + job.plan.all_tokens; }
  JO_DEVICE int* unsorted() const { return ends() + job.plan.all_tokens; }
  JO_DEVICE int* sorted() const { return unsorted() + job.plan.rows; }
  JO_DEVICE std::byte* products() const { return job.operands.scratch + job.plan.products_at; }
};

// For a whole warp. The counter's writers use count_arrival().
JO_DEVICE bool await_count(Call& call, int counter, int count) {
  return all_arrived(ptx::lane() != 0 ||
                     await(call, local_timeout_ns(call), FaultKind::kStalled, call.rank,
                           [&] { return arrivals(call, counter) >= u32(count); }));
}

JO_DEVICE void count_for_warp(const Call& call, int counter) {
  __syncwarp();
  if (ptx::lane() == 0) count_arrival(call, counter);
  __syncwarp();
}

// One warp's part in it. Each public method returns false after a fault.
template <Kind kKind>
class Indexer {
 public:
  JO_DEVICE Indexer(const Job& job, Call& call, int rows)
      : index_{job}, plan_(job.plan), call_(call), rows_(rows) {}

  JO_DEVICE bool build() const {
    if (warp_has_failed(call_)) return false;
    while (true) {
      int piece = ptx::from_lane_0(
          ptx::lane() == 0 ? ptx::take_ticket(call_.rows_done + kIndexClaimed) : 0);
      int pass = 0, before = 0;
      for (; pass < kPasses && piece >= pieces_in(pass); before += pieces_in(pass++)) {
        piece -= pieces_in(pass);
      }
      if (!await_count(call_, kIndexDone, before)) return false;
      if (pass == kPasses) return true;
      if (!all_arrived(run(pass, piece))) return false;
      count_for_warp(call_, kIndexDone);
    }
  }

  // For a warp that takes no part.
  JO_DEVICE bool await_built() const {
    int pieces = 0;
    for (int pass = 0; pass < kPasses; ++pass) pieces += pieces_in(pass);
    return !warp_has_failed(call_) && await_count(call_, kIndexDone, pieces);
  }

 private:
  enum Pass { kClear, kCheck, kAllot, kList, kSort };
  static constexpr int kPasses = kKind == Kind::kDispatch ? kCheck + 1 : kSort + 1;
  static constexpr int kPieceWords = 512, kLaneRows = 4;

  JO_DEVICE int pieces_in(int pass) const {
    return pass == kClear   ? ceil_div(plan_.zeroed_words, kPieceWords)
           : pass == kAllot ? plan_.ranks * plan_.chunks
                            : ceil_div(rows_, kLaneRows * 32);
  }

  JO_DEVICE bool run(int pass, int piece) const {
    if (pass == kClear) {
      const int end = min((piece + 1) * kPieceWords, plan_.zeroed_words);
      for (int i = piece * kPieceWords + ptx::lane(); i < end; i += 32) index_.counts()[i] = 0;
      return true;
    }
    if (kKind == Kind::kCombine && pass == kAllot) {
      allot(piece);
      return true;
    }
    const int first = piece * kLaneRows * 32 + ptx::lane();
    u32 tokens[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      tokens[i] = first + 32 * i < rows_ ? index_.job.operands.rows[first + 32 * i] : 0;
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (tokens[i] >= u32(plan_.all_tokens)) {
        fail(call_, FaultKind::kBadRows, call_.rank);
        return false;
      }
      if (first + 32 * i < rows_) enter(pass, first + 32 * i, tokens[i]);
    }
    return true;
  }

  JO_DEVICE void enter(int pass, int row, int token) const {
    if constexpr (kKind == Kind::kDispatch) {
      atomicMax(index_.first_rows() + token, ~u32(row));
    } else if (pass == kCheck) {
      atomicAdd(index_.counts() + token, 1);
    } else if (pass == kList) {
      index_.unsorted()[atomicAdd(index_.ends() + token, 1)] = row;
    } else {
      const int end = index_.ends()[token], start = end - index_.counts()[token];
      int place = start;
      for (int i = start; i < end; ++i) place += index_.unsorted()[i] < row;
      index_.sorted()[place] = row;
    }
  }

  // Finds room for a chunk's lists. Until they are filled, `ends` holds their starts.
  JO_DEVICE void allot(int piece) const {
    const int local = piece % plan_.chunks * kChunk + ptx::lane();
    const int token = piece / plan_.chunks * plan_.tokens.value + local;
    const bool exists = local < plan_.tokens.value;
    const int count = exists ? index_.counts()[token] : 0, end = running_sum(count);
    const int base = ptx::lane() == 31 ? atomicAdd(call_.rows_done + kListed, u32(end)) : 0;
    const int start = from_lane(base, 31) + end - count;
    if (exists) index_.ends()[token] = start;
  }

  const Index index_;
  const Plan& plan_;
  Call& call_;
  const int rows_;
};

}  // namespace jax_overlap::grouped
