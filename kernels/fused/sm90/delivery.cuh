// How a math warp's finished sums leave its registers: through the outbox to the steward, or as
// packets. Of every eight columns, a thread holds two in one row, then the same two eight rows
// down.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/fused/sm90/block.cuh"

namespace jax_overlap::sm90 {

// A thread holds 32 sums of each strip. A panel takes 16 of its words, and so a round 32.
inline constexpr int kStripSums = 32, kPanelWords = 16, kRoundWords = kOutboxPanels * kPanelWords;
static_assert(kMaxTileStrips <= 2 * kOutboxPanels, "16-bit tiles leave in at most two rounds");

// A tile's last round waits in registers until the next tile's multiplications are under way, so
// the tensor cores never wait for the store of a 16-bit tile. That takes `kHolds`, and registers to
// spare.
template <DType kOut, bool kHolds>
class Delivery {
 public:
  JO_DEVICE Delivery(const Arguments& arguments, int warp) : arguments_(arguments), warp_(warp) {}

  template <int kSums>
  JO_DEVICE void deliver(float (&sums)[kSums], const Tile& tile) {
    skew_ = block_start(arguments_.plan, tile.block) % kSwizzleRows;
    if (arguments_.plan.pushes()) {
      arguments_.plan.wide ? push<true>(sums, tile) : push<false>(sums, tile);
      hold(0, [](int) { return 0u; });
    } else if (arguments_.plan.wide) {
      hand_over_wide(sums);
    } else {
      hand_over(sums);
    }
    if constexpr (!kHolds) hand_over_held();
  }

  JO_DEVICE void hand_over_held() {
    if (held_panels_ == 0) return;
    const auto word = [&](int i) { return held_[i]; };
    fill_outbox(
        [&] { arguments_.plan.wide ? write_floats(word) : write_pairs(held_panels_, word); });
    held_panels_ = 0;
  }

 private:
  template <int kSums>
  JO_DEVICE void hand_over(const float (&sums)[kSums]) {
    constexpr int kPanels = kSums / kStripSums, kFirstPanels = lesser(kPanels, kOutboxPanels);
    const auto packed = [&](int i) { return Word<kOut>::pack(sums + 2 * i); };
    fill_outbox([&] { write_pairs(kFirstPanels, packed); });
    hold(kPanels - kFirstPanels, [&](int i) { return packed(kRoundWords + i); });
  }

  template <int kSums>
  JO_DEVICE void hand_over_wide(const float (&sums)[kSums]) {
    constexpr int kHeld = kSums > kRoundWords ? kRoundWords : 0;
#pragma unroll
    for (int first = 0; first < kSums - kHeld; first += kRoundWords) {
      fill_outbox([&] { write_floats([&](int i) { return ptx::bits_of(sums[first + i]); }); });
    }
    hold(kHeld / kPanelWords, [&](int i) { return ptx::bits_of(sums[kSums - kHeld + i]); });
  }

  // It sets every word, so that no earlier one has to stay in its register.
  template <typename Words>
  JO_DEVICE void hold(int panels, Words word) {
    held_panels_ = panels;
#pragma unroll
    for (int i = 0; i < kRoundWords; ++i) held_[i] = i < panels * kPanelWords ? word(i) : 0;
  }

