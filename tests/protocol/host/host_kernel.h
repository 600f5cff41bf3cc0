// The fused kernel's roles on host threads. Queues, flags, counters and faults are the real
// schedule.h and protocol.h. Data is plain memory at the kernel's addresses, but only one word for
// each row of a panel or slice, so ThreadSanitizer sees every hand-over.
#pragma once

#include <algorithm>
#include <functional>
#include <thread>
#include <vector>

#include "kernels/fused/schedule.h"
#include "kernels/protocol/packets.h"
#include "tests/protocol/host/expect.h"

namespace jax_overlap {

using Word = u64;
inline constexpr Word kNan = ~Word{0};

// A step that the controls leave out.
enum class Step {
  kNone,
  kSteward,
  kStager,
  kStaged,
  kArrival,
  kPartial,
  kInbox,
  kSecondHop,
  kClearing,
  kAbort,
  kSummed,
  kShares,
  kRealignment
};

// Where the ranks split K, a slice may have several owners, so every vector has a word.
inline int word_spacing(const Plan& plan) { return plan.hidden ? kVectorBytes : kSliceBytes; }

inline int gathered_words(const Plan& plan) {
  return plan.gathers() ? ceil_div(plan.row_bytes, word_spacing(plan)) : 0;
}

inline int output_words(const Plan& plan) {
  if (plan.pushes()) return plan.cells / plan.owned_rows;
  return plan.gathers() ? plan.strips : plan.own_strips << plan.wide;
}

// One rank's call.
struct Launch {
  const Plan& plan;
  Group* group;
  int position;
  u64 workspace_bytes;
  // A gather's x, by the GEMM's row and byte. A partial product, by row and panel or cell.
  std::function<Word(int row, int column)> input;
  std::function<void()> before_work;  // Before each tile and transfer.
  Step omitted = Step::kNone;
  bool movers_idle = false;  // Transfers are left until the tiles have run out.
  std::vector<Word> gathered{}, out{};
  std::vector<Word> stand_in{};  // A word for each piece, if an input is misaligned.
};

// One cluster. It has a thread for the tiles, which later joins in the transfers, and two movers.
class HostCluster {
 public:
  explicit HostCluster(Launch& launch) : launch_(launch), plan_(launch.plan) {}

  void run(int clusters) {
    begin_call(call_, launch_.group, plan_.ranks, plan_.signature, launch_.position);
    const int order = entry_order(launch_.group);
    if (!launch_.stand_in.empty()) realign();
    const int movers = launch_.movers_idle ? 0 : plan_.movers;
    std::thread mover([&] {
      if (order < movers) run_transfers();
    });
    std::thread stager([&] {
      if (order < plan_.stagers) run_stages();
      if (clusters + order < movers) run_transfers();
    });
    run_tiles(order == 0);
    if (plan_.pushes() && await_peers() && !omits(Step::kAbort)) heed_abort(call_);
    run_transfers();
    mover.join();
    stager.join();
    const Departure departure =
        leave_call(call_, clusters, plan_.pushes() ? Writes::kProven : Writes::kUnproven);
    if (departure.last) tidy_up(departure.failed);
  }

 private:
  bool gathers() const { return plan_.gathers(); }
  bool omits(Step step) const { return launch_.omitted == step; }
  static int claim(u32& queue) { return within_rank(queue).fetch_add(1, kRelaxed); }

  void realign() {
    for (int piece; (piece = claim_realignment(call_)) < kRealignedPieces;) {
      launch_.before_work();
      launch_.stand_in[piece] = 1;
      count_realignment(call_);
    }
    if (!omits(Step::kRealignment)) await_realignment(call_);
    const auto copied = std::ranges::count(launch_.stand_in, 1);
    EXPECT(copied == kRealignedPieces || call_.has_failed() || omits(Step::kRealignment));
  }

  bool await_peers() {
    if (within_cta(peers_entered_).load(kAcquire)) return true;
    if (call_.has_failed()) return false;
    for (int peer = 0; peer < plan_.ranks; ++peer) {
      if (peer != call_.rank && !await_signature(call_, peer)) return false;
    }
    within_cta(peers_entered_).store(1, kRelease);
    return true;
  }

  void flag_peers(int index) {
    release_data();
    for (int peer = 0; peer < plan_.ranks; ++peer) {
      if (peer != call_.rank) post_flag(call_, peer, index);
    }
  }

