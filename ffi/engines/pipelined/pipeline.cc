// The pipelined engine, and what it keeps between calls.
#include "ffi/cuda/devices.h"
#include "ffi/cuda/runtime.h"
#include "ffi/engines/pipelined/run.h"

namespace jax_overlap {
namespace {

int usable_sms(const CardShare& share) {
  if (share.reserved_sms == 0) return 0;
  return device_facts(share.device).multiprocessors - share.reserved_sms;
}

class Pipeline final : public Launcher {
 public:
  explicit Pipeline(const CardShare& share) : blas_(usable_sms(share)) {
    check_cuda(load_steps(), "loading the pipelined engine's kernels");
  }

  void prepare(const Member& member, const Launch& call) override {
    run(member, call, nullptr).prepare();
  }

  void enqueue(const Member& member, const Launch& call, cudaStream_t stream) override {
    run(member, call, stream).enqueue();
  }

 private:
  pipelined::Run run(const Member& member, const Launch& call, cudaStream_t stream) {
    return {member, call, blas_, {stream, in_.get(), out_.get(), event_.get()}};
  }

  Blas blas_;
  const OwnedStream in_ = make_stream(), out_ = make_stream();
  const OwnedEvent event_ = make_event(cudaEventDisableTiming);
};

Needs needs(const Problem& problem, const Tuning& tuning) {
  const ShardLayout layout(problem, tuning);
  return {layout.workspace_bytes, layout.scratch_bytes, layout.one_hop};
}

std::unique_ptr<Launcher> make_launcher(const CardShare& share) {
  return std::make_unique<Pipeline>(share);
}

}  // namespace

const Engine kPipelinedEngine{"pipelined", check_pipelined_limits, needs, make_launcher};

}  // namespace jax_overlap