  // Sends each row to its owner's inbox, or in one hop to every rank's. Rows that only fill up an
  // owner's share are zeros. No branch here may differ between lanes: ptxas would serialise the
  // multiplications.
  template <bool kWide, int kSums>
  JO_DEVICE void push(const float (&sums)[kSums], const Tile& tile) const {
    const Plan& plan = arguments_.plan;
    Exchange& exchange = shared().exchange;
    const int split = plan.splits > 1 ? tile.block : 0;
    const int first_row = (tile.block - split) * kBlockRows + warp_ * kWarpRows;
    if (first_row >= plan.dealt_rows) return;
    const bool sound = !exchange.call.has_failed() && !stalled();
    constexpr int kPanelGroups = kPanelRowBytes / kGroupBytes;
    const int first_group = (tile.strip << kWide) * kPanelGroups;
    const int groups = min((tile.strips << kWide) * kPanelGroups,
                           ceil_div(plan.row_bytes, kGroupBytes) - first_group);
    const int stride = cell_index(plan, 0, 1, 0, 0);
    const u32 mark = mark_of(exchange.call);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (first_row + 8 * lower >= plan.dealt_rows) break;
      const int row = first_row + 8 * lower + ptx::lane() / kCellsAcross;
      const OwnedRow at = owner_of(plan, min(row, plan.dealt_rows - 1));
      const int cell = cell_index(plan, split, first_group, at.local, ptx::lane() % kCellsAcross);
      const bool sends = sound && row < plan.dealt_rows;
      const u32 mask = row < plan.total_rows ? ~0u : 0u;
#pragma unroll 1
      for (int reader = 0; reader < (plan.deals_rows ? 1 : plan.ranks); ++reader) {
        Cell* to = exchange.outgoing[at.owner + reader] + cell;
        const auto post = [&](u32 first, u32 second) {
          post_cell_if(sends, to, mark, first & mask, second & mask);
          to += stride;
        };
        const float* own = sums + 2 * lower;
        if constexpr (kWide) {
#pragma unroll
          for (int i = 0; i < kSums / 4; ++i) {
            if (i >= groups) break;
            post(ptx::bits_of(own[4 * i]), ptx::bits_of(own[4 * i + 1]));
          }
        } else {
#pragma unroll
          for (int i = 0; i < kSums / 8; ++i) {
            if (i >= groups) break;
            post(Word<kOut>::pack(own + 8 * i), Word<kOut>::pack(own + 8 * i + 4));
          }
        }
      }
    }
  }

  template <typename Write>
  JO_DEVICE void fill_outbox(Write write) {
    Shared& block = shared();
    wait_for(block.outbox_drained, parity_ ^= 1);
    write();
    // The steward's bulk stores read what these ordinary stores wrote.
    ptx::fence_engine_shared();
    __syncwarp();
    ptx::arrive_if(ptx::lane() == 0, address_of(block.outbox_filled));
  }

  // Swizzled for the row of the workspace that it goes to.
  JO_DEVICE u32 outbox_at(int panel, int row, int vector) const {
    return ptx::shared_address(shared().outbox) + u32(panel_row_offset(kBlockRows, panel, row)) +
           swizzled(row + skew_, vector);
  }

  template <typename Words>
  JO_DEVICE void write_pairs(int panels, Words word) const {
    const int row = kWarpRows * warp_ + ptx::lane() % kWarpRows;
#pragma unroll
    for (int panel = 0; panel < kOutboxPanels; ++panel) {
      if (panel >= panels) break;
#pragma unroll
      for (int i = 0; i < kPanelWords / 4; ++i) {
        const int first = panel * kPanelWords + 4 * i;
        ptx::store_matrices(outbox_at(panel, row, 2 * i + ptx::lane() / kWarpRows),
                            {word(first), word(first + 1), word(first + 2), word(first + 3)});
      }
    }
  }

  // One strip, as two panels.
  template <typename Words>
  JO_DEVICE void write_floats(Words word) const {
    const int row = kWarpRows * warp_ + ptx::lane() / 4, across = ptx::lane() % 4;
#pragma unroll
    for (int eighth = 0; eighth < 8; ++eighth) {
      const u32 to = outbox_at(eighth / 4, row, eighth % 4 * 2 + across / 2) + across % 2 * 8;
      ptx::store_words(to, word(4 * eighth), word(4 * eighth + 1));
      ptx::store_words(to + 8 * kPanelRowBytes, word(4 * eighth + 2), word(4 * eighth + 3));
    }
  }

  const Arguments& arguments_;
  const int warp_;
  u32 parity_ = 0;
  int skew_ = 0;
  u32 held_[kRoundWords];
  int held_panels_ = 0;
};

}  // namespace jax_overlap::sm90
