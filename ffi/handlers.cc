#include "ffi/handlers.h"

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ffi/attributes.h"
#include "ffi/endpoint.h"
#include "ffi/handler_errors.h"
#include "ffi/pipelined/layout.h"
#include "ffi/registry.h"
#include "ffi/runtime.h"
#include "kernels/limits.h"
#include "kernels/workspace.h"
#include "xla/ffi/api/ffi.h"

namespace jax_overlap {
namespace {

namespace ffi = xla::ffi;
using Words = ffi::Span<const std::int64_t>;

// XLA makes the executing device's context current before it runs a handler.
std::shared_ptr<Endpoint> endpoint_here(std::string_view key) {
  return registry::find(current_device(), key);
}

[[noreturn]] void reject(const std::string& what) {
  throw std::invalid_argument("jax_overlap: a call has " + what +
                              "; compile it again with this version of jax_overlap");
}

void require_within(const std::string& limit_passed) {
  if (!limit_passed.empty()) throw std::invalid_argument("jax_overlap: " + limit_passed);
}

// Hands out a call's buffers in order, each checked against what the kernel will touch.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  bool more_operands() const { return next_operand_ < operands_.size(); }
  bool more_results() const { return next_result_ < results_.size(); }

  void require_all_taken() const {
    if (more_operands() || more_results()) reject("too many operands or results");
  }

  void* operand(u64 bytes, u64 alignment = kVectorBytes) {
    if (!more_operands()) reject("too few operands");
    const auto buffer = operands_.get<ffi::AnyBuffer>(next_operand_);
    if (!buffer.has_value()) reject("an operand that is no array");
    return checked(*buffer, "operand", next_operand_++, bytes, alignment);
  }

  void* result(u64 bytes) {
    if (!more_results()) reject("too few results");
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_);
    if (!buffer.has_value()) reject("a result that is no array");
    return checked(**buffer, "result", next_result_++, bytes, kVectorBytes);
  }

 private:
  static void* checked(const ffi::AnyBuffer& buffer, const char* role, std::size_t index, u64 bytes,
                       u64 alignment) {
    if (buffer.size_bytes() != bytes) {
      reject(std::to_string(buffer.size_bytes()) + " bytes in " + role + " " +
             std::to_string(index) + " where its description needs " + std::to_string(bytes));
    }
    if (reinterpret_cast<std::uintptr_t>(buffer.untyped_data()) % alignment != 0) {
      throw std::invalid_argument("jax_overlap: " + std::string(role) + " " +
                                  std::to_string(index) + " of a call is not aligned to " +
                                  std::to_string(alignment) + " bytes; pass a copy of the array");
    }
    return buffer.untyped_data();
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  std::size_t next_operand_ = 0;
  std::size_t next_result_ = 0;
};

// Operands: position, xs, ws, then all biases or none. Results: outs, then a gather's x.
Operands take_operands(const Problem& problem, Buffers& buffers) {
  const bool gathers = problem.collective == Collective::kAllGather;
  const bool scatters = problem.collective == Collective::kReduceScatter;
  const int inputs = gathers ? 1 : problem.parts;
  const int outputs = gathers ? problem.parts : 1;
  const u64 rows = problem.outer * problem.rows;
  const u64 rows_in = scatters ? rows * problem.ranks : rows;
  const u64 rows_out = gathers ? rows * problem.ranks : rows;

  const u64 bytes = element_bytes(problem.dtype);

  Operands operands{};
  operands.position = static_cast<const int*>(buffers.operand(sizeof(int), alignof(int)));
  for (int i = 0; i < inputs; ++i) {
    operands.x[i] = buffers.operand(rows_in * problem.k[i] * bytes);
  }
  for (int i = 0; i < problem.parts; ++i) {
    const u64 elements = gathers ? problem.k[0] * problem.n[i] : problem.k[i] * problem.n[0];
    operands.w[i] = buffers.operand(elements * bytes);
  }
  const bool biased = buffers.more_operands();
  for (int i = 0; i < outputs; ++i) {
    if (biased) operands.bias[i] = buffers.operand(problem.n[i] * bytes);
    operands.out[i] = buffers.result(rows_out * problem.n[i] * bytes);
  }
  if (gathers) operands.gathered = buffers.result(rows_out * problem.k[0] * bytes);
  return operands;
}

// XLA runs this stage before every execution, also one that only replays a CUDA graph.
ffi::Error initialize(ffi::RemainingArgs, ffi::RemainingRets, std::string_view key, Words, Words) {
  return reporting_errors([&] { endpoint_here(key)->check(); });
}

void call_fused(Endpoint& endpoint, const Problem& problem, const Tuning& tuning, Buffers& buffers,
                u64 execution, cudaStream_t stream) {
  require_within(check_limits(problem));
  const Operands operands = take_operands(problem, buffers);
  Instruments instruments{};
  if (buffers.more_results()) {
    const u64 events = trace_events(problem, tuning, endpoint.options().clusters);
    const u64 bytes = events * sizeof(TraceEvent);
    instruments.trace = static_cast<u64*>(buffers.result(bytes));
    check_cuda(cudaMemsetAsync(instruments.trace, 0, bytes, stream), "clearing the trace");
  }
  buffers.require_all_taken();
  endpoint.launch(problem, operands, tuning, instruments, execution, stream);
}

void call_pipelined(Endpoint& endpoint, const Problem& problem, const Tuning& tuning,
                    Buffers& buffers, u64 execution, cudaStream_t stream) {
  require_within(check_pipelined_limits(problem));
  const Operands operands = take_operands(problem, buffers);
  void* scratch = buffers.result(ShardLayout(problem, tuning).scratch_bytes);
  buffers.require_all_taken();
  endpoint.launch({problem, operands, tuning, {}, scratch}, execution, stream);
}

template <auto kCall>
ffi::Error execute(cudaStream_t stream, ffi::RunId run, ffi::RemainingArgs arguments,
                   ffi::RemainingRets results, std::string_view key, Words problem, Words tuning) {
  return reporting_errors([&] {
    Buffers buffers(arguments, results);
    kCall(*endpoint_here(key), decode_problem({problem.begin(), problem.size()}),
          decode_tuning({tuning.begin(), tuning.size()}), buffers, u64(run.run_id), stream);
  });
}

template <typename Binding>
auto with_call(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("group")
      .template Attr<Words>("problem")
      .template Attr<Words>("tuning");
}

auto bind_execute() {
  return with_call(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Ctx<ffi::RunId>());
}

XLA_FFI_DEFINE_HANDLER(kInitialize, initialize, with_call(ffi::Ffi::BindInitialize()));
XLA_FFI_DEFINE_HANDLER(kExecute, execute<call_fused>, bind_execute());
// Its copies hold the peers' addresses, which a graph would keep past the group's end.
XLA_FFI_DEFINE_HANDLER(kExecutePipelined, execute<call_pipelined>, bind_execute());
XLA_FFI_DEFINE_HANDLER(kExecuteInGraphs, execute<call_fused>, bind_execute(),
                       {ffi::Traits::kCmdBufferCompatible});

void* address(XLA_FFI_Handler* handler) { return reinterpret_cast<void*>(handler); }

}  // namespace

std::vector<Target> targets() {
  return {{"jax_overlap_fused", address(kInitialize), address(kExecuteInGraphs)},
          {"jax_overlap_fused_no_graph", address(kInitialize), address(kExecute)},
          {"jax_overlap_pipelined", address(kInitialize), address(kExecutePipelined)}};
}

}  // namespace jax_overlap
