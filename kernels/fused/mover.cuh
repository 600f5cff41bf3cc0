// The transfer queue. The mover warps serve it from the start, and the math warps once the tiles
// have run out. Data goes through registers, since the GEMM fills shared memory, and is pulled:
// loads pace themselves to the link, where stores to a busy link would stall the GEMM.
#pragma once

#include "kernels/common/epilogue.cuh"
#include "kernels/fused/exchange.cuh"

namespace jax_overlap {

// Vectors that a lane has in flight: 8 KB a warp.
inline constexpr int kBatch = 16;
// One load by a whole warp covers this many rows of a strip.
inline constexpr int kRowsPerLoad = 32 * kVectorBytes / kStripRowBytes;
// With every mover at work, a gather's piece takes about 11 us at 370 GB/s and 70 us over PCIe.
inline constexpr u32 kSlowPieceNs = 32000;

// Thread kSpareThread claims for the block's second mover, which a slow link can do without.
template <typename Formats, int kSpareThread>
class Mover {
 public:
  JO_DEVICE Mover(const Job& job, Exchange& exchange)
      : job_(job), plan_(job.plan), exchange_(exchange), call_(exchange.call) {}

  // Returns when the queue is empty, when it leaves the rest to others, or on a fault. Nothing is
  // flagged after a failed wait.
  JO_DEVICE void run() {
    int ticket = claim();
    if (!await_peers(exchange_)) return;
    while ((ticket = ptx::from_lane_0(ticket)) < plan_.transfers) {
      const Transfer transfer = transfer_at(plan_, call_.rank, ticket);
      if (traces()) event(ticket) = {trace_kind(transfer.kind), blockIdx.x, clock_ns(), 0, 0};
      const bool is_last = ends_queue(ticket);
      ticket_ = ticket;
      const bool gathers = plan_.collective == Collective::kAllGather;
      if (!(gathers ? copy_rows(transfer) : reduce(transfer))) return;
      // The claim's round trip hides behind the fence's.
      __syncwarp();
      ticket = is_last || (gathers && crowds_link()) ? plan_.transfers : claim();
      announce(transfer);
      if (traces()) event(ticket_).done = clock_ns();
    }
  }

 private:
  static_assert(kStripColumns * element_bytes(Formats::kPartial) == kStripRowBytes);

  JO_DEVICE int claim() const {
    return ptx::lane() == 0 ? ptx::take_ticket(&job_.group->next_transfer) : 0;
  }

  // Seeing the queue empty before the wait saves a round trip at the call's very end.
  JO_DEVICE bool ends_queue(int ticket) const {
    if (ticket + plan_.movers < plan_.transfers) return false;
    const u32 drawn = within_rank(job_.group->next_transfer).load(kRelaxed);
    return __any_sync(ptx::kAllLanes, drawn >= u32(plan_.transfers));
  }

  JO_DEVICE static bool is_spare() { return threadIdx.x == kSpareThread; }

  // Loads that queue for a slow link hold up the GEMM's own. One slow piece may be chance, such as
  // another process's turn on the card, so it takes two in a row.
  JO_DEVICE bool crowds_link() const {
    if (!is_spare()) return false;
    const bool slow = u32(clock_ns()) - exchange_.piece_began_ns > kSlowPieceNs;
    exchange_.slow_pieces = slow ? exchange_.slow_pieces + 1 : 0;
    return exchange_.slow_pieces == 2;
  }

  JO_DEVICE void announce(const Transfer& transfer) const {
    if (transfer.kind == TransferKind::kPull) {
      const int counter = arrival_counter(plan_, transfer.row / kBlockRows, transfer.column);
      if (ptx::lane() == 0) count_arrival(call_, counter);
    } else if (transfer.kind == TransferKind::kStage) {
      flag_peers(staged_flag(plan_, transfer.row, transfer.column));
    } else if (transfer.kind == TransferKind::kSum && spreads()) {
      flag_peers(summed_flag(plan_, transfer.piece));
    }
  }

  // Joins the lanes' waits: what one lane acquired, the whole warp may then read.
  JO_DEVICE bool begin(bool arrived, int link_bytes) const {
    __syncwarp();
    if (!__all_sync(ptx::kAllLanes, arrived)) return false;
    if (traces()) event(ticket_).ready = clock_ns();
    if (is_spare()) exchange_.piece_began_ns = u32(clock_ns());
    const Instruments& instruments = job_.instruments;
    if (instruments.delay_ns != 0 && ticket_ == instruments.delayed_transfer) {
      pause_until(clock_ns() + instruments.delay_ns);
    }
    if (exchange_.link_ns_per_byte != 0 && link_bytes != 0 && ptx::lane() == 0) pace(link_bytes);
    __syncwarp();
    return true;
  }

