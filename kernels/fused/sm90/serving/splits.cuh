// Adds up the splits of a warp's 16 rows of a tile, in the warp of the last split. That waits only
// for tiles with earlier tickets.
//
// The sums travel through Group::spill as packets, whose marks take the place of a float32's last
// bit. So nobody needs a fence, and the reader clears them.
#pragma once

#include "kernels/fused/sm90/serving/cta.cuh"

namespace jax_overlap::sm90 {

// Returns whether `sums` are now the whole tile's.
template <int kSums>
JO_DEVICE bool join_splits(const TileReader& reader, int warp, float (&sums)[kSums]) {
  // So many splits are in flight at once.
  constexpr int kCells = kSums / 4, kBatch = 24 / kCells;
  const serving::Matmul& matmul = reader.matmul;
  const int others = matmul.splits.value - 1;
  Cell* const spill =
      reinterpret_cast<Cell*>(shared().exchange.spill + reader.which * (kSpillBytes / 2)) +
      (reader.tile.number * matmul.warps() + warp) * others * kCells * 32 + ptx::lane_now();
  const auto at = [&](int split, int cell) { return spill + split * kCells * 32 + cell * 32; };
  if (reader.tile.split != others) {
    const auto packet = [&](int i) {
      return u64{ptx::bits_of(sums[i + 1])} << 32 | ptx::bits_of(sums[i]) | 1;
    };
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      store_cell_if(true, at(reader.tile.split, i), packet(4 * i), packet(4 * i + 2));
    }
    return false;
  }
#pragma unroll 1
  for (int first = 0; first < others; first += kBatch) {
    Cell cells[kBatch * kCells];
    const auto arrived = [&] {
#pragma unroll
      for (int i = 0; i < kBatch * kCells; ++i) {
        cells[i] = {1, 1};
        load_cell_if(i < kCells || first + i / kCells < others, at(first, i), cells[i]);
      }
      return are_marked(cells);
    };
    if (!serving::await_own(shared().exchange.call, arrived)) return false;
#pragma unroll
    for (int i = 0; i < kBatch * kCells; ++i) {
      const uint4 vector = serving::vector_in({cells[i].packets[0] ^ 1, cells[i].packets[1] ^ 1});
      Vector<DType::kFloat32>::add(reinterpret_cast<float (&)[4]>(sums[i % kCells * 4]), vector);
    }
  }
#pragma unroll 1
  for (int split = 0; split < others; ++split) {
#pragma unroll
    for (int i = 0; i < kCells; ++i) store_cell_if(true, at(split, i), 0, 0);
  }
  return true;
}

}  // namespace jax_overlap::sm90
