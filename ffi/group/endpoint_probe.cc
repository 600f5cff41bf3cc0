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

}  // namespace

void Endpoint::send_probe(u64 nonce) {
  const std::lock_guard lock(mutex_);
  require_connected();
  SideChannel channel(options_.device, patience());
  auto* word = reinterpret_cast<u64*>(channel.buffer().data());
  *word = token(nonce, options_.rank);
  WordMoves moves{};
  add_move(moves, reinterpret_cast<u64*>(peers_[options_.rank].workspace), word);
  for (int rank = 0; rank < options_.ranks; ++rank) {
    const int distance = (options_.rank - rank + options_.ranks) % options_.ranks;
    add_move(moves, &peers_[rank].mailbox->probe[distance], word);
  }
  run(channel, moves);
}

std::vector<LinkProof> Endpoint::read_probe(u64 nonce) {
  const std::lock_guard lock(mutex_);
  require_connected();
  SideChannel channel(options_.device, patience());
  auto* stored = reinterpret_cast<u64*>(channel.buffer().data());
  u64* loaded = stored + kMaxRanks;
  std::fill_n(stored, 2 * kMaxRanks, 0);
  WordMoves moves{};
  for (int rank = 0; rank < options_.ranks; ++rank) {
    const int distance = (rank - options_.rank + options_.ranks) % options_.ranks;
    add_move(moves, stored + rank, &peers_[options_.rank].mailbox->probe[distance]);
    add_move(moves, loaded + rank, reinterpret_cast<const u64*>(peers_[rank].workspace));
  }
  run(channel, moves);
  std::vector<LinkProof> proofs;
  for (int rank = 0; rank < options_.ranks; ++rank) {
    proofs.push_back({stored[rank] == token(nonce, rank), loaded[rank] == token(nonce, rank)});
  }
  return proofs;
}

double Endpoint::pull_bandwidth(int rank) {
  constexpr int kRounds = 3;
  constexpr int kPullsPerRound = 8;
  const std::lock_guard lock(mutex_);
  require_connected();
  if (rank < 0 || rank >= options_.ranks) {
    throw std::invalid_argument("the group has no rank " + std::to_string(rank));
  }
  // From the first half of theirs to the second half of ours, so that `rank` may be our own.
  const u64 bytes = options_.workspace_bytes / 32 * 16;
  std::byte* to = peers_[options_.rank].workspace + bytes;
  SideChannel channel(options_.device, patience());
  auto fastest = Clock::duration::max();
  for (int round = 0; round < kRounds; ++round) {
    const auto start = Clock::now();
    for (int pull = 0; pull < kPullsPerRound; ++pull) {
      check_cuda(launch_pull(to, peers_[rank].workspace, bytes, channel.stream()),
                 "launching the bandwidth probe");
    }
    channel.wait();
    fastest = std::min(fastest, Clock::now() - start);
  }
  return kPullsPerRound * double(bytes) / std::chrono::duration<double>(fastest).count();
}

}  // namespace jax_overlap
