// The fused kernel's roles on host threads. Queues, flags, counters and faults are the real
// schedule.h and protocol.h. Data is plain memory at the kernel's addresses, but only one word for
// each row of a strip or slice, so ThreadSanitizer sees every hand-over.
#pragma once

#include <algorithm>
#include <functional>
#include <thread>
#include <vector>

#include "kernels/fused/schedule.h"
#include "kernels/protocol/protocol.h"
#include "tests/protocol/host/expect.h"

namespace jax_overlap {

using Word = u64;
inline constexpr Word kNan = ~Word{0};

// A wait that the controls leave out.
enum class Wait {
  kNone,
  kSteward,
  kMover,
  kStaged,
  kArrival,
  kPartial,
  kInbox,
  kSummed,
  kShares,
  kRealignment
};

// One rank's call.
struct Launch {
  const Plan& plan;
  Group* group;
  int position;
  u64 workspace_bytes;
  // A gather's x, by the GEMM's row and slice. A reduction's partial product, by row and strip.
  std::function<Word(int row, int column)> input;
  std::function<void()> before_work;  // Before each tile and transfer.
  Wait omitted = Wait::kNone;
  std::vector<Word> gathered{}, out{};
  std::vector<Word> stand_in{};  // A word for each piece, if an input is misaligned.
};

// One cluster. It has a thread for the tiles, which later joins in the transfers, and a mover.
class HostCluster {
 public:
  explicit HostCluster(Launch& launch) : launch_(launch), plan_(launch.plan) {}

  void run(int clusters) {
    begin_call(call_, launch_.group, plan_.ranks, plan_.signature, launch_.position);
    const int order = entry_order(launch_.group);
    if (!launch_.stand_in.empty()) realign();
    std::thread mover([&] {
      if (order < plan_.movers) run_transfers();
    });
    run_tiles(order == 0);
    run_transfers();
    mover.join();
    const Departure departure = leave_call(call_, clusters);
    if (departure.last) tidy_up(departure.failed);
  }

 private:
  bool gathers() const { return plan_.collective == Collective::kAllGather; }
  bool omits(Wait wait) const { return launch_.omitted == wait; }
  static int claim(u32& queue) { return within_rank(queue).fetch_add(1, kRelaxed); }

  void realign() {
    for (int piece; (piece = claim_realignment(call_)) < kRealignedPieces;) {
      launch_.before_work();
      launch_.stand_in[piece] = 1;
      count_realignment(call_);
    }
    if (!omits(Wait::kRealignment)) await_realignment(call_);
    const auto copied = std::ranges::count(launch_.stand_in, 1);
    EXPECT(copied == kRealignedPieces || call_.has_failed() || omits(Wait::kRealignment));
  }

  bool await_peers() {
    if (within_block(peers_entered_).load(kAcquire)) return true;
    if (call_.has_failed()) return false;
    for (int peer = 0; peer < plan_.ranks; ++peer) {
      if (peer != call_.rank && !await_signature(call_, peer)) return false;
    }
    within_block(peers_entered_).store(1, kRelease);
    return true;
  }

  void flag_peers(int index) {
    release_data();
    for (int peer = 0; peer < plan_.ranks; ++peer) {
      if (peer != call_.rank) post_flag(call_, Channel::kWorkspace, peer, index);
    }
  }

  // ---- Addresses ----

  Word& word_at(std::byte* base, u64 offset) const {
    EXPECT(offset + sizeof(Word) <= (plan_.one_hop ? kInboxSlotBytes : launch_.workspace_bytes));
    return *reinterpret_cast<Word*>(base + offset);
  }
  Word& staged(int owner, int local, int slice) const {
    return word_at(call_.workspace[owner], u64(local) * plan_.row_bytes + slice * kSliceBytes);
  }
  Word& partial(std::byte* base, int row, int strip) const {
    return word_at(base, partial_offset(plan_.total_rows, strip, row, 0));
  }
  Word& gathered(int row, int slice) const {
    return launch_.gathered.at(u64(row) * plan_.slices + slice);
  }
  Word& out(int row, int strip) const { return launch_.out.at(u64(row) * plan_.strips + strip); }

  // ---- Tiles ----