  // ---- Addresses ----

  Word& word_at(int owner, u64 offset) const {
    EXPECT(offset + sizeof(Word) <= launch_.workspace_bytes);
    return *reinterpret_cast<Word*>(call_.workspace[owner] + offset);
  }
  Word& staged(const ShardPlace& at) const {
    return word_at(at.owner, u64(at.row) * plan_.shard_row_bytes.value + at.byte);
  }
  Word& partial(int writer, int row, int panel) const {
    return word_at(writer, partial_offset(plan_.total_rows, panel, row, 0));
  }
  Word& gathered(int row, int byte) const {
    return launch_.gathered.at(u64(row) * gathered_words(plan_) + byte / word_spacing(plan_));
  }
  Word& out(int row, int column) const {
    return launch_.out.at(u64(row) * output_words(plan_) + column);
  }

  // Calls visit(byte) for each word of a slice, in a row of `row_bytes`.
  void for_each_word(int slice, int row_bytes, auto visit) const {
    const int end = lesser((slice + 1) * kSliceBytes, row_bytes);
    for (int byte = slice * kSliceBytes; byte < end; byte += word_spacing(plan_)) visit(byte);
  }

  // ---- Tiles ----

  void run_tiles(bool first) {
    bool may_store = !call_.has_failed();
    for (int peer = 0; first && may_store && peer < plan_.ranks; ++peer) {
      if (peer != call_.rank) post_signature(call_, peer);
    }
    if (!gathers() && !plan_.pushes() && !omits(Step::kSteward)) may_store = await_peers();
    while (!call_.has_failed()) {
      const int ticket = claim(launch_.group->next_tile);
      if (ticket >= plan_.tile_pairs) return;
      for (int half = 0; half < kClusterCtas; ++half) {
        const Tile tile = tile_at(plan_, call_.rank, ticket, half);
        if (tile.block >= plan_.blocks || !may_store) continue;
        launch_.before_work();
        gathers() ? gather_tile(tile) : plan_.pushes() ? push_tile(tile) : partial_tile(tile);
      }
    }
  }

  int row_end(int block) const { return lesser(block_end(plan_, block), plan_.total_rows); }
  int strip_end(const Tile& tile) const { return lesser(tile.strip + tile.strips, plan_.strips); }

  // An output word is the sum of its row of x.
  void gather_tile(const Tile& tile) {
    for (int place = 0; place < plan_.slices; ++place) {
      const bool own = place < plan_.own_slices || lies_in_own_shard(plan_, call_.rank, tile.block);
      const auto arrived = [&] {
        const int counter = arrival_counter(plan_, tile.block, place);
        return own || omits(Step::kArrival) ||
               arrivals(call_, counter) == u32(plan_.pieces_per_chunk.value);
      };
      if (!await(call_, local_timeout_ns(call_), FaultKind::kStalled, call_.rank, arrived)) return;
      for (int row = block_start(plan_, tile.block); row < row_end(tile.block); ++row) {
        Word sum = 0;
        for_each_word(slice_at(plan_, call_.rank, place), plan_.row_bytes, [&](int byte) {
          sum += own ? launch_.input(row, byte) : gathered(row, byte);
        });
        for (int strip = tile.strip; strip < strip_end(tile); ++strip) out(row, strip) += sum;
      }
    }
  }

  // Of several ranges of K, the first carries the whole product.
  void push_tile(const Tile& tile) {
    const int split = plan_.splits > 1 ? tile.block : 0, block = tile.block - split;
    const int per_strip = (kPanelRowBytes / kGroupBytes * kCellsAcross) << plan_.wide;
    const int end = lesser(strip_end(tile) * per_strip, output_words(plan_));
    for (int row = block_start(plan_, block); row < block_end(plan_, block); ++row) {
      const OwnedRow at = owner_of(plan_, row);
      for (int column = tile.strip * per_strip; column < end; ++column) {
        const Word word = split == 0 && row < plan_.total_rows ? launch_.input(row, column) : 0;
        const int cell =
            cell_index(plan_, split, column / kCellsAcross, at.local, column % kCellsAcross);
        for (int reader = 0; reader < (plan_.deals_rows ? 1 : plan_.ranks); ++reader) {
          post(at.owner + reader, cell, word);
        }
      }
    }
  }

