// How a warp's 16 rows of a tile leave its registers: as lines, or as the second matmul's outputs.
#pragma once

#include "kernels/fused/sm90/serving/cta.cuh"

namespace jax_overlap::sm90 {

template <DType kDType>
class WarpTile {
 public:
  JO_DEVICE WarpTile(const ServingArguments& arguments, int which, const serving::Tile& tile,
                     int warp)
      : arguments_(arguments),
        plan_(arguments.plan),
        matmul_(plan_.matmuls[which]),
        exchange_(shared().exchange),
        tile_(tile),
        which_(which),
        warp_(warp),
        row_(tile.row + warp * kWarpRows),
        rows_(min(min(tile.row + matmul_.block_rows, matmul_.rows) - row_, kWarpRows)) {}

  template <int kSums>
  JO_DEVICE void deliver(float (&sums)[kSums]) {
    if (rows_ <= 0 || tile_.strip >= matmul_.strips) return;
    if (__any_sync(ptx::kAllLanes, exchange_.call.has_failed() || stalled())) return;
    const bool scales = which_ == 1 && plan_.folds && ptx::lane() < rows_;
    u32* const slot = exchange_.call.rows_done + plan_.factors() + row_ + ptx::lane();
    u32 factor = __float_as_uint(-1.0f);
    load_word_if(scales, slot, factor);
    if (matmul_.splits.value > 1 && !join_splits(sums)) return;
    const auto arrived = [&] { return load_word_if(factor == 0, slot, factor), factor != 0; };
    if (which_ == 1 && !serving::await_own(exchange_.call, arrived)) return;
    factor_ = __uint_as_float(factor & ~serving::kFactorMark);

    // A round takes eight rows of two strips through shared memory, which puts them in cells.
    constexpr int kRounds = ceil_div(kSums, 2 * kStripSums) * 2;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const int first_row = round % 2 * 8, first_strip = round / 2 * 2;
      if (first_row >= rows_) continue;
#pragma unroll
      for (int each = 0; each < kRounds; ++each) {
        if (each == round) stage(sums, each);
      }
      __syncwarp();
      const int strips =
          min(min(kSums / kStripSums, matmul_.strips - tile_.strip) - first_strip, 2);
#pragma unroll 1
      for (int strip = 0; strip < strips; strip += 1 + (which_ == 1 && matmul_.gated)) {
        which_ == 0 ? send(first_row, first_strip, strip) : store(first_row, first_strip, strip);
      }
      __syncwarp();
    }
  }

 private:
  using Values = serving::Values;
  static constexpr int kStripSums = 32, kStagedRowBytes = 2 * kStripColumns * sizeof(float);
  static_assert(sizeof(Shared::outbox) == kConsumerWarps * 8 * kStagedRowBytes);

  // Each split leaves its sums in memory. The last to arrive adds them in order, and returns true.
  template <int kSums>
  JO_DEVICE bool join_splits(float (&sums)[kSums]) const {
    constexpr int kVectors = kSums / 4, kBatch = kSums == kStripSums ? 3 : 1;
    constexpr int kRun = kSums <= 2 * kStripSums ? kVectors : 8;
    const int splits = matmul_.splits.value;
    std::byte* const spill = arguments_.group->spill + which_ * (kSpillBytes / 2) +
                             (tile_.number * matmul_.warps() + warp_) * splits * kSums * 4 * 32 +
                             ptx::lane() * kVectorBytes;
    const auto at = [&](int split, int i) {
      return spill + (split * kVectors + i) * 32 * kVectorBytes;
    };
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      ptx::store_vector(at(tile_.split, i),
                        {ptx::bits_of(sums[4 * i]), ptx::bits_of(sums[4 * i + 1]),
                         ptx::bits_of(sums[4 * i + 2]), ptx::bits_of(sums[4 * i + 3])});
    }
    __syncwarp();
    bool last = false;
    if (ptx::lane() == 0) {
      const auto count =
          within_rank(exchange_.call.rows_done[plan_.split_counter(which_, tile_.number, warp_)]);
      last = int(count.fetch_add(1, kAcquireRelease)) == splits - 1;
      if (last) count.store(0, kRelaxed);
    }
    __syncwarp();
    if (!__any_sync(ptx::kAllLanes, last)) return false;

