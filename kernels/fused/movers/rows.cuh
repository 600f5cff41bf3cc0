// A gather's transfers. Each copies up to kGatherRows rows of one slice: a lane takes one vector of
// every row, and also finds the source of one row.
#pragma once

#include "kernels/fused/movers/turn.cuh"

namespace jax_overlap {

static_assert(kGatherRows == 32 && kSliceBytes == 32 * kVectorBytes, "one of each per lane");

// Calls store(i, vector) for this lane's vector of each row i. Row i's is at lane i's `row_part`
// plus this lane's `lane_part`. Lanes past an edge repeat a load that exists, so that no load needs
// a branch.
template <typename Store>
JO_DEVICE void copy_rows(int rows, u64 row_part, u64 lane_part, Store store) {
#pragma unroll 1
  for (int first = 0; first < rows; first += kBatch) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const u64 address = __shfl_sync(ptx::kAllLanes, row_part, first + i) + lane_part;
      vectors[i] = ptx::load_fresh(reinterpret_cast<std::byte*>(address));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) store(first + i, vectors[i]);
  }
}

JO_DEVICE bool stage_rows(Turn& turn, const Transfer& transfer) {
  const Plan& plan = turn.plan;
  if (!turn.begin(true, 0)) return false;
  const int lane = ptx::lane_now(), rank = turn.call.rank;
  const int rows = min(plan.piece_rows, plan.owned_rows - transfer.row);
  const u64 pitch = plan.shard_row_bytes.value;
  const int wanted = transfer.column * kSliceBytes + lane * kVectorBytes;
  const int row = transfer.row + min(lane, rows - 1), byte = min(wanted, int(pitch) - kVectorBytes);
  const int my_rows = byte == wanted ? rows : 0;

  // The rows of which this lane's vector also goes to the gathered x.
  const bool in_place = plan.keeps_gathered && is_read_in_place(plan, rank, row, byte);
  const u32 by_row = __ballot_sync(ptx::kAllLanes, in_place);
  const u32 kept = plan.hidden ? (in_place ? ~0u : 0u) : by_row;
  const int gathered_row = row_of(plan, rank, row);
  std::byte* gathered =
      static_cast<std::byte*>(turn.job.operands.gathered) + byte + (plan.hidden ? rank * pitch : 0);

  std::byte* staged = turn.call.workspace[rank] + transfer.row * pitch + byte;
  const u64 shard = reinterpret_cast<u64>(turn.job.operands.x[0]);
  copy_rows(rows, row * pitch, shard + byte, [&](int i, uint4 vector) {
    const u64 to = __shfl_sync(ptx::kAllLanes, gathered_row, i);
    if (i < my_rows) ptx::store_vector(staged + i * pitch, vector);
    if (i < my_rows && (kept >> i & 1)) ptx::store_vector(gathered + to * plan.row_bytes, vector);
  });
  turn.flag_peers(staged_flag(plan, transfer.row, transfer.column));
  return true;
}

// A lane awaits the owner of its row, or where the ranks split K, that of its vector.
JO_DEVICE bool pull_rows(Turn& turn, const Transfer& transfer) {
  const Plan& plan = turn.plan;
  Call& call = turn.call;
  const int lane = ptx::lane_now();
  const int rows = min(plan.piece_rows, plan.total_rows - transfer.row);
  const int start = slice_at(plan, call.rank, transfer.column) * kSliceBytes;
  const int vectors = min(kSliceBytes, plan.row_bytes - start) / kVectorBytes;
  const int byte = start + min(lane, vectors - 1) * kVectorBytes;
  const ShardPlace source = origin_of(plan, transfer.row + min(lane, rows - 1), byte);

  const bool remote = source.owner != call.rank;
  const int remote_lanes =
      __popc(__ballot_sync(ptx::kAllLanes, remote && lane < (plan.hidden ? vectors : rows)));
  const int flag = staged_flag(plan, source.row, source.byte / kSliceBytes);
  if (!turn.begin(!remote || await_flag(call, source.owner, flag),
                  remote_lanes * (plan.hidden ? max(rows, 0) : vectors) * kVectorBytes)) {
    return false;
  }

  const u64 shard =
      reinterpret_cast<u64>(remote ? call.workspace[source.owner] : turn.job.operands.x[0]);
  const u64 row_part = u64(source.row) * plan.shard_row_bytes.value + (plan.hidden ? 0 : shard);
  const u64 pitch = plan.row_bytes;
  std::byte* to = static_cast<std::byte*>(turn.job.operands.gathered) + transfer.row * pitch + byte;
  const int my_rows = lane < vectors ? rows : 0;
  copy_rows(rows, row_part, source.byte + (plan.hidden ? shard : 0), [&](int i, uint4 vector) {
    if (i < my_rows) ptx::store_vector(to, vector);
    to += pitch;
  });
  __syncwarp();
  if (lane == 0)
    count_arrival(call, arrival_counter(plan, transfer.row / kBlockRows, transfer.column));
  return true;
}

}  // namespace jax_overlap
