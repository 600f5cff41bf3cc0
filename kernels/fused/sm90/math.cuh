// The math warps: the main loop, and a gather's epilogue.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/fused/sm90/delivery.cuh"

namespace jax_overlap::sm90 {

template <typename Formats>
class MathWarp {
 public:
  JO_DEVICE MathWarp(const Arguments& arguments, int warp)
      : arguments_(arguments), warp_(warp), delivery_(arguments, warp) {}

  JO_DEVICE void run() {
    next_ = next_tile(tiles_);
    while (next_.strips != 0) {
      const Tile tile = next_;
      if (arguments_.instruments.trace != nullptr) trace_start(tile);
      switch (tile.strips) {
        case 1:
          multiply<1>(tile);
          break;
        case 2:
          multiply<2>(tile);
          break;
        case 3:
          multiply<3>(tile);
          break;
        default:
          multiply<4>(tile);
      }
      if (arguments_.instruments.trace != nullptr && traces()) event(tile).done = clock_ns();
      __syncwarp();
    }
    delivery_.hand_over_held();
  }

 private:
  static_assert(element_bytes(Formats::kX) == kOperandBytes);
  static constexpr bool kTransposed = Formats::kTransposed;
  using Terms = ColumnTerms<Formats::kOut, u32>;

  template <int kStrips>
  JO_DEVICE void multiply(const Tile& tile) {
    // Descriptors count 16 bytes. One wgmma goes 16 elements along a row, or 16 rows down.
    constexpr int kAlongRow = 16 * kOperandBytes / 16, kDownRows = 16 * kPanelRowBytes / 16;
    Shared& block = shared();
    // A reduction's epilogue follows its sum, in the movers.
    const bool finishes = arguments_.plan.gathers() && has_work(arguments_.operands.epilogue[0]);
    Terms terms[kStrips] = {};
    if (finishes) load_terms(tile, terms);

    auto& sums = reinterpret_cast<float (&)[kStrips * kStripSums]>(sums_);
    const int steps = arguments_.plan.steps,
              hand_over_step = min(warp_ < 4 ? kFirstHandOverStep : kLastHandOverStep, steps - 1);
    const u32 ring = ptx::matrix_position(block.ring);
    const int skipped = skipped_rows(arguments_, tile) % kBlockRows;
    const u32 own_rows = (skipped + warp_ / 4 * kBlockRows / 2) * (kStepBytes / 16);
    const u32 pitch = u32(arguments_.stage_bytes) / 16, rows_size = u32(arguments_.rows_bytes) / 16;
    int previous_slot = -1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for(block.stage_loaded[ring_.slot], ring_.parity);
      const u32 stage = ring + ring_.slot * pitch, x = stage + own_rows, w = stage + rows_size;
      ptx::mma_begin();
#pragma unroll
      for (int i = 0; i < kStepDepth / 16; ++i) {
        ptx::mma<Formats::kX == DType::kBFloat16, !kTransposed>(
            sums, ptx::matrix_descriptor(x + i * kAlongRow),
            ptx::matrix_descriptor(w + i * (kTransposed ? kAlongRow : kDownRows)), step + i > 0);
      }
      ptx::mma_commit();
      ptx::mma_wait<1>();
      release_stage(previous_slot);
      if (step == hand_over_step) delivery_.hand_over_held();
      previous_slot = ring_.slot;
      ring_.advance(arguments_.stages);
    }
    next_ = next_tile(tiles_);
    ptx::mma_wait<0>();
    ptx::settle(sums);
    release_stage(previous_slot);

    if (finishes) apply_terms(sums, terms);
    delivery_.deliver(sums, tile);
  }

  // A negative slot is none.
  JO_DEVICE void release_stage(int slot) {
    ptx::arrive_in_cluster_if(slot >= 0 && consumed_ != 0, consumed_ + slot * u32(sizeof(u64)));
  }

  // A lane for each block signals its barriers. The shuffle keeps ptxas from working this out anew
  // in every step.
  JO_DEVICE static u32 first_consumed_barrier() {
    const int lane = ptx::lane();
    const u32 barrier =
        ptx::in_block(address_of(shared().stage_consumed[0]), lane % kClusterBlocks);
    return __shfl_sync(ptx::kAllLanes, lane < kClusterBlocks ? barrier : 0, lane);
  }

  // Each lane takes two columns of each strip.
  template <int kStrips>
  JO_DEVICE void load_terms(const Tile& tile, Terms (&terms)[kStrips]) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const StripPlace place = locate_strip(arguments_.plan, tile.strip + i);
      const int column = place.column + 2 * ptx::lane();
      terms[i] = column < arguments_.plan.columns[place.output]
                     ? Terms::load(arguments_.operands.epilogue[place.output], column)
                     : Terms{};
    }
  }

  template <int kStrips>
  JO_DEVICE void apply_terms(float (&sums)[kStrips * kStripSums], const Terms (&terms)[kStrips]) {
#pragma unroll
    for (int eighth = 0; eighth < 8 * kStrips; ++eighth) {
      const Terms own = terms[eighth / 8].of_lane(eighth % 8 * 4 + ptx::lane() % 4);
      own.apply(sums + 4 * eighth);
      own.apply(sums + 4 * eighth + 2);
    }
  }

  JO_DEVICE bool traces() const { return warp_ == 0 && ptx::lane() == 0; }

  JO_DEVICE TraceEvent& event(const Tile& tile) const {
    return arguments_.instruments.trace[tile.ticket * kClusterBlocks + ptx::block_in_cluster()];
  }

  JO_DEVICE void trace_start(const Tile& tile) const {
    const u64 claimed = clock_ns();
    wait_for(shared().stage_loaded[ring_.slot], ring_.parity);
    if (traces()) event(tile) = {TraceKind::kTile, blockIdx.x, claimed, clock_ns(), 0};
    __syncwarp();
  }

  const Arguments& arguments_;
  const int warp_;
  Delivery<Formats::kOut> delivery_;
  const u32 consumed_ = first_consumed_barrier();
  Cursor tiles_;
  Tile next_;
  Cursor ring_;
  // One array for every width: to ptxas, sums that wgmma overwrites are live all the same.
  // Left undefined, they make CUDA 12.8 serialise the multiplications.
  float sums_[kMaxTileStrips * kStripSums] = {};
};

}  // namespace jax_overlap::sm90
