// A combine's transfers. As tile columns end, a rank stages the gated sum of each token's rows. A
// token's owner pulls those that exist, and adds them in the ranks' order.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/fused/grouped/mover.cuh"

namespace jax_overlap::grouped {

// A lane's vector of a run of weighted sums, whose terms come in batches.
template <DType kDType>
class Sums {
 public:
  // The terms are vectors at `byte`, if that `exists`. Lane i names the row of term i, or null for
  // zeros, and its weight. After each term whose bit is set in `last`, the sum goes to store().
  template <typename Store>
  JO_DEVICE void add(const std::byte* row, float weight, u32 last, int byte, bool exists,
                     Store store) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const std::byte* from = from_lane(row, i);
      vectors[i] = ptx::load_fresh_or_zero(exists && from != nullptr, from + byte);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float factor = __shfl_sync(ptx::kAllLanes, weight, i);
      // Adding to negative zero is no instruction.
      float term[kElements] = {-0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f};
      Vector<kDType>::add(term, vectors[i]);
#pragma unroll
      for (int j = 0; j < kElements; ++j) sums_[j] = fmaf(factor, term[j], sums_[j]);
      if (last >> i & 1) {
        store(Vector<kDType>::pack(sums_));
#pragma unroll
        for (float& sum : sums_) sum = 0;
      }
    }
  }

 private:
  static constexpr int kElements = Vector<kDType>::kElements;

  float sums_[kElements] = {};
};

template <DType kDType>
class CombineMover : Mover {
 public:
  JO_DEVICE CombineMover(const Job& job, Exchange& exchange, const Census& census)
      : Mover(job, exchange, census) {}

  JO_DEVICE void run(bool stages) const {
    if (!Indexer<Grouped::kCombine>(job_, call_, census_.rows).build()) return;
    const auto stage = [&](int ticket) { return stage_chunk(ticket); };
    const int chunks = plan_.slices * plan_.ranks * plan_.chunks;
    if (stages && !serve(job_.group->next_stage, chunks, stage)) return;
    const int pieces = ceil_div(plan_.tokens.value, piece_tokens());
    serve(job_.group->next_transfer, plan_.slices * pieces, [&](int ticket) {
      return pull_piece(ticket / pieces, ticket % pieces * piece_tokens());
    });
  }

 private:
  // Four batches, and never more than a chunk.
  JO_DEVICE int piece_tokens() const { return 4 * kBatch >> plan_.slot_shift; }

  JO_DEVICE std::byte* staged(int writer, int token) const {
    return call_.workspace[writer] + u64(token) * plan_.row_bytes;
  }

  JO_DEVICE u32& staged_tokens(int writer, int slice, int owner, int chunk) const {
    u32* words = reinterpret_cast<u32*>(staged(writer, plan_.all_tokens));
    return words[(slice * plan_.ranks + owner) * plan_.chunks + chunk];
  }

  JO_DEVICE bool stage_chunk(int ticket) const {
    const Index index{job_};
    const int lane = ptx::lane(), turn = ticket / plan_.ranks;
    const int slice = turn / plan_.chunks, chunk = turn % plan_.chunks;
    const int owner = (call_.rank + 1 + ticket) % plan_.ranks;
    const int first_token = owner * plan_.tokens.value + chunk * kChunk;
    const bool exists = chunk * kChunk + lane < plan_.tokens.value;
    const int count = exists ? index.counts()[first_token + lane] : 0;
    const int end = exists ? index.ends()[first_token + lane] : 0;
    const int start = from_lane(end - count, 0);
    const int stop = start + int(__reduce_add_sync(ptx::kAllLanes, u32(count)));
    const auto row_at = [&](int entry) { return entry < stop ? index.sorted()[entry] : -1; };
    int next_row = row_at(start + lane);
    u32 left = __ballot_sync(ptx::kAllLanes, count != 0);
    if (lane == 0) staged_tokens(call_.rank, slice, owner, chunk) = left;
    if (!await_count(call_, kTilesDone + slice, census_.blocks)) return false;

    const int byte = slice * kSliceBytes + lane * kVectorBytes;
    const auto store = [&](uint4 sum) {
      std::byte* to = staged(call_.rank, first_token + __ffs(left) - 1) + byte;
      if (byte < plan_.row_bytes) ptx::store_vector(to, sum);
      left &= left - 1;
    };
    Sums<kDType> sums;
#pragma unroll 1
    for (int first = start; first < stop; first += kBatch) {
      const int row = next_row;
      next_row = row_at(first + kBatch + lane);
      const u32 place = end - 1 - first, last = count != 0 && place < kBatch ? 1u << place : 0;
      sums.add(row >= 0 ? index.products() + u64(row) * plan_.row_bytes : nullptr,
               row >= 0 ? job_.operands.gates[row] : 0, __reduce_or_sync(ptx::kAllLanes, last),
               byte, byte < plan_.row_bytes, store);
    }
    flag_if(lane == 0, owner, flag_of(slice, chunk));
    return true;
  }

  // A lane stands for one rank's term of one token.
  JO_DEVICE bool pull_piece(int slice, int first_token) const {
    const int lane = ptx::lane(), shift = plan_.slot_shift, chunk = first_token / kChunk;
    const int writer = lane & ((1 << shift) - 1);
    if (!all_arrived(lane >= plan_.ranks || await_flag(call_, lane, flag_of(slice, chunk)))) {
      return false;
    }
    u32 present = 0;
    if (lane < plan_.ranks) {
      present = across_ranks(staged_tokens(lane, slice, call_.rank, chunk)).load(kRelaxed);
      present = present >> first_token % kChunk & ~0u >> (kChunk - piece_tokens());
    }
    cross_link(__reduce_add_sync(ptx::kAllLanes, lane != call_.rank ? __popc(present) : 0), slice);
    present = __shfl_sync(ptx::kAllLanes, present, writer);

    const int byte = slice * kSliceBytes + lane * kVectorBytes;
    const int end = min(first_token + piece_tokens(), plan_.tokens.value);
    const u32 last = __ballot_sync(ptx::kAllLanes, writer + 1 == 1 << shift);
    int stored = first_token;
    const auto store = [&](uint4 sum) {
      std::byte* to = static_cast<std::byte*>(job_.operands.out) + u64(stored) * plan_.row_bytes;
      if (stored++ < end && byte < plan_.row_bytes) ptx::store_result(to + byte, sum);
    };
    Sums<kDType> sums;
#pragma unroll 1
    while (stored < end) {
      const int token = stored + (lane % kBatch >> shift);
      const bool there = present >> (token - first_token) & 1;
      sums.add(there ? staged(writer, call_.rank * plan_.tokens.value + token) : nullptr, 1, last,
               byte, byte < plan_.row_bytes, store);
    }
    return true;
  }
};

}  // namespace jax_overlap::grouped
