// The grouped kernel's loaders. They are whole warps, since the copy engine cannot gather: lanes
// copy the operand that follows `rows`.
#pragma once

#include "kernels/fused/sm90/grouped/block.cuh"
#include "kernels/fused/sm90/grouped/copier.cuh"
#include "kernels/fused/sm90/loader.cuh"

namespace jax_overlap::sm90 {

// One warp could not keep up with dw, whose rows change in every step. There the movers, which have
// no transfers, copy for the loader.
template <Grouped kKind>
inline constexpr int kLoaders = is_local(kKind) ? 1 + kMoverWarps : 1;

// A stage is full once the engine's bytes have come, and each lane's copies if there are any.
template <Grouped kKind>
inline constexpr int kFillers =
    1 + 32 * (is_local(kKind) ? kMoverWarps : kKind == Grouped::kDispatch);

template <Grouped kKind, bool kTransposed>
class GroupedLoader {
 public:
  JO_DEVICE explicit GroupedLoader(const GroupedArguments& arguments)
      : arguments_(arguments), plan_(arguments.plan) {}

  // For the loader's warp, and in dw for the movers' too.
  JO_DEVICE void run(int warp) {
    for (; await_tile(tiles_) != 0; tiles_.advance(kTileSlots)) {
      tile_ = grouped_shared().tiles[tiles_.slot];
      if constexpr (is_local(kKind)) {
        if (!(warp == kLoaderWarp ? load_rows() : copy_rows(warp - kFirstMoverWarp))) return;
      } else {
        if (!(kKind == Grouped::kDispatch ? load_dispatch() : load_combine())) return;
      }
      __syncwarp();
      release_tile_if(ptx::lane() == 0, tiles_);
    }
    // The other block's math warps signal these barriers, so this block must outlast them.
#pragma unroll 1
    for (int i = 0; i < kGroupedStages; ++i, ring_.advance(kGroupedStages)) {
      wait_for(shared().stage_consumed[ring_.slot], ring_.parity ^ 1);
    }
  }

 private:
  // Calls fill(the stage's address, its barrier) once the step's stage is free. If not every lane
  // arrives at that barrier, it must start with ptx::elected(), which joins the lanes: one that
  // lagged could miss a whole phase.
  template <typename Fill>
  JO_DEVICE bool take_step(int step, Fill fill) {
    Shared& block = shared();
    if (!wait_for(block.stage_consumed[ring_.slot], ring_.parity ^ 1)) return false;
    fill(ptx::shared_address(block.ring) + ring_.slot * kGroupedStageBytes,
         address_of(block.stage_loaded[ring_.slot]));
    __syncwarp();
    ptx::arrive_in_cluster_if(step == claim_step(tile_) && ptx::lane() == 0,
                              ptx::in_block(address_of(block.tile_wanted), 0));
    ring_.advance(kGroupedStages);
    return true;
  }

  template <typename Step>
  JO_DEVICE bool each_step(Step take, int stride = 1) const {
#pragma unroll 1
    for (int step = 0; step < tile_.steps; step += stride) {
      if (!take(step)) return false;
    }
    return true;
  }

  // By one lane. A strip that does not exist repeats the first, which is faster to load than zeros.
  template <int kStrips>
  JO_DEVICE void load_strips(u32 to, const TensorMap& map, int first, int width, int depth,
                             int matrix, u32 loaded) const {
    const auto load = [&]<bool kToBoth>(int strip) {
      const int column =
          first + (first + strip * kStripColumns < width ? strip * kStripColumns : 0);
      ptx::load_box_of<kToBoth>(to + strip * kStageStripBytes, &map, kTransposed ? depth : column,
                                kTransposed ? column : depth, matrix, loaded);
    };
    if (tile_.paired) {
#pragma unroll
      for (int i = 0; i < kStrips; i += kClusterBlocks) {
        load.template operator()<true>(i + ptx::block_in_cluster());
      }
    } else {
#pragma unroll
      for (int i = 0; i < kStrips; ++i) load.template operator()<false>(i);
    }
  }

  // By one lane.
  JO_DEVICE void load_weight(int step, u32 stage, u32 loaded, u32 other_bytes) const {
    ptx::arrive_expecting(loaded, kMaxTileStrips * kStageStripBytes + other_bytes);
    load_strips<kMaxTileStrips>(stage + kGroupedRowsBytes, arguments_.w, tile_.column, plan_.n,
                                step * kStepDepth, tile_.expert, loaded);
  }

  // Its box may run on into other experts' rows, whose results nothing stores.
  JO_DEVICE bool load_combine() {
    const int row = tile_.first - skipped_rows(arguments_, tile_);
    return each_step([&](int step) {
      return take_step(step, [&](u32 stage, u32 loaded) {
        if (!ptx::elected()) return;
        load_weight(step, stage, loaded, arguments_.box_rows * kStepBytes);
        ptx::load_box_of<false>(stage, &arguments_.x, step * kStepDepth, row, 0, loaded);
      });
    });
  }