  void post(int reader, int cell, Word word) const {
    EXPECT(cell < inbox_slot_bytes(plan_.ranks) / int(sizeof(Cell)));
    post_cell_if(true, inbox_at(call_, reader) + cell, mark_of(call_), u32(word), u32(word >> 32));
  }

  void partial_tile(const Tile& tile) {
    const int first = block_start(plan_, tile.block);
    for (int panel = tile.strip << plan_.wide; panel < strip_end(tile) << plan_.wide; ++panel) {
      for (int row = first; row < row_end(tile.block); ++row) {
        partial(call_.rank, row, panel) = launch_.input(row, panel);
      }
    }
    release_data();
    for (int strip = tile.strip; strip < strip_end(tile); ++strip) {
      if (plan_.hidden) {
        post_flag(call_, strip % plan_.ranks, partial_flag(plan_, tile.block, strip / plan_.ranks));
        continue;
      }
      for (int row = first; row < block_end(plan_, tile.block); ++row) {
        flag_share(share_from(plan_, row), strip);
      }
    }
  }

  void flag_share(const ChunkShare& share, int strip) {
    if (share.rows == 0) return;
    if (share.rows != share.chunk_rows && !omits(Step::kShares)) {
      const int counter = partial_counter(plan_, share.owner, share.chunk, strip);
      if (!finishes_chunk(call_, counter, share.rows, share.chunk_rows)) return;
      release_data();
    }
    post_flag(call_, share.owner, partial_flag(plan_, share.chunk, strip));
  }

  // ---- Transfers ----

  void run_stages() {
    int ticket = claim(launch_.group->next_stage);
    if (!omits(Step::kStager) && !await_peers()) return;
    for (; ticket < plan_.stages; ticket = claim(launch_.group->next_stage)) {
      launch_.before_work();
      stage(stage_at(plan_, ticket));
    }
  }

  void run_transfers() {
    int ticket = claim(launch_.group->next_transfer);
    if (!await_peers()) return;
    for (; ticket < plan_.transfers; ticket = claim(launch_.group->next_transfer)) {
      launch_.before_work();
      const Transfer transfer = transfer_at(plan_, call_.rank, ticket);
      if (transfer.kind == TransferKind::kPull && !pull(transfer)) return;
      if (transfer.kind == TransferKind::kSum && !sum(transfer)) return;
      if (transfer.kind == TransferKind::kSpread && !spread(transfer)) return;
      if (transfer.kind == TransferKind::kCells && !sum_cells(transfer)) return;
    }
  }

  void stage(const Transfer& transfer) {
    const int rank = call_.rank, pitch = plan_.shard_row_bytes.value;
    const int end = lesser(transfer.row + plan_.piece_rows, plan_.owned_rows);
    for (int local = transfer.row; local < end; ++local) {
      for_each_word(transfer.column, pitch, [&](int byte) {
        const int row = row_of(plan_, rank, local), to = byte + (plan_.hidden ? rank * pitch : 0);
        const Word word = staged({rank, local, byte}) = launch_.input(row, to);
        if (plan_.keeps_gathered && is_read_in_place(plan_, rank, local, byte)) {
          gathered(row, to) = word;
        }
      });
    }
    flag_peers(staged_flag(plan_, transfer.row, transfer.column));
  }

  bool pull(const Transfer& transfer) {
    const int end = lesser(transfer.row + plan_.piece_rows, plan_.total_rows);
    bool sound = true;
    for (int row = transfer.row; row < end; ++row) {
      for_each_word(slice_at(plan_, call_.rank, transfer.column), plan_.row_bytes, [&](int byte) {
        const ShardPlace source = origin_of(plan_, row, byte);
        const bool remote = source.owner != call_.rank;
        const int flag = staged_flag(plan_, source.row, source.byte / kSliceBytes);
        sound = sound && (!remote || omits(Step::kStaged) || await_flag(call_, source.owner, flag));
        if (sound) gathered(row, byte) = remote ? staged(source) : launch_.input(row, byte);
      });
    }
    if (sound)
      count_arrival(call_, arrival_counter(plan_, transfer.row / kBlockRows, transfer.column));
    return sound;
  }

  // Calls visit(local row, the GEMM's row) for an owner's rows of a piece.
  void for_each_row(const Transfer& transfer, int owner, auto visit) const {
    const int end = lesser(transfer.row + plan_.piece_rows, plan_.owned_rows);
    for (int local = transfer.row; local < end; ++local) {
      if (const int row = row_of(plan_, owner, local); row < plan_.total_rows) visit(local, row);
    }
  }

