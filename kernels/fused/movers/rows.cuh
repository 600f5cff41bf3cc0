// A gather's transfers. Each copies up to kGatherRows rows of one slice: a lane takes one vector of
// every row, and also finds the source of one row.
#pragma once

#include "kernels/fused/movers/turn.cuh"

namespace jax_overlap {

static_assert(kGatherRows == 32 && kSliceBytes == 32 * kVectorBytes, "one of each per lane");

// Calls store(i, vector) for this lane's vector of each row i. Row i's is at lane i's `row_part`
// plus this lane's `lane_part`. Lanes past an edge repeat a load that exists, so that no load needs
// a branch.
template <int kBatch, typename Store>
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

// The scales that travel with one row of a piece. They are in flight while its data is copied.
template <typename Config>
class RowScales {
 public:
  // Those of an owner's `row`, if it `exists`.
  JO_DEVICE RowScales(const Turn& turn, int slice, bool exists, int owner, int row)
      : first_(first_scale_column(turn.plan, slice)),
        count_(exists ? first_scale_column(turn.plan, slice + 1) - first_ : 0) {
    const Plan& plan = turn.plan;
    const bool own = owner == turn.call.rank;
    const float* from = own ? turn.job.operands.x_scale : staged(turn, owner);
    from += x_scale_index(own ? plan.x_scaling : Scaling::kRow, plan.owned_rows, row, first_);
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      values_[i] = ptx::load_fresh_if(i < count_, from + i * plan.owned_rows);
    }
  }

  JO_DEVICE static float* staged(const Turn& turn, int owner) {
    const u64 shard_bytes = u64(turn.plan.owned_rows) * turn.plan.row_bytes;
    return reinterpret_cast<float*>(turn.call.workspace[owner] + shard_bytes);
  }

  JO_DEVICE void store(float* to, int rows, int row) const {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i < count_) to[(first_ + i) * rows + row] = values_[i];
    }
  }

 private:
  static constexpr int kMost = Config::kPromotes ? kMostSliceScales : Config::kFp8;

  const int first_, count_;
  float values_[kMostSliceScales];
};

template <typename Config>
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
  const RowScales<Config> scales(turn, transfer.column, lane < rows, rank, row);
  copy_rows<Config::kBatch>(rows, row * pitch, shard + byte, [&](int i, uint4 vector) {
    const u64 to = __shfl_sync(ptx::kAllLanes, gathered_row, i);
    if (i < my_rows) ptx::store_vector(staged + i * pitch, vector);
    if (i < my_rows && (kept >> i & 1)) ptx::store_vector(gathered + to * plan.row_bytes, vector);
  });
  scales.store(scales.staged(turn, rank), plan.owned_rows, row);
  if (in_place) scales.store(turn.job.operands.gathered_scale, plan.total_rows, gathered_row);
  turn.flag_peers(staged_flag(plan, transfer.row, transfer.column));
  return true;
}

// A lane awaits the owner of its row, or where the ranks split K, that of its vector.
template <typename Config>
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
                  remote_lanes * (plan.hidden ? max(rows, 0) : vectors) * kVectorBytes,
                  ceil_div(rows, Config::kBatch))) {
    return false;
  }

  const u64 shard =
      reinterpret_cast<u64>(remote ? call.workspace[source.owner] : turn.job.operands.x[0]);
  const u64 row_part = u64(source.row) * plan.shard_row_bytes.value + (plan.hidden ? 0 : shard);
  const u64 pitch = plan.row_bytes;
  std::byte* to = static_cast<std::byte*>(turn.job.operands.gathered) + transfer.row * pitch + byte;
  const int my_rows = lane < vectors ? rows : 0;
  const RowScales<Config> scales(turn, transfer.column, lane < rows, source.owner, source.row);
  copy_rows<Config::kBatch>(rows, row_part, source.byte + (plan.hidden ? shard : 0),
                            [&](int i, uint4 vector) {
                              if (i < my_rows) ptx::store_vector(to, vector);
                              to += pitch;
                            });
  scales.store(turn.job.operands.gathered_scale, plan.total_rows, transfer.row + lane);
  __syncwarp();
  if (lane == 0)
    count_arrival(call, arrival_counter(plan, transfer.row / kBlockRows, transfer.column));
  return true;
}

}  // namespace jax_overlap
