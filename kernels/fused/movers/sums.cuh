// A reduction's transfers between workspaces: the sums, and an all-reduce's spreading of them.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/fused/movers/turn.cuh"

namespace jax_overlap {

// One load by a whole warp covers this many rows of a panel.
inline constexpr int kRowsPerLoad = 32 * kVectorBytes / kPanelRowBytes;

// This lane's share of a piece: one vector of every kRowsPerLoad-th row.
template <typename Config>
class PanelPiece {
 public:
  JO_DEVICE PanelPiece(Turn& turn, const Transfer& transfer)
      : turn_(turn), plan_(turn.plan), call_(turn.call), transfer_(transfer) {}

  // Each lane awaits one rank.
  JO_DEVICE bool run() {
    const bool sums = transfer_.kind == TransferKind::kSum;
    const int lane = ptx::lane_now(), end = min(transfer_.row + plan_.piece_rows, plan_.owned_rows);
    const int flag =
        sums ? partial_flag(plan_, transfer_.row / kBlockRows, transfer_.column >> plan_.wide)
             : summed_flag(plan_, transfer_.piece);
    const bool awaits = lane < plan_.ranks && (sums || lane != call_.rank);
    const int rows = max(0, end - transfer_.row);
    if (!turn_.begin(!awaits || await_flag(call_, lane, flag),
                     rows * kPanelRowBytes * (plan_.ranks - 1), batches(sums, rows))) {
      return false;
    }
    panel_ = partial_panel(plan_, call_.rank, transfer_.column);
    byte_ = transfer_.column * kPanelRowBytes + lane % 8 * kVectorBytes;
    first_ = transfer_.row + lane / 8;
    end_ = byte_ < plan_.row_bytes ? end : 0;
    if (plan_.ranks > 4) {
      sums ? sum<8>() : spread<8>();
    } else if (plan_.ranks > 2) {
      sums ? sum<4>() : spread<4>();
    } else {
      sums ? sum<2>() : spread<2>();
    }
    if (sums && spreads()) turn_.flag_peers(summed_flag(plan_, transfer_.piece));
    return true;
  }

 private:
  JO_DEVICE bool spreads() const { return plan_.kind == Kind::kAllReduce; }

  // Of the loads for `rows`, as sum() and spread() make them.
  JO_DEVICE int batches(bool sums, int rows) const {
    constexpr int kRows = Config::kBatch * kRowsPerLoad;
    const int shift = plan_.ranks > 4 ? 3 : plan_.ranks > 2 ? 2 : 1;
    if (sums || shift == 3) return ceil_div(rows << shift, kRows);
    return shift == 2 ? ceil_div(rows, Config::kBatch / 3 * kRowsPerLoad) : ceil_div(rows, kRows);
  }

  // check_limits() keeps a partial product within 4 GiB.
  JO_DEVICE u32 offset_of(int row) const {
    return u32(partial_offset(plan_.total_rows, panel_, row, byte_ / kVectorBytes % 8));
  }

  JO_DEVICE std::byte* output_at(int row) const {
    return static_cast<std::byte*>(turn_.job.operands.out[0]) +
           (u32(row) * plan_.row_bytes + byte_);
  }

  // For a group of more than kRanks / 2 ranks and at most kRanks.
  template <int kRanks>
  JO_DEVICE bool has_rank(int rank) const {
    return rank <= kRanks / 2 || rank < plan_.ranks;
  }

  template <int kRanks>
  JO_DEVICE void sum() const {
    constexpr int kLoads = Config::kBatch / kRanks;
    const int rank = call_.rank;
    // An all-reduce's last owners may hold fewer rows than they were dealt.
    const int output_row = spreads() ? row_of(plan_, rank, 0) : 0;
    const int end = min(end_, plan_.total_rows - output_row);
#pragma unroll 1
    for (int first = first_; first < end; first += kLoads * kRowsPerLoad) {
      uint4 partials[kLoads][kRanks];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int local = first + i * kRowsPerLoad;
        const u32 offset = offset_of(row_of(plan_, rank, local < end ? local : first));
#pragma unroll
        for (int from = 0; from < kRanks; ++from) {
          partials[i][from] =
              has_rank<kRanks>(from) ? ptx::load_fresh(call_.workspace[from] + offset) : uint4{};
        }
      }
      if (plan_.wide) {
        store_sums<DType::kFloat32>(partials, output_row + first, end - first);
      } else {
        store_sums<Config::kOut>(partials, output_row + first, end - first);
      }
    }
  }

  template <DType kDType, int kLoads, int kRanks>
  JO_DEVICE void store_sums(const uint4 (&partials)[kLoads][kRanks], int first, int rows) const {
    const VectorSum<kDType, kDType> total(turn_.job.operands.epilogue[0],
                                          byte_ / element_bytes(kDType));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * kRowsPerLoad >= rows) break;
      const uint4 result = total.of(partials[i]);
      const int row = first + i * kRowsPerLoad;
      ptx::store_result(output_at(row), result);
      if (spreads()) ptx::store_vector(call_.workspace[call_.rank] + offset_of(row), result);
    }
  }

  template <int kRanks>
  JO_DEVICE void spread() const {
    constexpr int kLoads = Config::kBatch / (kRanks - 1);
    const int rank = call_.rank;
#pragma unroll 1
    for (int first = first_; first < end_; first += kLoads * kRowsPerLoad) {
      const auto peer_at = [&](int distance) { return wrap(rank + distance, plan_.ranks); };
      // Past the last row for a load that has nothing to fetch.
      const auto row_at = [&](int distance, int i) {
        const int local = first + i * kRowsPerLoad;
        const bool exists = has_rank<kRanks>(distance) && local < end_;
        return exists ? peer_at(distance) * plan_.segment.value + local : plan_.total_rows;
      };
      uint4 vectors[kRanks][kLoads] = {};
#pragma unroll
      for (int distance = 1; distance < kRanks; ++distance) {
        const std::byte* from = call_.workspace[peer_at(distance)];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (const int row = row_at(distance, i); row < plan_.total_rows) {
            vectors[distance][i] = ptx::load_fresh(from + offset_of(row));
          }
        }
      }
#pragma unroll
      for (int distance = 1; distance < kRanks; ++distance) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (const int row = row_at(distance, i); row < plan_.total_rows) {
            ptx::store_result(output_at(row), vectors[distance][i]);
          }
        }
      }
    }
  }

  Turn& turn_;
  const Plan& plan_;
  Call& call_;
  const Transfer& transfer_;
  int panel_;  // In the workspaces.
  int byte_;   // In the output's rows.
  int first_, end_;
};

}  // namespace jax_overlap