  // The mirror rig's simulated link: books the bytes' time on one clock, no sooner than a flag's
  // latency from now, and waits until they would have crossed.
  JO_DEVICE void pace(int bytes) const {
    constexpr u64 kTicksPerNs = 256, kLongestNs = 100000000;
    const auto busy_until = within_rank(job_.group->link_busy_until);
    const u64 now = clock_ns();
    const u64 ticks = u64(ceilf(bytes * exchange_.link_ns_per_byte * kTicksPerNs));
    busy_until.fetch_max((now + exchange_.link_latency_ns) * kTicksPerNs, kRelaxed);
    const u64 end = busy_until.fetch_add(ticks, kRelaxed) + ticks;
    pause_until(now + lesser((end - now * kTicksPerNs) / kTicksPerNs, kLongestNs));
  }

  // Every lane's stores come before every lane's flag.
  JO_DEVICE void flag_peers(int index) const {
    release_data();
    const int peer = ptx::lane();
    if (peer < plan_.ranks && peer != call_.rank)
      post_flag(call_, Channel::kWorkspace, peer, index);
  }

  // Stages or pulls kGatherRows by one slice. Each lane finds and awaits the source of one row,
  // then the warp copies row by row.
  JO_DEVICE bool copy_rows(const Transfer& transfer) const {
    static_assert(kGatherRows == 32 && kSliceBytes == 32 * kVectorBytes, "one of each per lane");
    const bool stages = transfer.kind == TransferKind::kStage;
    const int lane = ptx::lane();
    const int rows =
        min(kGatherRows, (stages ? plan_.owned_rows : plan_.total_rows) - transfer.row);
    const u64 row_bytes = plan_.row_bytes;
    const int slice_offset = transfer.column * kSliceBytes;
    const int slice_bytes = min(kSliceBytes, plan_.row_bytes - slice_offset);

    // Lanes past an edge repeat a load that exists, so that no load needs a branch.
    const int row = transfer.row + min(lane, rows - 1);
    const OwnedRow source = stages ? OwnedRow{call_.rank, row} : owner_of(plan_, row);
    const bool remote = source.owner != call_.rank;
    const std::byte* from =
        remote ? call_.workspace[source.owner] : static_cast<const std::byte*>(job_.operands.x[0]);
    from += source.local * row_bytes + slice_offset;
    const int link_bytes =
        __popc(__ballot_sync(ptx::kAllLanes, remote && lane < rows)) * slice_bytes;
    if (!begin(!remote || await_flag(call_, Channel::kWorkspace, source.owner,
                                     staged_flag(plan_, source.local, transfer.column)),
               link_bytes)) {
      return false;
    }

    std::byte* to =
        stages ? call_.workspace[call_.rank] : static_cast<std::byte*>(job_.operands.gathered);
    to += transfer.row * row_bytes + slice_offset + lane * kVectorBytes;
    const u32 lane_offset = min(lane * kVectorBytes, slice_bytes - kVectorBytes);
    const int my_rows = lane * kVectorBytes < slice_bytes ? rows : 0;
#pragma unroll 1
    for (int first = 0; first < rows; first += kBatch) {
      uint4 vectors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const u64 start = __shfl_sync(ptx::kAllLanes, reinterpret_cast<u64>(from), first + i);
        vectors[i] = ptx::load_fresh(reinterpret_cast<std::byte*>(start) + lane_offset);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += row_bytes) {
        if (first + i < my_rows) ptx::store_vector(to, vectors[i]);
      }
    }
    return true;
  }

  // This lane's share of a piece of a reduction: eight columns of every kRowsPerLoad-th row.
  struct Share {
    int strip, column, first, end;
  };

  // Sums or spreads a piece. Each lane awaits one source.
  JO_DEVICE bool reduce(const Transfer& transfer) const {
    const bool sums = transfer.kind == TransferKind::kSum;
    const int lane = ptx::lane(), end = min(transfer.row + plan_.piece_rows, plan_.owned_rows);
    const int split = plan_.by_ranks.quotient(lane), writer = lane - split * plan_.ranks;
    const int flag = sums ? partial_flag(plan_, transfer.row / kBlockRows + split, transfer.column)
                          : summed_flag(plan_, transfer.piece);
    const bool awaits = lane < sources() && (sums || lane != call_.rank);
    const Channel channel = plan_.one_hop ? Channel::kInbox : Channel::kWorkspace;
    if (!begin(!awaits || await_flag(call_, channel, writer, flag),
               max(0, end - transfer.row) * kStripRowBytes * (sources() - plan_.splits))) {
      return false;
    }
    const int column =
        transfer.column * kStripColumns + lane % 8 * vector_elements(Formats::kPartial);
    const Share share{transfer.column, column, transfer.row + lane / 8,
                      column < plan_.columns[0] ? end : 0};
    if (sources() > 4) {
      sums ? sum<8>(share) : spread<8>(share);
    } else if (sources() > 2) {
      sums ? sum<4>(share) : spread<4>(share);
    } else {
      sums ? sum<2>(share) : spread<2>(share);
    }
    return true;
  }

