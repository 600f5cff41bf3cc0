#include "tests/gpu/native/ranks.h"

#include <sstream>
#include <stdexcept>
#include <utility>

#include "ffi/engines/pipelined/blas.h"

namespace jax_overlap::streams {
namespace {

constexpr u64 kWorkspaceBytes = 96 << 20, kArenaBytes = 256 << 20;

// Hands out an arena's bytes, no better aligned than the kernel may count on. Two arrays in three
// start `offset` bytes later.
auto carver(const rig::Memory& arena, int offset) {
  return [base = static_cast<std::byte*>(arena.get()), offset, arrays = 0,
          used = u64{kMoatBytes + kVectorBytes}](u64 bytes) mutable {
    const u64 start = std::exchange(used, used + ceil_div<u64>(bytes, kVectorBytes) * kVectorBytes +
                                              kMoatBytes + (offset ? kMoatBytes : 0));
    if (used > kArenaBytes) throw std::invalid_argument("a call outgrows the rig's memory");
    return base + start + (arrays++ % 3 != 2 ? offset : 0);
  };
}

rig::Memory filled(u64 bytes, int byte) {
  rig::Memory memory = rig::allocate(bytes, /*on_host=*/false);
  check_cuda(cudaMemset(memory.get(), byte, bytes), "filling the rig's memory");
  return memory;
}

}  // namespace

std::string describe(const CallSpec& call) {
  const Problem& problem = call.problem;
  std::ostringstream text;
  text << call.engine().name << " " << name_of(problem.kind) << " " << name_of(problem.x.dtype)
       << (problem.tf32 ? " tf32" : "") << (problem.transposed() ? " transposed" : "")
       << (problem.epilogue.biased ? " biased" : "") << (problem.hidden ? " hidden" : "")
       << (problem.widens() ? " wide" : "") << (problem.drops_gathered ? " dropped" : "")
       << " ranks=" << problem.ranks << " rows=" << problem.outer << "x" << problem.rows
       << " offsets=" << call.offsets[0] << "," << call.offsets[1];
  if (is_fp8(problem.x.dtype)) {
    text << " by " << name_of(problem.w.dtype) << " to " << name_of(problem.out.dtype) << " scales "
         << name_of(problem.x_scaling) << "," << name_of(problem.w_scaling)
         << (problem.promotes ? " promoted" : "");
  }
  for (int i = 0; i < problem.parts; ++i) text << " n,k=" << problem.n[i] << "," << problem.k[i];
  Tuning::for_each_field(call.tuning, [&](const char* name, int knob) {
    if (knob != 0) text << " " << name << "=" << knob;
  });
  if (call.slow_rank >= 0) {
    text << " slow rank " << call.slow_rank << " tile " << call.delays.delayed_tile << " transfer "
         << call.delays.delayed_transfer;
  }
  return text.str();
}

std::shared_ptr<Endpoint> mirrored_endpoint(int ranks, u64 workspace_bytes,
                                            const std::function<std::byte*(u64)>& take) {
  const auto endpoint = Endpoint::create({.key = "mirror",
                                          .ranks = ranks,
                                          .workspace_bytes = workspace_bytes,
                                          .timeout_s = 2,
                                          .clusters = 3});
  for (int rank = 1; rank < ranks; ++rank) {
    endpoint->connect(rank, Window{endpoint->window().mailbox, take(workspace_bytes)});
  }
  endpoint->activate();
  return endpoint;
}

Ranks::Ranks(RanksOptions options) : options_(std::move(options)) {
  static int groups = 0;
  const std::string key = "streams " + std::to_string(groups++) + " rank ";
  load_pattern_kernels();
  // A pair of SMs stays free for the checks.
  if (options_.clusters == 0) options_.clusters = (fused_clusters(0) - 1) / options_.ranks;
  for (int rank = 0; rank < options_.ranks; ++rank) {
    if (std::ssize(options_.streams) == rank) options_.streams.push_back(make_stream());
    ranks_.push_back({Endpoint::create({.key = key + std::to_string(rank),
                                        .rank = rank,
                                        .ranks = options_.ranks,
                                        .workspace_bytes = kWorkspaceBytes,
                                        .timeout_s = options_.timeout_s,
                                        .first_sequence = options_.first_sequence,
                                        .clusters = options_.clusters}),
                      filled(kArenaBytes, 0), filled(kArenaBytes, kNanByte),
                      filled(kBlasWorkspaceBytes + kWorkspaceBytes, kNanByte),
                      filled(sizeof(Verdict), 0)});
  }
  for (Rank& rank : ranks_) {
    for (Rank& peer : ranks_) {
      if (&peer != &rank) rank.endpoint->connect(*peer.endpoint);
    }
    rank.endpoint->activate();
    rank.endpoint->poison();
  }
  check_cuda(cudaDeviceSynchronize(), "setting up the ranks");
}

Ranks::~Ranks() {
  for (Rank& rank : ranks_) rank.endpoint->close();
}

Drawn Ranks::place(int rank, std::span<const CallSpec> program, int index) const {
  if (index < 0 || index >= std::ssize(program)) return {};
  const CallSpec& call = program[index];
  const int operand_unit = is_fp8(call.problem.x.dtype) ? sizeof(float) : call.problem.x.bytes();
  Drawn job{call.problem,
            lay_out(call.problem, carver(ranks_[rank].operands, call.offsets[0] * operand_unit),
                    carver(ranks_[rank].results, call.offsets[1] * call.problem.out.bytes())),
            index};
  job.operands.position = static_cast<const int*>(ranks_[rank].operands.get());  // Zero.
  return job;
}

Launch Ranks::launch_of(int rank, const CallSpec& call, const Operands& operands) const {
  Launch launch{call.problem, operands, call.tuning,
                call.slow_rank == rank ? call.delays : Instruments{}};
  launch.operands.scratch = bytes_at(ranks_[rank].scratch.get());
  ranks_[rank].endpoint->realign(launch);
  return launch;
}

// Loading a kernel waits for the whole card, so it comes before any rank may be waiting.
void Ranks::prepare(int rank, std::span<const CallSpec> program) {
  Endpoint& endpoint = *ranks_[rank].endpoint;
  for (int index = 0; index < std::ssize(program); ++index) {
    const CallSpec& call = program[index];
    const Launch launch = launch_of(rank, call, place(rank, program, index).operands);
    endpoint.needs(call.engine(), launch);
    endpoint.launcher(call.engine()).prepare(endpoint.member(), launch);
  }
}

// Step i checks call i - 1 and makes call i.
void Ranks::enqueue_step(int rank, std::span<const CallSpec> program, int index) {
  Verdict* verdict = verdict_at(rank);
  const Drawn next = place(rank, program, index);
  const bool ends = index == std::ssize(program);
  const bool slow = !ends && program[index].slow_rank == rank;
  between_calls(place(rank, program, index - 1), next, rank, slow ? program[index].pause_ns : 0,
                options_.skew_ns, verdict, stream(rank));
  if (ends) return end_program(index, verdict, stream(rank));

  const CallSpec& call = program[index];
  Endpoint& endpoint = *ranks_[rank].endpoint;
  endpoint.launcher(call.engine())
      .enqueue(endpoint.member(), launch_of(rank, call, next.operands), stream(rank));
}

void Ranks::enqueue(std::span<const CallSpec> program) {
  for (int rank = 0; rank < options_.ranks; ++rank) prepare(rank, program);
  for (int index = 0; index <= std::ssize(program); ++index) {
    for (int rank = 0; rank < options_.ranks; ++rank) enqueue_step(rank, program, index);
  }
}

void Ranks::enqueue_on(int rank, std::span<const CallSpec> program) {
  for (int index = 0; index <= std::ssize(program); ++index) enqueue_step(rank, program, index);
}

std::vector<Graph> Ranks::capture(std::span<const CallSpec> program) {
  for (int rank = 0; rank < options_.ranks; ++rank) prepare(rank, program);
  return capture([&](int rank) { enqueue_on(rank, program); });
}

std::vector<Graph> Ranks::capture(const std::function<void(int)>& enqueue_on_rank) {
  std::vector<Graph> graphs;
  for (int rank = 0; rank < options_.ranks; ++rank) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaStreamBeginCapture(stream(rank), cudaStreamCaptureModeThreadLocal), "capturing");
    enqueue_on_rank(rank);
    check_cuda(cudaStreamEndCapture(stream(rank), &graph), "capturing");
    check_cuda(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
    cudaGraphDestroy(graph);
    graphs.emplace_back(executable, cudaGraphExecDestroy);
    check_cuda(cudaGraphUpload(executable, stream(rank)), "uploading a graph");
  }
  wait();
  return graphs;
}

