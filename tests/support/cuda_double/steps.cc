// The double's kernels of the pipelined engine. They take the real steps of
// kernels/protocol/protocol.h.
#include "kernels/pipelined/steps.h"

#include <cstring>
#include <thread>

#include "kernels/protocol/protocol.h"
#include "tests/support/cuda_double/elements.h"
#include "tests/support/cuda_double/machine.h"

namespace jax_overlap {

using namespace cuda_double;

namespace {

std::set<int> loaded;

cudaError_t launch(cudaStream_t stream, std::function<void()> work) {
  const std::lock_guard lock(machine().mutex);
  if (!loaded.contains(current_device())) return violation("a step had to load its kernel");
  return enqueue("a step", stream, std::move(work));
}

cudaError_t require_runs(const Runs& runs, u64 count, u64 width) {
  if (width == 0) return cudaSuccess;
  RETURN_IF_FAILED(require_aligned("a step", u64(runs.start) | runs.pitch | width));
  return require_reachable("a step", runs.start, (count - 1) * runs.pitch + width);
}

Call call_of(const CallName& name) {
  Call call;
  begin_call(call, name.group, name.ranks, name.hash, *name.position);
  return call;
}

void signal_peers(const CallName& name, const Signal& signal) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(signal.pause_ns));
  Call call = call_of(name);
  const auto each = [&](u32 ranks, auto step) {
    for (int peer = 0; peer < name.ranks && !call.has_failed(); ++peer) {
      if (ranks >> peer & 1) step(peer);
    }
  };
  const u32 greeted = signal.enters ? ~(1u << call.rank) : 0;
  each(greeted, [&](int peer) { post_signature(call, peer); });
  each(greeted, [&](int peer) { await_signature(call, peer); });
  each(signal.readers, [&](int peer) { post_flag(call, peer, signal.flag); });
  each(signal.writers, [&](int peer) { await_flag(call, peer, signal.flag); });
  if (call.has_failed()) announce_fault(call);
}

void sum_runs(const Sum& sum) {
  const u64 bytes = element_bytes(sum.dtype), width = sum.width / bytes;
  for (u64 i = 0; i < sum.runs * width; ++i) {
    float total = 0;
    for (const Runs& term : std::span(sum.from, sum.count)) {
      total += widen(sum.dtype, term.start + i / width * term.pitch, i % width);
    }
    if (const void* bias = sum.epilogue.bias)
      total += widen(sum.dtype, bias, i % (sum.row_bytes / bytes));
    store(sum.dtype, sum.to, i, total);
    if (sum.also_to != nullptr) store(sum.dtype, sum.also_to, i, total);
  }
}

}  // namespace

cudaError_t load_steps() {
  const std::lock_guard lock(machine().mutex);
  if (machine().settings.architecture < 80) return violation("sm_80 code on an older card");
  loaded.insert(current_device());
  return require_current("load_steps");
}

cudaError_t launch_signal(const CallName& name, const Signal& signal, cudaStream_t stream) {
  RETURN_IF_FAILED(require_own_group(name.group, name.ranks));
  return launch(stream, [=] { signal_peers(name, signal); });
}

cudaError_t launch_copies(const Copies& copies, cudaStream_t stream) {
  for (int i = 0; i < copies.count; ++i) {
    const Runs from = copies.from[i], to = copies.to[i];
    const u64 runs = copies.runs, width = copies.width[i];
    RETURN_IF_FAILED(require_runs(from, runs, width));
    RETURN_IF_FAILED(require_runs(to, runs, width));
    RETURN_IF_FAILED(launch(
        stream, [=] { copy_runs(to.start, to.pitch, from.start, from.pitch, width, runs); }));
  }
  return cudaSuccess;
}

cudaError_t launch_scale_copies(const ScaleCopies& copies, cudaStream_t stream) {
  for (const ScaleCopy& copy : std::span(copies.each, copies.count)) {
    const auto require = [&](const float* array, const ScaleCopy::Steps& steps) {
      return require_reachable("a step", array, (copy.offset(steps, copy.count() - 1) + 1) * 4);
    };
    if (copy.from != nullptr) RETURN_IF_FAILED(require(copy.from, copy.from_steps));
    RETURN_IF_FAILED(require(copy.to, copy.to_steps));
    RETURN_IF_FAILED(launch(stream, [=] {
      for (std::int64_t i = 0; i < copy.count(); ++i) {
        copy.to[copy.offset(copy.to_steps, i)] =
            copy.from ? copy.from[copy.offset(copy.from_steps, i)] : 1;
      }
    }));
  }
  return cudaSuccess;
}

cudaError_t launch_sum(const Sum& sum, cudaStream_t stream) {
  for (const Runs& term : std::span(sum.from, sum.count)) {
    RETURN_IF_FAILED(require_runs(term, sum.runs, sum.width));
  }
  for (std::byte* to : {sum.to, sum.also_to}) {
    if (to != nullptr) RETURN_IF_FAILED(require_runs({to, sum.width}, sum.runs, sum.width));
  }
  return launch(stream, [=] { sum_runs(sum); });
}

cudaError_t launch_leave(const CallName& name, const Results& results, cudaStream_t stream) {
  RETURN_IF_FAILED(require_own_group(name.group, name.ranks));
  for (int i = 0; i < results.count; ++i) {
    RETURN_IF_FAILED(require_reachable("a step", results.start[i], results.bytes[i]));
  }
  return launch(stream, [=] {
    Call call = call_of(name);
    if (!leave_call(call, 1).failed) return;
    for (int i = 0; i < results.count; ++i) std::memset(results.start[i], 0xff, results.bytes[i]);
  });
}

}  // namespace jax_overlap