  JO_DEVICE int sources() const { return plan_.ranks * plan_.splits; }
  JO_DEVICE bool spreads() const { return plan_.transfers > plan_.sums; }

  // check_limits() keeps a partial product within 4 GiB.
  JO_DEVICE u32 offset_of(const Share& share, int row) const {
    return u32(partial_offset(plan_.total_rows, share.strip, row, ptx::lane() % 8));
  }

  JO_DEVICE std::byte* output_at(const Share& share, int row) const {
    return static_cast<std::byte*>(job_.operands.out[0]) +
           (u32(row) * plan_.columns[0] + share.column) * u32{element_bytes(Formats::kOut)};
  }

  // For a group of more than kRanks / 2 ranks and at most kRanks.
  template <int kRanks>
  JO_DEVICE bool has_rank(int rank) const {
    return rank <= kRanks / 2 || rank < sources();
  }

  template <int kRanks>
  JO_DEVICE void sum(const Share& share) const {
    constexpr int kLoads = kBatch / kRanks;
    const bool scatters = plan_.collective == Collective::kReduceScatter;
    const int rank = call_.rank;
    // An all-reduce's last owners may hold fewer rows than they were dealt.
    const int end =
        scatters ? share.end : min(share.end, plan_.total_rows - row_of(plan_, rank, 0));
#pragma unroll 1
    for (int first = share.first; first < end; first += kLoads * kRowsPerLoad) {
      uint4 partials[kLoads][kRanks];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int local = first + i * kRowsPerLoad;
        const u32 offset = offset_of(share, row_of(plan_, rank, local < end ? local : first));
#pragma unroll
        for (int from = 0; from < kRanks; ++from) {
          partials[i][from] =
              has_rank<kRanks>(from) ? ptx::load_fresh(exchange_.partials[from] + offset) : uint4{};
        }
      }
      const VectorSum<Formats::kPartial, Formats::kOut> total(job_.operands.epilogue[0],
                                                              share.column);
      const int first_row = scatters ? first : row_of(plan_, rank, 0) + first;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kRowsPerLoad >= end) break;
        const uint4 result = total.of(partials[i]);
        const int row = first_row + i * kRowsPerLoad;
        ptx::store_vector(output_at(share, row), result);
        if (spreads()) ptx::store_vector(call_.workspace[rank] + offset_of(share, row), result);
      }
    }
  }

  template <int kRanks>
  JO_DEVICE void spread(const Share& share) const {
    constexpr int kLoads = kBatch / kRanks;
    const int rank = call_.rank;
#pragma unroll 1
    for (int first = share.first; first < share.end; first += kLoads * kRowsPerLoad) {
      const auto peer_at = [&](int distance) { return wrap(rank + distance, plan_.ranks); };
      // Past the last row for a load that has nothing to fetch.
      const auto row_at = [&](int distance, int i) {
        const int local = first + i * kRowsPerLoad;
        const bool exists = has_rank<kRanks>(distance) && local < share.end;
        return exists ? peer_at(distance) * plan_.segment.value + local : plan_.total_rows;
      };
      uint4 vectors[kRanks][kLoads] = {};
#pragma unroll
      for (int distance = 1; distance < kRanks; ++distance) {
        const std::byte* from = call_.workspace[peer_at(distance)];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (const int row = row_at(distance, i); row < plan_.total_rows) {
            vectors[distance][i] = ptx::load_fresh(from + offset_of(share, row));
          }
        }
      }
#pragma unroll
      for (int distance = 1; distance < kRanks; ++distance) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (const int row = row_at(distance, i); row < plan_.total_rows) {
            ptx::store_vector(output_at(share, row), vectors[distance][i]);
          }
        }
      }
    }
  }

  JO_DEVICE bool traces() const { return job_.instruments.trace != nullptr && ptx::lane() == 0; }

  JO_DEVICE TraceEvent& event(int ticket) const {
    return job_.instruments.trace[plan_.tile_pairs * kClusterBlocks + ticket];
  }

  JO_DEVICE static TraceKind trace_kind(TransferKind kind) {
    if (kind == TransferKind::kStage) return TraceKind::kStage;
    return kind == TransferKind::kSum ? TraceKind::kSum : TraceKind::kPull;
  }

  const Job& job_;
  const Plan& plan_;
  Exchange& exchange_;
  Call& call_;
  int ticket_;
};

}  // namespace jax_overlap