void Ranks::enqueue(const std::vector<Graph>& graphs) {
  for (int rank = 0; rank < options_.ranks; ++rank) {
    check_cuda(cudaGraphLaunch(graphs[rank].get(), stream(rank)), "launching a graph");
  }
}

// Every wait in the kernels has a deadline, so this ends.
void Ranks::wait() {
  for (const Stream& each : options_.streams) {
    check_cuda(cudaStreamSynchronize(each.get()), "running the calls");
  }
}

Verdict Ranks::verdict(int rank) {
  Verdict found;
  check_cuda(cudaMemcpyAsync(&found, ranks_[rank].verdict.get(), sizeof(found), cudaMemcpyDefault,
                             stream(rank)),
             "reading a verdict");
  check_cuda(cudaStreamSynchronize(stream(rank)), "running the calls");
  return found;
}

std::string Ranks::complaints(u64 calls) {
  wait();
  for (int rank = 0; rank < options_.ranks; ++rank) {
    Endpoint& endpoint = *ranks_[rank].endpoint;
    const Verdict found = verdict(rank);
    std::ostringstream text;
    if (const auto fault = endpoint.fault()) {
      text << "fault " << int(fault->kind) << " in call " << fault->call << ", rank " << fault->rank
           << " blames " << fault->peer << "; ";
    }
    if (found.wrong != 0) {
      text << found.wrong << " wrong (" << found.nans << " NaN), such as call " << found.index
           << " array " << found.array << " [" << found.row << ", " << found.column
           << "] = " << found.got << ", not " << found.expected << "; ";
    }
    if (found.moat_hits != 0) text << "writes beside a result; ";
    if (found.checked != calls)
      text << "checked " << found.checked << " calls of " << calls << "; ";
    if (!endpoint.guards_intact()) text << "writes beside the peer memory; ";
    if (text.tellp() > 0) return "rank " + std::to_string(rank) + ": " + text.str();
  }
  return {};
}

}  // namespace jax_overlap::streams