  void run_tiles(bool first) {
    bool may_store = !call_.has_failed();
    for (int peer = 0; first && may_store && peer < plan_.ranks; ++peer) {
      if (peer != call_.rank) post_signature(call_, peer);
    }
    if (!gathers() && !plan_.one_hop && !omits(Wait::kSteward)) may_store = await_peers();
    while (!call_.has_failed()) {
      const int ticket = claim(launch_.group->next_tile);
      if (ticket >= plan_.tile_pairs) return;
      for (int half = 0; half < kClusterBlocks; ++half) {
        const Tile tile = tile_at(plan_, call_.rank, ticket, half);
        if (tile.block >= plan_.blocks || !may_store) continue;
        launch_.before_work();
        gathers() ? gather_tile(tile) : partial_tile(tile);
      }
    }
  }

  template <typename Visit>
  void for_each_word(const Tile& tile, Visit visit) const {
    const int end = lesser((tile.block + 1) * kBlockRows, plan_.total_rows);
    for (int row = tile.block * kBlockRows; row < end; ++row) {
      for (int strip = tile.strip; strip < strip_end(tile); ++strip) visit(row, strip);
    }
  }
  int strip_end(const Tile& tile) const { return lesser(tile.strip + tile.strips, plan_.strips); }

  // An output word is the sum of its row of x.
  void gather_tile(const Tile& tile) {
    const bool own = lies_in_own_shard(plan_, call_.rank, tile.block);
    for (int slice = 0; slice < plan_.slices; ++slice) {
      const auto arrived = [&] {
        return own || omits(Wait::kArrival) ||
               arrivals(call_, arrival_counter(plan_, tile.block, slice)) == kGatherPiecesPerBlock;
      };
      if (!await(call_, local_timeout_ns(call_), FaultKind::kStalled, call_.rank, arrived)) return;
      for_each_word(tile, [&](int row, int strip) {
        out(row, strip) += own ? launch_.input(row, slice) : gathered(row, slice);
      });
    }
  }

  void partial_tile(const Tile& tile) {
    // Of several ranges of K, the first carries the whole product.
    const int split = plan_.splits > 1 ? tile.block : 0;
    for (int reader = 0; reader < (plan_.one_hop ? plan_.ranks : 1); ++reader) {
      std::byte* base = plan_.one_hop ? inbox_at(call_, reader) : call_.workspace[call_.rank];
      for_each_word({tile.block - split, tile.strip, tile.strips}, [&](int row, int strip) {
        partial(base + split_offset(plan_, split), row, strip) =
            split == 0 ? launch_.input(row, strip) : 0;
      });
    }
    release_data();
    for (int strip = tile.strip; strip < strip_end(tile); ++strip) {
      for (int reader = 0; plan_.one_hop && reader < plan_.ranks; ++reader) {
        post_flag(call_, Channel::kInbox, reader, partial_flag(plan_, tile.block, strip));
      }
      for (int row = 0; !plan_.one_hop && row < kBlockRows; ++row) {
        flag_share(share_from(plan_, tile.block * kBlockRows + row), strip);
      }
    }
  }

  void flag_share(const ChunkShare& share, int strip) {
    if (share.rows == 0) return;
    if (share.rows != share.chunk_rows && !omits(Wait::kShares)) {
      const int counter = partial_counter(plan_, share.owner, share.chunk, strip);
      if (!finishes_chunk(call_, counter, share.rows, share.chunk_rows)) return;
      release_data();
    }
    post_flag(call_, Channel::kWorkspace, share.owner, partial_flag(plan_, share.chunk, strip));
  }

  // ---- Transfers ----

  void run_transfers() {
    int ticket = claim(launch_.group->next_transfer);
    if (!omits(Wait::kMover) && !await_peers()) return;
    for (; ticket < plan_.transfers; ticket = claim(launch_.group->next_transfer)) {
      launch_.before_work();
      const Transfer transfer = transfer_at(plan_, call_.rank, ticket);
      if (transfer.kind == TransferKind::kStage) stage(transfer);
      if (transfer.kind == TransferKind::kPull && !pull(transfer)) return;
      if (transfer.kind == TransferKind::kSum && !sum(transfer)) return;
      if (transfer.kind == TransferKind::kSpread && !spread(transfer)) return;
    }
  }

  void stage(const Transfer& transfer) {
    const int end = lesser(transfer.row + kGatherRows, plan_.owned_rows);
    for (int local = transfer.row; local < end; ++local) {
      staged(call_.rank, local, transfer.column) =
          launch_.input(row_of(plan_, call_.rank, local), transfer.column);
    }
    flag_peers(staged_flag(plan_, transfer.row, transfer.column));
  }

