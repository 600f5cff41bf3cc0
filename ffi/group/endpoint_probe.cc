// Proof and measurement of an endpoint's links. A driver can advertise peer access on a board
// whose writes vanish, so only real stores and loads count.
#include <algorithm>
#include <stdexcept>

#include "ffi/cuda/runtime.h"
#include "ffi/cuda/side_channel.h"
#include "ffi/group/endpoint.h"
#include "kernels/protocol/probe.h"

namespace jax_overlap {
namespace {

// Never zero, and different for each rank, so that neither fresh memory nor a mix-up matches.
u64 token(u64 nonce, int rank) { return nonce << 8 | u64(rank + 1); }

void add_move(WordMoves& moves, u64* to, const u64* from) {
  moves.to[moves.count] = to;
  moves.from[moves.count++] = from;
}

void run(SideChannel& channel, const WordMoves& moves) {
  check_cuda(launch_word_moves(moves, channel.stream()), "launching the link probe");
  channel.wait();
}

Cell* first_cells(Mailbox* mailbox, int writer, int reader, int ranks) {
  const int distance = (writer - reader + ranks) % ranks;
  return reinterpret_cast<Cell*>(mailbox->inbox[0] + distance * inbox_slot_bytes(ranks));
}

}  // namespace

void Endpoint::send_probe(u64 nonce) {
  const std::lock_guard lock(mutex_);
  require_connected();
  SideChannel channel(options_.device, patience());
  auto* word = reinterpret_cast<u64*>(channel.buffer().data());
  *word = token(nonce, options_.rank);
  PacketProof packets{options_.ranks};
  WordMoves moves{};
  add_move(moves, reinterpret_cast<u64*>(peers_[options_.rank].workspace), word);
  for (int rank = 0; rank < options_.ranks; ++rank) {
    const int distance = (options_.rank - rank + options_.ranks) % options_.ranks;
    add_move(moves, &peers_[rank].mailbox->probe[distance], word);
    packets.cells[rank] = first_cells(peers_[rank].mailbox, options_.rank, rank, options_.ranks);
    packets.tokens[rank] = u32(*word);
  }
  check_cuda(launch_packet_proof(packets, channel.stream()), "launching the link probe");
  run(channel, moves);
}

std::vector<LinkProof> Endpoint::read_probe(u64 nonce) {
  const std::lock_guard lock(mutex_);
  require_connected();
  SideChannel channel(options_.device, patience());
  auto* stored = reinterpret_cast<u64*>(channel.buffer().data());
  u64* loaded = stored + kMaxRanks;
  PacketProof packets{.count = options_.ranks, .spoiled = loaded + kMaxRanks};
  std::fill_n(stored, 3 * kMaxRanks, 0);
  WordMoves moves{};
  for (int rank = 0; rank < options_.ranks; ++rank) {
    const int distance = (rank - options_.rank + options_.ranks) % options_.ranks;
    add_move(moves, stored + rank, &peers_[options_.rank].mailbox->probe[distance]);
    add_move(moves, loaded + rank, reinterpret_cast<const u64*>(peers_[rank].workspace));
    packets.cells[rank] =
        first_cells(peers_[options_.rank].mailbox, rank, options_.rank, options_.ranks);
    packets.tokens[rank] = u32(token(nonce, rank));
  }
  run(channel, moves);
  check_cuda(launch_packet_proof(packets, channel.stream()), "launching the link probe");
  channel.wait();
  std::vector<LinkProof> proofs;
  for (int rank = 0; rank < options_.ranks; ++rank) {
    proofs.push_back({stored[rank] == token(nonce, rank), loaded[rank] == token(nonce, rank),
                      packets.spoiled[rank] == 0});
  }
  return proofs;
}

double Endpoint::pull_rate(const std::vector<int>& ranks, double seconds) {
  constexpr u64 kMostBytes = 64 << 20;  // More than a card's L2.
  constexpr int kLaunchesPerRound = 2;
  const std::lock_guard lock(mutex_);
  require_connected();
  if (ranks.empty() || std::ssize(ranks) > options_.ranks)
    throw std::invalid_argument("a rate is for some ranks of the group");
  // The inboxes stand in for a small workspace.
  const bool small = options_.workspace_bytes < sizeof(Mailbox::inbox);
  const u64 bytes = small ? sizeof(Mailbox::inbox) : options_.workspace_bytes;
  Reads reads{.bytes = std::min(bytes, kMostBytes / ranks.size()) / kVectorBytes * kVectorBytes};
  for (const int rank : ranks) {
    if (rank < 0 || rank >= options_.ranks)
      throw std::invalid_argument("the group has no rank " + std::to_string(rank));
    reads.from[reads.count++] = small ? peers_[rank].mailbox->inbox[0] : peers_[rank].workspace;
  }

  SideChannel channel(options_.device, patience());
  const OwnedEvent started = make_event(), ended = make_event();
  const auto launch = [&] { check_cuda(launch_reads(reads, channel.stream()), "timing the link"); };
  const auto deadline = deadline_after(seconds);
  std::vector<float> milliseconds;
  do {
    launch();  // Keeps the device busy while the rest is enqueued.
    check_cuda(cudaEventRecord(started.get(), channel.stream()), "timing the link");
    for (int i = 0; i < kLaunchesPerRound; ++i) launch();
    check_cuda(cudaEventRecord(ended.get(), channel.stream()), "timing the link");
    channel.wait();
    check_cuda(cudaEventElapsedTime(&milliseconds.emplace_back(), started.get(), ended.get()),
               "timing the link");
  } while (Clock::now() < deadline);
  std::ranges::sort(milliseconds);
  return 1e3 * kLaunchesPerRound * reads.count * reads.bytes /
         milliseconds[milliseconds.size() / 2];
}

}  // namespace jax_overlap