    // The first two may swap, so such a split starts from its own sums.
    const bool keeps = tile_.split < 2;
#pragma unroll
    for (float& sum : sums) sum = keeps ? sum : 0;
#pragma unroll 1
    for (int first = keeps; first < splits; first += kBatch) {
#pragma unroll
      for (int run = 0; run < kVectors; run += kRun) {
        uint4 vectors[kBatch][kRun];
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const int split = keeps && first + j == 1 ? 1 - tile_.split : first + j;
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            vectors[j][i] = ptx::load_vector_if(first + j < splits, at(split, run + i));
          }
        }
#pragma unroll
        for (int j = 0; j < kBatch * kRun; ++j) {
          Vector<DType::kFloat32>::add(reinterpret_cast<float (&)[4]>(sums[4 * (run + j % kRun)]),
                                       vectors[j / kRun][j % kRun]);
        }
      }
    }
    return true;
  }

  // Of a vector of a staged cell. Neither the stores nor the loads share a bank.
  JO_DEVICE u32 staged_at(int row, int cell, int vector) const {
    return ptx::shared_address(shared().outbox) + (warp_ * 8 + row) * kStagedRowBytes +
           (2 * (cell ^ row % 4) + (vector ^ cell / 4 % 2)) * kVectorBytes;
  }

  template <int kSums>
  JO_DEVICE void stage(const float (&sums)[kSums], int round) const {
    const int lane = ptx::lane_now();
#pragma unroll
    for (int cell = 0; cell < 2 * kLineCells; ++cell) {
      const int i = round / 2 * 2 * kStripSums + 4 * cell + round % 2 * 2;
      if (i >= kSums) break;
      ptx::store_words(staged_at(lane / 4, cell, lane % 4 / 2) + lane % 2 * 8,
                       ptx::bits_of(sums[i]), ptx::bits_of(sums[i + 1]));
    }
  }

  JO_DEVICE void fetch(Values& values, int row, int strip) const {
    const int cell = strip * kLineCells + serving::cell_in_line();
    const uint4 vectors[] = {ptx::load_shared_vector(staged_at(row, cell, 0)),
                             ptx::load_shared_vector(staged_at(row, cell, 1))};
    memcpy(values, vectors, sizeof(Values));
  }

  // Rows that only fill up an owner's share are zeros.
  JO_DEVICE void send(int first_row, int first_strip, int strip) const {
    const int first_line = (tile_.strip + first_strip + strip) * plan_.owned_rows.value;
    const int real_rows = plan_.kind == Kind::kAllReduce ? plan_.rows : matmul_.rows;
    const u32 stamp = exchange_.link.stamp();
#pragma unroll
    for (int i = 0; i < 8; i += serving::kWarpLines) {
      const int own = first_row + i + serving::line_in_warp(), row = row_ + own;
      Values values;
      fetch(values, own - first_row, strip);
      const uint4 vector = row < real_rows ? Vector<kDType>::pack(values) : uint4{};
      const serving::OwnedRow at = plan_.owner_of(row);
      serving::post_lines(plan_, exchange_, own < rows_, first_line + at.local, vector, at.owner,
                          plan_.one_hop ? plan_.ranks : 1, stamp);
    }
  }

  JO_DEVICE void store(int first_row, int first_strip, int strip) const {
    const serving::Strip place = matmul_.in_outputs(tile_.strip + first_strip + strip);
    const int column = place.column + serving::cell_in_line() * serving::kCellColumns;
    const int columns = matmul_.columns[place.part];
    const auto finished = [&](Values& values, int row, float factor, int half) {
      fetch(values, row, strip + half);
#pragma unroll
      for (float& value : values) value *= factor;
      if (arguments_.arrays.biases[0] == nullptr) return;
      const auto* bias = static_cast<const std::byte*>(
          arguments_.arrays.biases[half ? matmul_.parts - 1 : place.part]);
      const int offset = (column + half * matmul_.up_column) * element_bytes(kDType);
      Vector<kDType>::add(values, ptx::load_vector_if(column < columns, bias + offset));
    };
#pragma unroll 1
    for (int i = 0; i < 8; i += serving::kWarpLines) {
      const int staged = i + serving::line_in_warp(), own = first_row + staged;
      const float factor = __shfl_sync(ptx::kAllLanes, factor_, own);
      Values values, ups;
      finished(values, staged, factor, 0);
      with_activation(matmul_.activation, [&](auto activate) {
#pragma unroll
        for (float& value : values) value = activate(value, 0).value;
      });
      if (matmul_.gated) {
        finished(ups, staged, factor, 1);
#pragma unroll
        for (int j = 0; j < serving::kCellColumns; ++j) values[j] *= ups[j];
      }
      const u64 offset = (u64(row_ + own) * columns + column) * element_bytes(kDType);
      ptx::store_vector_if(own < rows_ && column < columns,
                           arguments_.arrays.outputs[place.part] + offset,
                           Vector<kDType>::pack(values));
    }
  }

  const ServingArguments& arguments_;
  const serving::Plan& plan_;
  const serving::Matmul& matmul_;
  Exchange& exchange_;
  const serving::Tile tile_;
  const int which_, warp_;
  const int row_, rows_;  // The first, and how many there are.
  float factor_;          // Of the lane's row.
};

}  // namespace jax_overlap::sm90
