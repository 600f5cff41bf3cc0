// jax_overlap._native. Whatever can wait for a device gives up the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>

#include "ffi/attributes.h"
#include "ffi/devices.h"
#include "ffi/endpoint.h"
#include "ffi/handlers.h"
#include "ffi/pipelined/layout.h"
#include "ffi/rig/bindings.h"
#include "ffi/runtime.h"
#include "kernels/limits.h"

namespace jax_overlap {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Words = std::vector<std::int64_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Problem checked_problem(const Words& words, std::string (*check)(const Problem&) = check_limits) {
  const Problem problem = decode_problem(words);
  if (const std::string reason = check(problem); !reason.empty()) {
    throw std::invalid_argument(reason);
  }
  return problem;
}

void bind_calls(nb::module_& module) {
  module.attr("MAX_RANKS") = kMaxRanks;
  module.def("handlers", [] {
    nb::dict handlers;
    for (const Target& target : targets()) {
      nb::dict stages;
      stages["initialize"] = nb::capsule(target.initialize);
      stages["execute"] = nb::capsule(target.execute);
      handlers[target.name] = stages;
    }
    return handlers;
  });
  module.def("check_limits",
             [](const Words& words) { return check_limits(decode_problem(words)); });
  module.def("workspace_needed",
             [](const Words& words) { return workspace_needed(checked_problem(words)); });
  module.def("takes_one_hop", [](const Words& words, const Words& tuning) {
    return takes_one_hop(checked_problem(words), decode_tuning(tuning));
  });
  module.def("trace_events", [](const Words& words, const Words& tuning, int clusters) {
    if (clusters < 1) throw std::invalid_argument("a trace needs at least one cluster");
    return trace_events(checked_problem(words), decode_tuning(tuning), clusters);
  });
}

void bind_pipelined(nb::module_& module) {
  module.def("blas_trouble", blas_trouble, WithoutGil());
  module.def("check_pipelined_limits",
             [](const Words& words) { return check_pipelined_limits(decode_problem(words)); });
  nb::class_<ShardLayout>(module, "ShardLayout")
      .def("__init__",
           [](ShardLayout* self, const Words& words, const Words& tuning) {
             new (self)
                 ShardLayout(checked_problem(words, check_pipelined_limits), decode_tuning(tuning));
           })
      .def_ro("one_hop", &ShardLayout::one_hop)
      .def_ro("by_shard", &ShardLayout::by_shard)
      .def_ro("share", &ShardLayout::share)
      .def_ro("piece_rows", &ShardLayout::piece_rows)
      .def_ro("workspace_bytes", &ShardLayout::workspace_bytes)
      .def_ro("scratch_bytes", &ShardLayout::scratch_bytes);
}

void bind_devices(nb::module_& module) {
  nb::class_<DeviceFacts>(module, "DeviceFacts")
      .def_ro("uuid", &DeviceFacts::uuid)
      .def_ro("name", &DeviceFacts::name)
      .def_ro("major", &DeviceFacts::major)
      .def_ro("minor", &DeviceFacts::minor)
      .def_ro("multiprocessors", &DeviceFacts::multiprocessors)
      .def_ro("total_bytes", &DeviceFacts::total_bytes);
  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.def("driver_version", [] {
    int version = 0;  // It stays zero where there is no driver.
    check_cuda(cudaDriverGetVersion(&version), "asking for the driver's version");
    return version;
  });
  module.def("device_count", device_count, WithoutGil());
  module.def("device_facts", device_facts, WithoutGil());
  module.def("free_bytes", free_bytes, WithoutGil());
  module.def("fused_clusters", fused_clusters, WithoutGil());
  module.def("peer_link", [](int device, int peer) {
    const PeerLink link = peer_link(device, peer);
    return link == PeerLink::kNvlink ? "nvlink" : link == PeerLink::kPcie ? "pcie" : "none";
  });
}

std::shared_ptr<Endpoint> create_endpoint(int device, std::string key, int position, int rank,
                                          int ranks, u64 workspace_bytes, double timeout_s,
                                          u64 first_sequence, float link_ns_per_byte,
                                          u32 link_latency_ns, int clusters, std::string name,
                                          std::vector<std::string> rank_labels) {
  const nb::gil_scoped_release unlocked;
  return Endpoint::create({device, std::move(key), position, rank, ranks, workspace_bytes,
                           timeout_s, first_sequence, link_ns_per_byte, link_latency_ns, clusters,
                           std::move(name), std::move(rank_labels)});
}

void connect_ipc(Endpoint& endpoint, int rank, const nb::bytes& bytes) {
  IpcHandle handle;
  if (bytes.size() != sizeof(handle)) {
    throw std::invalid_argument("an IPC handle has " + std::to_string(sizeof(handle)) +
                                " bytes, not " + std::to_string(bytes.size()));
  }
  std::memcpy(&handle, bytes.c_str(), sizeof(handle));
  const nb::gil_scoped_release unlocked;
  endpoint.connect(rank, handle);
}

void bind_endpoint(nb::module_& module) {
  nb::class_<Fault>(module, "Fault")
      .def_prop_ro("kind", [](const Fault& fault) { return int(fault.kind); })
      .def_ro("rank", &Fault::rank)
      .def_ro("peer", &Fault::peer)
      .def_ro("call", &Fault::call);
  nb::class_<LinkProof>(module, "LinkProof")
      .def_ro("store_arrived", &LinkProof::store_arrived)
      .def_ro("load_matched", &LinkProof::load_matched);
  nb::class_<Endpoint>(module, "Endpoint")
      .def(nb::new_(&create_endpoint), "device"_a, "key"_a, "position"_a, "rank"_a, "ranks"_a,
           "workspace_bytes"_a, "timeout_s"_a, "first_sequence"_a = 1, "link_ns_per_byte"_a = 0.0f,
           "link_latency_ns"_a = 0, "clusters"_a = 0, "name"_a = "",
           "rank_labels"_a = std::vector<std::string>())
      .def_prop_ro("clusters", [](const Endpoint& self) { return self.options().clusters; })
      .def("ipc_handle",
           [](Endpoint& self) {
             const IpcHandle handle = self.ipc_handle();
             return nb::bytes(&handle, sizeof(handle));
           })
      .def("connect_local", nb::overload_cast<Endpoint&>(&Endpoint::connect), WithoutGil())
      .def("connect_ipc", connect_ipc)
      .def("send_probe", &Endpoint::send_probe, WithoutGil())
      .def("read_probe", &Endpoint::read_probe, WithoutGil())
      .def("pull_bandwidth", &Endpoint::pull_bandwidth, WithoutGil())
      .def("activate", &Endpoint::activate, WithoutGil())
      .def("fault", &Endpoint::fault)
      .def("fault_message", &Endpoint::fault_message)
      .def("poison", &Endpoint::poison, WithoutGil())
      .def("guards_intact", &Endpoint::guards_intact, WithoutGil())
      .def("drain", &Endpoint::drain, WithoutGil())
      .def("take_leave", &Endpoint::take_leave, WithoutGil())
      .def("interrupt", &Endpoint::interrupt, WithoutGil())
      .def("detach", &Endpoint::detach, WithoutGil())
      .def("close", &Endpoint::close, WithoutGil());
}

}  // namespace
}  // namespace jax_overlap

NB_MODULE(_native, module) {
  // Endpoints whose peers never answered are kept until the process ends, on purpose.
  nanobind::set_leak_warnings(false);
  jax_overlap::bind_calls(module);
  jax_overlap::bind_pipelined(module);
  jax_overlap::bind_devices(module);
  jax_overlap::bind_endpoint(module);
  jax_overlap::bind_rig(module);
}