  bool sum(const Transfer& transfer) {
    const int flag = partial_flag(plan_, transfer.row / kBlockRows, transfer.column >> plan_.wide);
    for (int writer = 0; !omits(Step::kPartial) && writer < plan_.ranks; ++writer) {
      if (!await_flag(call_, writer, flag)) return false;
    }
    const bool spreads = plan_.transfers > plan_.sums;
    const int panel = partial_panel(plan_, call_.rank, transfer.column);
    for_each_row(transfer, call_.rank, [&](int local, int row) {
      Word total = 0;
      for (int writer = 0; writer < plan_.ranks; ++writer) total += partial(writer, row, panel);
      out(spreads ? row : local, transfer.column) = total;
      if (spreads) partial(call_.rank, row, panel) = total;
    });
    if (spreads) flag_peers(summed_flag(plan_, transfer.piece));
    return true;
  }

  bool spread(const Transfer& transfer) {
    const int panel = transfer.column, flag = summed_flag(plan_, transfer.piece);
    for (int peer = 0; peer < plan_.ranks; ++peer) {
      if (peer == call_.rank) continue;
      if (!omits(Step::kSummed) && !await_flag(call_, peer, flag)) return false;
      for_each_row(transfer, peer,
                   [&](int, int row) { out(row, panel) = partial(peer, row, panel); });
    }
    return true;
  }

  // Waits for one cell of each wanted slot, gives their words to visit(slot, word), and clears
  // them.
  bool take_cells(Step wait, u32 wanted, int index, auto visit) {
    Cell *slots[kMaxRanks], cells[kMaxRanks] = {};
    for (int i = 0; i < kMaxRanks; ++i) {
      slots[i] = inbox_from(call_, i % plan_.ranks) + cell_index(plan_, i / plan_.ranks, 0, 0, 0);
      load_cell_if(wanted >> i & 1, slots[i] + index, cells[i]);
    }
    if (!omits(wait) && !await_cells(call_, slots, wanted, index, cells)) return false;
    for (int i = 0; i < kMaxRanks; ++i) {
      if (wanted >> i & 1) visit(i, Word{cells[i].word(1)} << 32 | cells[i].word(0));
    }
    if (!omits(Step::kClearing)) clear_cells(slots, wanted, index);
    return true;
  }

  bool sum_cells(const Transfer& transfer) {
    const int first = transfer.piece * kCellsPerPiece,
              end = lesser(first + kCellsPerPiece, plan_.cells);
    const int sums = cell_index(plan_, plan_.splits, 0, 0, 0);
    const u32 sources = (1u << plan_.ranks * plan_.splits) - 1;
    const u32 peers = plan_.deals_rows ? ((1u << plan_.ranks) - 1) & ~(1u << call_.rank) : 0;
    const auto store = [&](int cell, int owner, Word word) {
      const CellPlace at = locate_cell(plan_, cell);
      const int row = row_of(plan_, owner, at.local_row);
      if (row < plan_.total_rows) out(row, at.group * kCellsAcross + at.across) = word;
    };
    for (int cell = first; cell < end; ++cell) {
      Word total = 0;
      if (!take_cells(Step::kInbox, sources, cell, [&](int, Word word) { total += word; }))
        return false;
      store(cell, call_.rank, total);
      for (int peer = 0; peer < plan_.ranks; ++peer) {
        if (peers >> peer & 1) post(peer, sums + cell, total);
      }
    }
    for (int cell = first; peers != 0 && cell < end; ++cell) {
      const auto keep = [&](int peer, Word word) { store(cell, peer, word); };
      if (!take_cells(Step::kSecondHop, peers, sums + cell, keep)) return false;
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
  const bool scatters = plan.kind == Kind::kReduceScatter;
  const u64 rows = scatters ? plan.owned_rows : plan.total_rows;
  launch.out.assign(rows * output_words(plan), 0);
  launch.gathered.assign(rows * gathered_words(plan), 0);
  std::vector<std::jthread> running;
  for (int i = 0; i < clusters; ++i) {
    if (crowded) running.clear();
    running.emplace_back([&] { HostCluster(launch).run(clusters); });
  }
}

}  // namespace jax_overlap