  // Working out the addresses takes as long as the copies, so several steps share them.
  JO_DEVICE bool load_dispatch() {
    constexpr int kSharing = grouped::kRunBytes / kStepBytes;  // So they are in one slice.
    RowCopier<kBlockRows, 1> gathered(0, arguments_.operands.gathered, 0, plan_.k);
    u32 tokens[kBlockRows / 32];
#pragma unroll
    for (int i = 0; i < kBlockRows / 32; ++i) {
      tokens[i] = grouped_shared().tokens[32 * i + ptx::lane()];
    }
    int ready = 0;
    const auto take_steps = [&](int first) {
      if (first == ready) {
        ready = await_step<true>(grouped_shared().ready_steps[tiles_.slot], first);
        if (ready == first) return false;
      }
      gathered.aim(tokens, first);
#pragma unroll
      for (int i = 0; i < kSharing && first + i < tile_.steps; ++i) {
        const auto fill = [&](u32 stage, u32 loaded) {
          if (ptx::elected()) load_weight(first + i, stage, loaded, 0);
          __syncwarp();
          gathered.copy(stage, i);
          ptx::arrive_after_copies(loaded);
        };
        if (!take_step(first + i, fill)) return false;
      }
      return true;
    };
    return each_step(take_steps, kSharing);
  }

  // In dw the steps go down an expert's rows. One operand is gathered, and the other dense.
  static constexpr bool kGathersX = kKind == Grouped::kTokensByRows;
  static constexpr int kXStrips = kBlockRows / kStripColumns;

  template <bool kOfX>
  struct Side {
    static constexpr int kStrips = kOfX ? kXStrips : kMaxTileStrips;
    static constexpr int kPlace = kOfX ? 0 : kGroupedRowsBytes;

    const void* matrix;
    int column, width;

    JO_DEVICE RowCopier<32, kStrips> copier(int first_row) const {
      return {u32(kPlace + first_row * kStepBytes), matrix, column, width};
    }
  };

  template <bool kOfX>
  JO_DEVICE Side<kOfX> side() const {
    if (kOfX) return {arguments_.operands.x, tile_.x_column, plan_.k};
    return {arguments_.operands.w, tile_.column, plan_.n};
  }

  // A short last step is copied on both sides: the engine would bring other rows, and zero times
  // their NaN is NaN.
  JO_DEVICE bool is_whole(int step) const { return tile_.count >= (step + 1) * kStepDepth; }

  JO_DEVICE bool load_rows() {
    using Dense = Side<!kGathersX>;
    const Dense dense = side<!kGathersX>();
    const TensorMap& map = kGathersX ? arguments_.w : arguments_.x;
    return each_step([&](int step) {
      return take_step(step, [&](u32 stage, u32 loaded) {
        if (!ptx::elected()) return;
        ptx::arrive_expecting(loaded, is_whole(step) ? Dense::kStrips * kStageStripBytes : 0);
        if (!is_whole(step)) return;
        load_strips<Dense::kStrips>(stage + Dense::kPlace, map, dense.column, dense.width,
                                    tile_.first + step * kStepDepth, 0, loaded);
      });
    });
  }

  // Each mover copies 32 rows of a step. A lane loads one row's token, two steps ahead.
  JO_DEVICE bool copy_rows(int mover) {
    static_assert(32 * kMoverWarps == kStepDepth);
    const int first_row = 32 * mover, own_row = first_row + ptx::lane();
    auto gathered = side<kGathersX>().copier(first_row);
    u32 now = grouped_shared().tokens[own_row],
        next = grouped_shared().tokens[kStepDepth + own_row];
    return each_step([&](int step) {
      gathered.aim({now});
      now = in_range(plan_, next);
      next = token_of(arguments_, tile_, (step + 2) * kStepDepth + own_row);
      return take_step(step, [&](u32 stage, u32 loaded) {
        if (is_whole(step)) {
          gathered.copy(stage);
        } else {
          const int done = step * kStepDepth + first_row;
          auto dense = side<!kGathersX>().copier(first_row);
          dense.aim({u32(tile_.first + done + ptx::lane())});
          gathered.copy_first(tile_.count - done, stage);
          dense.copy_first(tile_.count - done, stage);
        }
        ptx::arrive_after_copies(loaded);
      });
    });
  }

  const GroupedArguments& arguments_;
  const grouped::Plan& plan_;
  grouped::Tile tile_;
  Cursor tiles_, ring_;
};

}  // namespace jax_overlap::sm90
