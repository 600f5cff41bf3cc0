// The math warps: each tile's steps, and what follows them.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/fused/sm90/main_loop.cuh"
#include "kernels/fused/sm90/scales.cuh"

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
  static constexpr bool kTransposed = Formats::kTransposed;
  // Promoted sums leave the tensor cores in shares of this many strips.
  static constexpr int kShareStrips = 2;
  using Terms = ColumnTerms<Formats::kOut, u32>;

  template <int kStrips>
  JO_DEVICE void multiply(const Tile& tile) {
    const Plan& plan = arguments_.plan;
    // A reduction's epilogue follows its sum, in the movers.
    const bool finishes = plan.gathers() && has_work(arguments_.operands.epilogue[0]);
    Terms terms[kStrips] = {};
    if (finishes && !Formats::kFp8) load_terms(tile, terms);

    auto& sums = reinterpret_cast<float (&)[kStrips * kStripSums]>(sums_);
    int last_slot;
    if constexpr (!Formats::kFp8) {
      last_slot = run_steps<Formats::kOut, Formats::kOut>(sums, tile);
    } else if (plan.x_dtype == DType::kE4M3) {
      last_slot = plan.w_dtype == DType::kE4M3 ? run_steps<DType::kE4M3, DType::kE4M3>(sums, tile)
                                               : run_steps<DType::kE4M3, DType::kE5M2>(sums, tile);
    } else {
      last_slot = plan.w_dtype == DType::kE4M3 ? run_steps<DType::kE5M2, DType::kE4M3>(sums, tile)
                                               : run_steps<DType::kE5M2, DType::kE5M2>(sums, tile);
    }
    const auto end_steps = [&] {
      next_ = next_tile(tiles_);
      if constexpr (!Formats::kPromotes) loop_.finish(sums, last_slot);
    };
    if constexpr (Formats::kFp8) {
      const TileScales<kStrips> scales(arguments_, tile, warp_);
      if (finishes) load_terms(tile, terms);
      end_steps();
      if (scales.applies(plan.x_scaling) || scales.applies(plan.w_scaling)) scales.apply(sums);
    } else {
      end_steps();
    }
    if (finishes) apply_terms(sums, terms);
    delivery_.deliver(sums, tile);
  }

  JO_DEVICE Stages stages_of(const Tile& tile) const {
    const u32 ring = ptx::matrix_position(shared().ring);
    const int skipped = skipped_rows(arguments_, tile) % kBlockRows;
    return {ring + (skipped + warp_ / 4 * kBlockRows / 2) * (kStepBytes / 16),
            ring + u32(arguments_.rows_bytes) / 16, u32(arguments_.stage_bytes) / 16};
  }

  // Returns the slot of the step that is still under way.
  template <DType kX, DType kW, int kSums>
    requires(!Formats::kPromotes)
  JO_DEVICE int run_steps(float (&sums)[kSums], const Tile& tile) {
    const int steps = arguments_.plan.steps, hand_over_step = hand_over_step_of(warp_, steps);
    const Stages stages = stages_of(tile);
    int previous_slot = -1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      loop_.template take_step<kX, kW>(sums, stages, step > 0, previous_slot);
      if (step == hand_over_step) delivery_.hand_over_held();
      previous_slot = loop_.ring.slot;
      loop_.ring.advance(arguments_.stages);
    }
    return previous_slot;
  }

  // The tensor cores keep about 14 bits of a sum of FP8 products. Here each step's is added in
  // float32, by one warpgroup while the other multiplies. They fall into that rhythm alone, and a
  // barrier that enforces it costs 4%.
  template <DType kX, DType kW, int kSums>
    requires(Formats::kPromotes)
  JO_DEVICE int run_steps(float (&sums)[kSums], const Tile& tile) {
    constexpr int kStrips = kSums / kStripSums;
    Stages stages = stages_of(tile);
    // Otherwise ptxas works these out anew in every step, from an address that it has spilled.
    stages.w = ptx::from_lane_0(stages.w);
    loaded_ = ptx::from_lane_0(address_of(shared().stage_loaded[0]));
#pragma unroll
    for (float& sum : sums) sum = 0;
    wait_for(shared().stage_loaded[loop_.ring.slot], loop_.ring.parity);
    // Were the two one array, ptxas would serialise the multiplications.
    float share[lesser(kStrips, kShareStrips) * kStripSums] = {}, odd_share[kStripSums] = {};
    StepScales scales(arguments_, tile, warp_);
#pragma unroll 1
    for (int left = arguments_.plan.steps; left > 0; --left) {
      add_share<kX, kW, 0>(sums, share, stages, scales, left);
      if constexpr (kStrips == kShareStrips + 1) {
        add_share<kX, kW, kShareStrips>(sums, odd_share, stages, scales, left);
      } else if constexpr (kStrips > kShareStrips) {
        add_share<kX, kW, kShareStrips>(sums, share, stages, scales, left);
      }
    }
    return -1;
  }

  template <DType kX, DType kW, int kFirst, int kSums, int kShareSums>
  JO_DEVICE void add_share(float (&sums)[kSums], float (&share)[kShareSums], const Stages& stages,
                           StepScales& scales, int left) {
    constexpr int kCount = kShareSums / kStripSums, kStrips = kSums / kStripSums;
    constexpr bool kEndsStep = kFirst + kCount == kStrips;
    const int slot = loop_.ring.slot;
    loop_.template start_step<kX, kW>(share, stages, kFirst, false);
    // All that the next multiplications need comes here, while these are under way.
    if constexpr (kFirst == 0) scales.advance(left);
    float factors[2 * kCount];
    scales.find(kFirst, factors);
    ptx::settle(factors);
    if constexpr (kEndsStep) {
      loop_.ring.advance(arguments_.stages);
      if (left > 1) wait_at(loaded_ + loop_.ring.slot * u32(sizeof(u64)), loop_.ring.parity);
    }
    ptx::mma_wait<0>();
    ptx::settle(share);
    if constexpr (kEndsStep) loop_.release_stage(slot);
#pragma unroll
    for (int i = 0; i < kCount * kStripSums; ++i) {
      sums[kFirst * kStripSums + i] += share[i] * factors[i / kStripSums * 2 + i % 4 / 2];
    }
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
    wait_for(shared().stage_loaded[loop_.ring.slot], loop_.ring.parity);
    if (traces()) event(tile) = {TraceKind::kTile, blockIdx.x, claimed, clock_ns(), 0};
    __syncwarp();
  }

  const Arguments& arguments_;
  const int warp_;
  Delivery<Formats::kOut, !Formats::kPromotes> delivery_;
  Cursor tiles_;
  Tile next_;
  MainLoop<false, !kTransposed> loop_;
  u32 loaded_;  // The address of the first stage's barrier, where sums are promoted.
  // One array for every width: to ptxas, sums that wgmma overwrites are live all the same.
  // Left undefined, they make CUDA 12.8 serialise the multiplications.
  float sums_[kMaxTileStrips * kStripSums] = {};
};

}  // namespace jax_overlap::sm90
