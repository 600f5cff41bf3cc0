// The double's fused kernel. It takes the real steps of kernels/protocol/protocol.h on one
// thread, around a plain matmul. The grouped kernels and those with a guest or more than a bias are
// the real ones, on the emulated card.
#include <cstring>
#include <thread>

#include "kernels/fused/fused.h"
#include "kernels/fused/sm90/costs.h"
#include "kernels/protocol/protocol.h"
#include "tests/support/cuda_double/elements.h"
#include "tests/support/cuda_double/machine.h"
#include "tests/support/hopper/machine.h"

namespace jax_overlap::sm90 {
extern const FusedKernel kEmulatedKernel;
}
#define kKernel kEmulatedKernel
#include "kernels/fused/sm90/launch.cc"
#undef kKernel

namespace jax_overlap {

using namespace cuda_double;

namespace {

using std::int64_t;

class FusedCall {
 public:
  FusedCall(const Problem& problem, const Operands& operands) : p_(problem), io_(operands) {}

  void run(const Job& job) {
    const Realignment& copies = job.realignment;
    for (int i = 0; i < copies.inputs; ++i) copy(copies.input[i]);
    begin_call(call_, job.group, p_.ranks, job.plan.signature, *io_.position);
    is_local(p_.kind) ? multiply(io_.x[0]) : exchange();
    if (leave_call(call_, 1).failed) {
      for_each_result(p_, io_, [](void* array, u64 bytes) { std::memset(array, 0xff, bytes); });
    }
    if (is_local(p_.kind)) job.group->sequence = call_.sequence;
    for (int i = 0; i < copies.results; ++i) copy(copies.result[i]);
  }

 private:
  void exchange() {
    each_peer([&](int peer) { post_signature(call_, peer); });
    each_peer([&](int peer) { await_signature(call_, peer); });
    if (!call_.has_failed()) offer();
    each_peer([&](int peer) { post_flag(call_, peer, 0); });
    each_peer([&](int peer) { await_flag(call_, peer, 0); });
    if (!call_.has_failed()) p_.gathers() ? gather() : reduce();
  }

  void multiply(const void* x) const {
    for (int part = 0; part < p_.parts; ++part) {
      for (int64_t i = 0; i < p_.output_rows() * p_.n[part]; ++i) {
        finish(part, i, dot(x, part, i / p_.n[part], i % p_.n[part]));
      }
    }
  }

  static void copy(const Realignment::Copy& one) { std::memcpy(one.to, one.from, one.bytes); }

  void each_peer(auto step) {
    for (int peer = 0; peer < p_.ranks && !call_.has_failed(); ++peer) {
      if (peer != call_.rank) step(peer);
    }
  }

  float x_scale(int row, int k) const {
    const int depth = p_.x_scaling == Scaling::kBlock ? k / kScaleBlock : 0;
    if (p_.x_scaling == Scaling::kNone) return 1;
    if (p_.gathers()) return io_.gathered_scale[depth * p_.gemm_rows() + row];
    return io_.x_scale[x_scale_index(p_.x_scaling, p_.input_rows(), row, depth)];
  }

  float w_scale(int part, int column, int k) const {
    if (p_.w_scaling == Scaling::kNone) return 1;
    return io_.w_scale[part][w_scale_index(p_.w_scaling, p_.n_of(part), column, k / kScaleBlock)];
  }

  float* staged_scales(int rank) const {
    return reinterpret_cast<float*>(call_.workspace[rank] + p_.shard_bytes());
  }

  float dot(const void* x, int part, int64_t row, int64_t column) const {
    const int64_t k = p_.k_of(part), n = p_.n_of(part);
    float sum = 0;
    for (int64_t i = 0; i < k; ++i) {
      sum += widen(p_.x.dtype, x, row * k + i) * x_scale(row, i) *
             widen(p_.w.dtype, io_.w[part], p_.transposed() ? column * k + i : i * n + column) *
             w_scale(part, column, i);
    }
    return sum;
  }

  void finish(int part, int64_t index, float sum) const {
    const void* bias = io_.epilogue[part].bias;
    store(p_.out.dtype, io_.out[part], index,
          sum + (bias != nullptr ? widen(p_.out.dtype, bias, index % p_.output_columns(part)) : 0));
  }

