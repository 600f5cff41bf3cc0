// The grouped kernel's loader. It is a whole warp, since the copy engine cannot gather: its lanes
// copy the operand that follows `rows`, and swizzle it as the engine would.
#pragma once

#include "kernels/fused/sm90/grouped/block.cuh"
#include "kernels/fused/sm90/loader.cuh"

namespace jax_overlap::sm90 {

// A stage is full once the engine's bytes have come, and each lane's copies if there are any.
template <Grouped kKind>
inline constexpr int kFillers = kKind == Grouped::kCombine ? 1 : 1 + 32;

template <Grouped kKind, bool kTransposed>
class GroupedLoader {
 public:
  JO_DEVICE explicit GroupedLoader(const GroupedArguments& arguments)
      : arguments_(arguments), plan_(arguments.plan) {}

  JO_DEVICE void run() {
    for (; await_tile(tiles_) != 0; tiles_.advance(kTileSlots)) {
      tile_ = grouped_shared().tiles[tiles_.slot];
      if constexpr (is_local(kKind)) {
        if (!load_rows()) return;
      } else {
        if (!load_depth()) return;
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
  // One copy by the whole warp covers this many rows of a strip.
  static constexpr int kRowsPerCopy = 32 * kVectorBytes / kStepBytes;
  static constexpr int kXStrips = kBlockRows / kStripColumns;

  JO_DEVICE static int row_of_copy(int copy) { return copy * kRowsPerCopy + ptx::lane() / 8; }

  // Calls fill(step, the stage's address, its barrier) once each step's stage is free. It must
  // start with ptx::elected(), which joins the lanes: one that lagged could miss a whole phase.
  template <typename Fill>
  JO_DEVICE bool each_step(Fill fill) {
    Shared& block = shared();
    const int claim_at = claim_step(tile_);
    int ready = kKind == Grouped::kDispatch ? 0 : tile_.steps;
#pragma unroll 1
    for (int step = 0; step < tile_.steps; ++step, ring_.advance(kGroupedStages)) {
      if (step == ready) {
        if (ptx::lane() == 0) ready = await_step(grouped_shared().ready_steps[tiles_.slot], step);
        __syncwarp();
        if ((ready = ptx::from_lane_0(ready)) == step) return false;
      }
      if (!wait_for(block.stage_consumed[ring_.slot], ring_.parity ^ 1)) return false;
      const u32 loaded = address_of(block.stage_loaded[ring_.slot]);
      fill(step, ptx::shared_address(block.ring) + ring_.slot * kGroupedStageBytes, loaded);
      if constexpr (kFillers<kKind> > 1) ptx::arrive_after_copies(loaded);
      __syncwarp();
      ptx::arrive_in_cluster_if(step == claim_at && ptx::lane() == 0,
                                ptx::in_block(address_of(block.tile_wanted), 0));
    }
    return true;
  }

  // By one lane. A strip that does not exist repeats the first, which is faster to load than zeros.
  template <int kStrips>
  JO_DEVICE void load_strips(u32 to, const TensorMap& map, int first, int width, int depth,
                             int matrix, u32 loaded) const {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const int column = first + (first + i * kStripColumns < width ? i * kStripColumns : 0);
      const int inner = kTransposed ? depth : column, outer = kTransposed ? column : depth;
      const u32 strip = to + i * kStageStripBytes;
      if (!tile_.paired) {
        ptx::load_box_of<false>(strip, &map, inner, outer, matrix, loaded);
      } else if (i % kClusterBlocks == ptx::block_in_cluster()) {
        ptx::load_box_of<true>(strip, &map, inner, outer, matrix, loaded);
      }
    }
  }

  // Copies `rows` rows of kStrips strips, from `column` on, and zeros for the rest of kRows. Copy
  // i's row of `matrix` is source(i).
  template <int kRows, int kStrips, typename Source>
  JO_DEVICE static void copy_strips(u32 to, const void* matrix, int column, int width, int rows,
                                    Source source) {
    constexpr int kPeriod = kSwizzleRows / kRowsPerCopy;
    const int vector = ptx::lane() % 8, own_rows = ptx::worked_out_now(rows - row_of_copy(0));
    const u32 pitch = width * kOperandBytes, byte = column * kOperandBytes + vector * kVectorBytes;
    // Left to itself, ptxas spends a dozen instructions on each copy's addresses.
    const std::byte* from = ptx::worked_out_now(static_cast<const std::byte*>(matrix) + byte);
    u32 places[kPeriod];
#pragma unroll
    for (int i = 0; i < kPeriod; ++i) {
      const int row = row_of_copy(i);
      places[i] = ptx::worked_out_now(to + row * kStepBytes + swizzled(row, vector));
    }
#pragma unroll
    for (int i = 0; i < kRows / kRowsPerCopy; ++i) {
      const std::byte* start = from + u64(source(i)) * pitch;
      const u32 place = places[i % kPeriod] + i / kPeriod * kSwizzleRows * kStepBytes;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        ptx::copy_vector(place + strip * kStageStripBytes, start + strip * kStepBytes,
                         i * kRowsPerCopy < own_rows && byte + strip * kStepBytes < pitch);
      }
    }
  }

  // A block of rows by an expert's weight. A combine's box may run on into other experts' rows,
  // whose results nothing stores.
  JO_DEVICE bool load_depth() {
    constexpr bool kGathers = kKind == Grouped::kDispatch;
    const int row = tile_.first - skipped_rows(arguments_, tile_);
    const u32 bytes =
        kMaxTileStrips * kStageStripBytes + (kGathers ? 0 : arguments_.box_rows * kStepBytes);
    u32 tokens[kBlockRows / kRowsPerCopy];
    if constexpr (kGathers) {
#pragma unroll
      for (int i = 0; i < kBlockRows / kRowsPerCopy; ++i) {
        tokens[i] = grouped_shared().tokens[row_of_copy(i)];
      }
    }
    return each_step([&](int step, u32 stage, u32 loaded) {
      const int depth = step * kStepDepth;
      if (ptx::elected()) {
        ptx::arrive_expecting(loaded, bytes);
        if (!kGathers) ptx::load_box_of<false>(stage, &arguments_.x, depth, row, 0, loaded);
        load_strips<kMaxTileStrips>(stage + kGroupedRowsBytes, arguments_.w, tile_.column, plan_.n,
                                    depth, tile_.expert, loaded);
      }
      __syncwarp();
      if constexpr (kGathers) {
        copy_strips<kBlockRows, 1>(stage, arguments_.operands.gathered, depth, plan_.k, tile_.count,
                                   [&](int i) { return tokens[i]; });
      }
    });
  }

  // One operand of dw.
  struct Side {
    int offset;  // In a stage.
    const void* matrix;
    int column, width;
  };

  // In dw the steps go down an expert's rows. A short last step is copied on both sides: the engine
  // would bring other rows, and zero times their NaN is NaN.
  JO_DEVICE bool load_rows() {
    constexpr bool kGathersX = kKind == Grouped::kTokensByRows;
    constexpr int kGathered = kGathersX ? kXStrips : kMaxTileStrips;
    constexpr int kDense = kXStrips + kMaxTileStrips - kGathered;
    const Side x{0, arguments_.operands.x, tile_.x_column, plan_.k};
    const Side w{kGroupedRowsBytes, arguments_.operands.w, tile_.column, plan_.n};
    const Side gathered = kGathersX ? x : w, dense = kGathersX ? w : x;

    // Two tokens to a lane, for this step and the next. Loading them takes about a step.
    const u32* posted = grouped_shared().tokens + ptx::lane();
    u32 now[] = {posted[0], posted[32]}, next[] = {posted[64], posted[96]};
    return each_step([&](int step, u32 stage, u32 loaded) {
      const int done = step * kStepDepth, rows = tile_.count - done;
      const bool whole = rows >= kStepDepth;
      if (ptx::elected()) {
        ptx::arrive_expecting(loaded, whole ? kDense * kStageStripBytes : 0);
        if (whole) {
          load_strips<kDense>(stage + dense.offset, kGathersX ? arguments_.w : arguments_.x,
                              dense.column, dense.width, tile_.first + done, 0, loaded);
        }
      }
      __syncwarp();
      copy_strips<kStepDepth, kGathered>(
          stage + gathered.offset, gathered.matrix, gathered.column, gathered.width, rows,
          [&](int i) { return __shfl_sync(ptx::kAllLanes, now[i / 8], row_of_copy(i % 8)); });
      if (!whole) {
        copy_strips<kStepDepth, kDense>(stage + dense.offset, dense.matrix, dense.column,
                                        dense.width, rows,
                                        [&](int i) { return tile_.first + done + row_of_copy(i); });
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        now[i] = in_range(plan_, next[i]);
        next[i] = token_of(arguments_, tile_, done + 2 * kStepDepth + 32 * i + ptx::lane());
      }
    });
  }

  const GroupedArguments& arguments_;
  const grouped::Plan& plan_;
  grouped::Tile tile_;
  Cursor tiles_, ring_;
};

}  // namespace jax_overlap::sm90