  bool pull(const Transfer& transfer) {
    const int slice = transfer.column, end = lesser(transfer.row + kGatherRows, plan_.total_rows);
    for (int row = transfer.row; row < end; ++row) {
      const OwnedRow source = owner_of(plan_, row);
      const bool remote = source.owner != call_.rank;
      const int flag = staged_flag(plan_, source.local, slice);
      if (remote && !omits(Wait::kStaged) &&
          !await_flag(call_, Channel::kWorkspace, source.owner, flag)) {
        return false;
      }
      gathered(row, slice) =
          remote ? staged(source.owner, source.local, slice) : launch_.input(row, slice);
    }
    count_arrival(call_, arrival_counter(plan_, transfer.row / kBlockRows, slice));
    return true;
  }

  // Calls visit(local row, the GEMM's row) for an owner's rows of a piece.
  template <typename Visit>
  void for_each_row(const Transfer& transfer, int owner, Visit visit) const {
    const int end = lesser(transfer.row + plan_.piece_rows, plan_.owned_rows);
    for (int local = transfer.row; local < end; ++local) {
      if (const int row = row_of(plan_, owner, local); row < plan_.total_rows) visit(local, row);
    }
  }

  bool sum(const Transfer& transfer) {
    const int strip = transfer.column;
    const Channel channel = plan_.one_hop ? Channel::kInbox : Channel::kWorkspace;
    const bool waits = !omits(plan_.one_hop ? Wait::kInbox : Wait::kPartial);
    const int sources = plan_.ranks * plan_.splits;
    for (int source = 0; waits && source < sources; ++source) {
      const int flag = partial_flag(plan_, transfer.row / kBlockRows + source / plan_.ranks, strip);
      if (!await_flag(call_, channel, source % plan_.ranks, flag)) return false;
    }
    const bool spreads = plan_.transfers > plan_.sums;
    for_each_row(transfer, call_.rank, [&](int local, int row) {
      Word total = 0;
      for (int source = 0; source < sources; ++source) {
        const int writer = source % plan_.ranks;
        std::byte* base = plan_.one_hop ? inbox_from(call_, writer) : call_.workspace[writer];
        total += partial(base + split_offset(plan_, source / plan_.ranks), row, strip);
      }
      out(plan_.collective == Collective::kReduceScatter ? local : row, strip) = total;
      if (spreads) partial(call_.workspace[call_.rank], row, strip) = total;
    });
    if (spreads) flag_peers(summed_flag(plan_, transfer.piece));
    return true;
  }

  bool spread(const Transfer& transfer) {
    const int strip = transfer.column, flag = summed_flag(plan_, transfer.piece);
    for (int peer = 0; peer < plan_.ranks; ++peer) {
      if (peer == call_.rank) continue;
      if (!omits(Wait::kSummed) && !await_flag(call_, Channel::kWorkspace, peer, flag))
        return false;
      for_each_row(transfer, peer, [&](int, int row) {
        out(row, strip) = partial(call_.workspace[peer], row, strip);
      });
    }
    return true;
  }

  void tidy_up(bool failed) {
    if (gathers() && call_.own != nullptr) {
      std::fill_n(call_.rows_done, plan_.blocks * plan_.slices, 0);
    }
    if (!failed) return;
    std::fill(launch_.out.begin(), launch_.out.end(), kNan);
    std::fill(launch_.gathered.begin(), launch_.gathered.end(), kNan);
  }

  Launch& launch_;
  const Plan& plan_;
  Call call_;
  int peers_entered_ = 0;
};

// Returns when the kernel has ended. In a crowded device the clusters run one after another.
inline void run_kernel(Launch& launch, int clusters, bool crowded) {
  const Plan& plan = launch.plan;
  const u64 rows =
      plan.collective == Collective::kReduceScatter ? plan.owned_rows : plan.total_rows;
  launch.out.assign(rows * plan.strips, 0);
  launch.gathered.assign(rows * plan.slices, 0);
  std::vector<std::jthread> running;
  for (int i = 0; i < clusters; ++i) {
    if (crowded) running.clear();
    running.emplace_back([&] { HostCluster(launch).run(clusters); });
  }
}

}  // namespace jax_overlap