  void offer() const {
    std::byte* workspace = call_.workspace[call_.rank];
    if (p_.gathers()) {
      std::memcpy(workspace, io_.x[0], p_.shard_bytes());
      for (int64_t i = 0; i < p_.staged_scales(); ++i) {
        staged_scales(call_.rank)[i] = io_.x_scale[p_.x_scaling == Scaling::kTensor ? 0 : i];
      }
      return;
    }
    for (int64_t i = 0; i < p_.input_rows() * p_.n[0]; ++i) {
      const int64_t row = i / p_.n[0];
      float sum = 0;
      for (int part = 0; part < p_.parts; ++part) {
        sum += dot(io_.x[part], part, row + row / p_.rows * io_.x_gap, i % p_.n[0]);
      }
      store(p_.out.dtype, workspace, i, sum);
    }
  }

  // How many separate runs of an array's elements make one rank's shard.
  int64_t runs() const { return p_.hidden ? p_.rows : p_.outer; }

  void gather() const {
    const int64_t shard = p_.input_rows() / runs() * p_.input_columns(0) * p_.x.bytes();
    for (int64_t i = 0; i < runs() * p_.ranks; ++i) {
      std::memcpy(static_cast<std::byte*>(io_.gathered) + i * shard,
                  call_.workspace[i % p_.ranks] + i / p_.ranks * shard, shard);
    }
    for (int64_t i = 0; i < p_.ranks * p_.staged_scales(); ++i) {
      const int64_t run = i / p_.rows;
      io_.gathered_scale[i] = staged_scales(run % p_.ranks)[run / p_.ranks * p_.rows + i % p_.rows];
    }
    multiply(io_.gathered);
    // As the real kernel may, so that a reader of it is found out.
    if (p_.drops_gathered) std::memset(io_.gathered, 0xff, runs() * p_.ranks * shard);
  }

  void reduce() const {
    const int64_t shard = p_.output_rows() / runs() * p_.output_columns(0);
    for (int64_t i = 0; i < runs() * shard; ++i) {
      const int64_t from =
          p_.scatters() ? (i / shard * p_.ranks + call_.rank) * shard + i % shard : i;
      float sum = 0;
      for (int rank = 0; rank < p_.ranks; ++rank)
        sum += widen(p_.out.dtype, call_.workspace[rank], from);
      finish(0, i, sum);
    }
  }

  const Problem p_;
  const Operands io_;
  Call call_{};
};

std::set<int> loaded;

cudaError_t load_fused(int* clusters) {
  const std::lock_guard lock(machine().mutex);
  if (machine().settings.architecture != 90) return violation("sm_90a code on another card");
  loaded.insert(current_device());
  *clusters = 66;
  return require_current("load_fused");
}

cudaError_t launch_fused(const Launch& call, const AnyPlan&, Group* group, int,
                         cudaStream_t stream) {
  const Problem& problem = call.problem;
  const std::lock_guard lock(machine().mutex);
  if (machine().settings.architecture != 90) return violation("sm_90a code on another card");
  if (!loaded.contains(current_device())) return violation("a launch had to load its kernel");
  RETURN_IF_FAILED(require_own_group(group, problem.ranks));
  u64 addresses = 0;
  const auto note = [&](const void* array, u64) { addresses |= u64(array); };
  for_each_input(problem, call.operands, note);
  for_each_result(problem, call.operands, note);
  RETURN_IF_FAILED(require_aligned("a launch", addresses));
  ++machine().records.launches;
  machine().records.launching_threads.insert(
      std::hash<std::thread::id>()(std::this_thread::get_id()));
  const auto emulate = [=] {
    const int clusters = problem.guest.exists() ? 2 : 1;
    const AnyPlan own = plan_for(problem, call.tuning, {&sm90::kCosts, clusters});
    if (sm90::kEmulatedKernel.launch(call, own, group, clusters, nullptr) != cudaSuccess) {
      hopper::fail("the launch failed");
    }
  };
  return enqueue("a launch", stream, [=] {
    if (is_grouped(problem.kind) || finish_for(problem) != Finish::kPlain)
      return hopper::run(group->sequence, {emulate});
    const Plan plain = make_plan(problem, call.tuning, {&sm90::kCosts, 66});
    FusedCall(problem, call.operands).run(make_job(call, plain, group));
  });
}

}  // namespace

const FusedKernel sm90::kKernel{90, &sm90::kCosts, load_fused, launch_fused};

}  // namespace jax_overlap
