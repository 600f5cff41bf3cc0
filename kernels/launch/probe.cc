#include "kernels/protocol/probe.h"

#include "kernels/launch/device_code.h"

namespace jax_overlap {

namespace device_code {
extern DeviceCode probe;
}

namespace {

constexpr int kThreads = 256, kReadingBlocks = 1024;

constinit Kernel<WordMoves> move_words{device_code::probe, "move_words"};
constinit Kernel<PacketProof> prove_packets{device_code::probe, "prove_packets"};
constinit Kernel<Reads> read_peers{device_code::probe, "read_peers"};

}  // namespace

cudaError_t launch_word_moves(const WordMoves& moves, cudaStream_t stream) {
  return move_words({1, moves.count}, moves, stream);
}

cudaError_t launch_packet_proof(const PacketProof& proof, cudaStream_t stream) {
  return prove_packets({dim3(proof.kCells / kThreads, proof.count), kThreads}, proof, stream);
}

cudaError_t launch_reads(const Reads& reads, cudaStream_t stream) {
  return read_peers({dim3(kReadingBlocks / reads.count * reads.count), kThreads}, reads, stream);
}

}  // namespace jax_overlap
