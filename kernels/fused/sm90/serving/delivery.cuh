// How a warp's 16 rows of a tile leave its registers: as lines, or as the second matmul's outputs.
//
// A lone warp takes several cycles for each instruction that depends on the last. So a strip's work
// is one straight run, and what can be is worked out before the tile's steps.
#pragma once

#include "kernels/fused/sm90/serving/splits.cuh"

namespace jax_overlap::sm90 {

template <DType kDType>
class WarpTile {
 public:
  JO_DEVICE WarpTile(const TileReader& reader, int warp)
      : reader_(reader),
        arguments_(reader.arguments),
        plan_(arguments_.plan),
        matmul_(reader.matmul),
        exchange_(shared().exchange),
        warp_(warp),
        row_(reader.tile.row + warp * kWarpRows),
        rows_(min(min(reader.tile.row + matmul_.block_rows, matmul_.rows) - row_, kWarpRows)) {
    if (reader.which != 0) return;
    const serving::OwnedRow at = plan_.owner_of(row_ + ptx::lane_now() % kWarpRows);
    place_ = ptx::worked_out_now(at.local * kMaxRanks + at.owner);
  }

  template <int kSums>
  JO_DEVICE void deliver(float (&sums)[kSums]) {
    if (rows_ <= 0 || reader_.tile.strip >= matmul_.strips) return;
    if (__any_sync(ptx::kAllLanes, exchange_.call.has_failed() | stalled())) return;
    u32 factors[2] = {};
    const bool folds = reader_.which == 1 && plan_.folds;
    if (folds) load_factors(factors);
    if constexpr (kSums <= serving::kMostSplitStrips * kStripSums) {
      if (matmul_.splits.value > 1 && !join_splits(reader_, warp_, sums)) return;
    }
    if (folds && !serving::await_own(exchange_.call, [&] { return load_factors(factors); })) return;
    if (folds) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] *= -__uint_as_float(factors[i % 4 / 2]);
    }

