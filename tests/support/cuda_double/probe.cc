// The double's probes, and the speeds of its links.
#include "kernels/protocol/probe.h"

#include <algorithm>

#include "tests/support/cuda_double/machine.h"

namespace jax_overlap {

using namespace cuda_double;

cudaError_t launch_word_moves(const WordMoves& moves, cudaStream_t stream) {
  const std::string fault = machine().settings.fault;
  for (int i = 0; i < moves.count; ++i) {
    RETURN_IF_FAILED(require_reachable("the probe", moves.from[i]));
    RETURN_IF_FAILED(require_reachable("the probe", moves.to[i]));
    if (fault == "lost_stores" && is_remote(moves.to[i])) continue;
    const bool lost = fault == "lost_loads" && is_remote(moves.from[i]);
    RETURN_IF_FAILED(
        enqueue("the probe", stream, [=] { *moves.to[i] = lost ? ~u64{0} : *moves.from[i]; }));
  }
  return cudaSuccess;
}

cudaError_t launch_packet_proof(const PacketProof& proof, cudaStream_t stream) {
  const bool loses = machine().settings.fault == "lost_bursts" && proof.spoiled == nullptr;
  for (int inbox = 0; inbox < proof.count; ++inbox) {
    RETURN_IF_FAILED(
        require_reachable("the probe", proof.cells[inbox], proof.kCells * sizeof(Cell)));
    const int cells = proof.kCells - (loses && is_remote(proof.cells[inbox]));
    RETURN_IF_FAILED(enqueue("the probe", stream, [=] {
      for (int i = 0; i < cells; ++i) proof.step(inbox, i);
    }));
  }
  return cudaSuccess;
}

// All cards are taken to do the same. So as many read across the uplink as this one reads from.
cudaError_t launch_reads(const Reads& reads, cudaStream_t stream) {
  constexpr double kNvlink = 340e9, kPcie = 25e9, kUplink = 30e9;
  const Settings& settings = machine().settings;
  const int socket = settings.cards[current_device()] / settings.socket_cards;
  int far = 0;
  bool fast = settings.link == "nvlink";
  for (const std::byte* from : std::span(reads.from, reads.count)) {
    RETURN_IF_FAILED(require_reachable("the probe", from, reads.bytes));
    fast &= card_of(from) >= 0;
    far += card_of(from) >= 0 && card_of(from) / settings.socket_cards != socket;
  }
  spend(stream, reads.bytes * (fast ? reads.count / kNvlink
                                    : std::max(reads.count / kPcie, far * far / kUplink)));
  return cudaSuccess;
}

}  // namespace jax_overlap