    if (reader_.which == 0) return in_turn<1>(sums, [&](int strip) { send(sums, strip); });
    if constexpr (kSums % (2 * kStripSums) == 0) {
      if (matmul_.gated) {
        return in_turn<2>(sums, [&](int strip) {
          finish(sums, strip);
          gate(sums, strip + 1);
          store(sums, strip);
        });
      }
    }
    in_turn<1>(sums, [&](int strip) {
      finish(sums, strip);
      store(sums, strip);
    });
  }

 private:
  static constexpr int kTurns = kWarpRows / serving::kWarpLines;

  // Each turn takes the leading `kStrips`, and moves the others up.
  template <int kStrips, int kSums>
  JO_DEVICE void in_turn(float (&sums)[kSums], auto take) const {
    const int end = min(reader_.tile.strip + kSums / kStripSums, matmul_.strips);
    int strip = reader_.tile.strip;
#pragma unroll 1
    do {
      take(strip);
#pragma unroll
      for (int i = kStrips * kStripSums; i < kSums; ++i) sums[i - kStrips * kStripSums] = sums[i];
    } while (kSums > kStrips * kStripSums && (strip += kStrips) < end);
  }

  // Of a lane's two rows, unless it has them. Returns whether it has both.
  JO_DEVICE bool load_factors(u32 (&factors)[2]) const {
    const int first = ptx::lane_now() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      u32* slot = exchange_.call.rows_done + plan_.factors() + row_ + min(first + 8 * i, rows_ - 1);
      load_word_if(factors[i] == 0, slot, factors[i]);
    }
    return (factors[0] != 0) & (factors[1] != 0);
  }

  // Rounds the leading strip, and gives a lane its cell of a row in each turn.
  JO_DEVICE void to_cells(const float* sums, uint4 (&vectors)[kTurns]) const {
    const int lane = ptx::lane_now();
    const u32 start = ptx::shared_address(shared().outbox) + warp_ * kWarpRows * kPanelRowBytes;
    const auto at = [&](int row, int cell) {
      return start + row * kPanelRowBytes + swizzled(row, cell);
    };
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLineCells / 2; ++i) {
      ptx::store_matrices(
          at(lane % kWarpRows, 2 * i + lane / kWarpRows),
          Vector<kDType>::pack(reinterpret_cast<const serving::Values&>(sums[8 * i])));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      vectors[i] = ptx::load_shared_vector(
          at(i * serving::kWarpLines + lane / kLineCells, lane % kLineCells));
    }
  }

  JO_DEVICE void send(const float* sums, int strip) const {
    const int real_rows = (plan_.kind == Kind::kAllReduce ? plan_.rows : matmul_.rows) - row_;
    const int first_row = serving::line_in_warp(), index = serving::cell_in_line();
    const u32 stamp = exchange_.link.stamp();
    uint4 vectors[kTurns];
    to_cells(sums, vectors);
    int places[kTurns];
    Tail tails[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int row = first_row + i * serving::kWarpLines;
      if (row >= real_rows) vectors[i] = {};  // It only fills up an owner's share.
      places[i] = __shfl_sync(ptx::kAllLanes, place_, row);
      tails[i] = serving::tail_of(vectors[i], stamp);
    }
#pragma unroll 1
    for (int reader = 0; reader < (plan_.one_hop ? plan_.ranks : 1); ++reader) {
      LineSlot slots[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        slots[i] = {exchange_.outgoing[u32(places[i] + reader) % kMaxRanks], plan_.slot_lines};
      }
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        slots[i].post_if(first_row + i * serving::kWarpLines < rows_,
                         strip * plan_.owned_rows.value + u32(places[i]) / kMaxRanks, index,
                         serving::cell_of(vectors[i]), tails[i]);
      }
    }
  }

  JO_DEVICE void add_bias(float* sums, int strip) const {
    if (arguments_.arrays.biases[0] == nullptr) return;
    const serving::Strip own = matmul_.in_weights(strip), out = matmul_.in_outputs(strip);
    const int lane = ptx::lane_now();
    const auto* words =
        static_cast<const u32*>(arguments_.arrays.biases[own.part]) + own.column / 2;
    const u32 word = words[min(lane, (matmul_.columns[out.part] - out.column) / 2 - 1)];
#pragma unroll
    for (int i = 0; i < kStripSums; i += 4) {
      const u32 terms = __shfl_sync(ptx::kAllLanes, word, i + lane % 4);
      Word<kDType>::add(sums + i, terms);
      Word<kDType>::add(sums + i + 2, terms);
    }
  }

  JO_DEVICE void finish(float* sums, int strip) const {
    add_bias(sums, strip);
    with_activation(matmul_.activation, [&](auto activate) {
#pragma unroll
      for (int i = 0; i < kStripSums; ++i) sums[i] = activate(sums[i], 0).value;
    });
  }

  JO_DEVICE void gate(float* sums, int strip) const {
    add_bias(sums + kStripSums, strip);
#pragma unroll
    for (int i = 0; i < kStripSums; ++i) sums[i] *= sums[kStripSums + i];
  }

  JO_DEVICE void store(const float* sums, int strip) const {
    const serving::Strip place = matmul_.in_outputs(strip);
    const int column = place.column + serving::cell_in_line() * serving::kCellColumns;
    const int columns = matmul_.columns[place.part], first_row = serving::line_in_warp();
    std::byte* const to = arguments_.arrays.outputs[place.part] +
                          (u64(row_ + first_row) * columns + column) * element_bytes(kDType);
    uint4 vectors[kTurns];
    to_cells(sums, vectors);
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int below = i * serving::kWarpLines;
      ptx::store_vector_if((first_row + below < rows_) & (column < columns),
                           to + u32(below * columns) * element_bytes(kDType), vectors[i]);
    }
  }

  const TileReader& reader_;
  const ServingArguments& arguments_;
  const serving::Plan& plan_;
  const serving::Matmul& matmul_;
  Exchange& exchange_;
  const int warp_;
  const int row_, rows_;  // The first, and how many there are.
  int place_;             // Of the lane's row: its owner, and above that its number there.
};

}  // namespace jax_overlap::sm90
