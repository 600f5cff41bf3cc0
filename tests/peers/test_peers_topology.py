"""The decisions of set-up, on made-up clusters, and the votes that carry them."""

import collections
import concurrent.futures
import dataclasses
import json
import math
import threading

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_overlap._base.compat import jax_backends
from jax_overlap._base.state import Refusal
from jax_overlap._peers import machine, topology
from jax_overlap._peers.layout import Layout
from jax_overlap._peers.rendezvous import Absent, Rendezvous
from jax_overlap._peers.topology import Card, Facts, Failure, Verdict

HOSTS, GPUS = 64, 8


def cluster(axes=("tp",), per_process=1, hidden=False, **sizes):
    """64 hosts of 8 Hopper cards: a layout, and each process's facts."""
    sizes = sizes or {"dp": HOSTS, "tp": GPUS}
    devices = tuple(range(math.prod(sizes.values())))
    processes = tuple(device // per_process for device in devices)

    def card(device):
        host = range(device // GPUS * GPUS, (device // GPUS + 1) * GPUS)
        links = {f"GPU-{other}": "nvlink" for other in host if other != device and not hidden}
        return Card(f"GPU-{device}", "H100", "sm_90", 66, links)

    facts = [
        Facts([card(first + i) for i in range(per_process)], f"boot-{first // GPUS}")
        for first in range(0, HOSTS * GPUS, per_process)
    ]
    return Layout(tuple(sizes.items()), axes, "cuda", devices, processes), facts


def change_card(facts, process, **fields):
    (card,) = facts[process].cards
    facts[process] = dataclasses.replace(
        facts[process], cards=[dataclasses.replace(card, **fields)]
    )


@pytest.mark.parametrize("axes", [("a",), ("b",), ("c",), ("a", "c"), ("c", "a"), ("b", "c", "a")])
def test_ranks_and_groups_are_those_of_jax(axes):
    devices = np.array(jax.devices())[[5, 2, 7, 0, 3, 6, 1, 4]]
    mesh = Mesh(devices.reshape(2, 2, 2), ("a", "b", "c"))
    everything = P(mesh.axis_names)

    def neighbours(position):
        return jax.lax.all_gather(position, axes, tiled=True)[None], jax.lax.axis_index(axes)[None]

    program = jax.shard_map(neighbours, mesh=mesh, in_specs=everything, out_specs=everything)
    groups, ranks = map(np.asarray, jax.jit(program)(np.arange(8)))
    layout = Layout.of(mesh, axes, "cpu")
    for seat in layout.seats:
        assert (seat.rank, seat.device) == (ranks[seat.position], devices[seat.position].id)
        assert [peer.position for peer in layout.group_of(seat)] == list(groups[seat.position])


def on_hopper(*fields, **named):
    return Verdict(None, *fields, architecture=90, **named)


@pytest.mark.parametrize("per_process", [1, 4, 8])
@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("hidden", [False, True])
def test_groups_smaller_than_a_world_of_512(per_process, ranks, hidden):
    layout, facts = cluster(per_process=per_process, hidden=hidden, dp=512 // ranks, tp=ranks)
    assert topology.decide(layout, facts) == on_hopper("nvlink", True, 66, threaded=per_process > 1)
    assert len(layout.peer_processes(37)) == max(ranks // per_process, 1) - 1


@pytest.mark.parametrize("per_process", [1, 4])
def test_several_gpus_in_a_process_need_every_process_to_gate_for_graphs(per_process):
    layout, facts = cluster(per_process=per_process)
    facts[5] = dataclasses.replace(facts[5], can_gate=False)
    assert topology.decide(layout, facts).graphs == (per_process == 1)


def test_processes_outside_the_mesh_do_not_count():
    layout, facts = cluster(tp=3)
    facts[3:] = [Facts(keeps_order=False)] * (len(facts) - 3)
    assert topology.decide(layout, facts) == on_hopper("nvlink", True, 66)


@pytest.mark.parametrize(("uuid", "shared"), [("GPU-0", True), ("GPU-2", False)])
def test_a_card_is_shared_only_within_a_group(uuid, shared):
    layout, facts = cluster(dp=2, tp=2)
    change_card(facts, 1, uuid=uuid)
    assert topology.decide(layout, facts).shared == shared


@pytest.mark.parametrize("boot_id", [lambda process: "same", str], ids=["alike", "different"])
def test_what_a_host_calls_itself_changes_no_verdict(boot_id):
    layout, facts = cluster()
    renamed = [dataclasses.replace(f, boot_id=boot_id(p)) for p, f in enumerate(facts)]
    assert topology.decide(layout, renamed) == on_hopper("nvlink", True, 66)


def test_the_minority_is_named():
    requests = [{"version": "2", "size": "8"} for _ in range(512)]
    assert topology.disagreement(dict(enumerate(requests))) is None
    requests[0]["size"] = requests[300]["size"] = "4"
    culprit, message = topology.disagreement(dict(enumerate(requests)))
    assert culprit == 0 and "size: process 0 has 4 and process 1 has 8" in message
    assert "Also different: process 300" in message


def test_all_ranks_give_one_reason_whatever_the_order_of_reports():
    layout, _ = cluster()
    failures = [Failure("map", 301, 299, "code 1"), Failure("map", 300, 303, "code 2")]
    refusal = topology.explain(layout, failures, 0)
    assert refusal == topology.explain(layout, failures[::-1], 0) and refusal.mendable
    assert refusal.reason.startswith(
        "rank 4 (device 300 of process 300) cannot map the memory of "
        "rank 7 (device 303 of process 303) (code 2)"
    )
    assert topology.explain(layout, [], 0) is None


def test_an_axis_over_hosts_is_told_from_hidden_cards():
    layout, facts = cluster(tp=8, dp=64)
    assert topology.decide(layout, facts).refusal is None  # Only the mapping can tell.
    for same_boot, phrase in ((False, "spans hosts"), (True, "CUDA_VISIBLE_DEVICES")):
        failure = Failure("map", 0, 64, "code", peer_visible=False, same_boot=same_boot)
        assert phrase in topology.explain(layout, [failure], 0).reason
    spanning = topology.decide(*cluster(dp=32, tp=16))
    assert (spanning.refusal, spanning.hosts) == (None, 2)
    assert topology.decide(*cluster(tp=64, dp=8)).refusal == topology.UNEVEN_HOSTS


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_one_other_card_among_512_keeps_the_kernel_from_all(architecture):
    layout, facts = cluster()
    change_card(facts, 411, architecture=architecture)
    verdict = topology.decide(layout, facts)
    assert (verdict.refusal, verdict.clusters, list(verdict.unfit)) == (None, 0, ["fused"])
    assert f"process 411) is H100 ({architecture})" in verdict.unfit["fused"].reason
    assert not verdict.unfit["fused"].mendable


def test_one_process_without_cublas_keeps_the_pipelined_engine_from_all():
    layout, facts = cluster()
    facts[411] = dataclasses.replace(facts[411], blas_trouble="too new; install another")
    verdict = Verdict.from_json(
        json.loads(json.dumps(dataclasses.asdict(topology.decide(layout, facts))))
    )
    refusal = Refusal("process 411 cannot use cuBLASLt: too new; install another", mendable=True)
    assert verdict == on_hopper("nvlink", True, 66, {"pipelined": refusal})


def test_the_weakest_rank_sets_the_plan_for_all():
    layout, facts = cluster()
    change_card(facts, 9, clusters=57)
    facts[200] = dataclasses.replace(facts[200], keeps_order=False)
    assert topology.decide(layout, facts) == on_hopper("nvlink", False, 57)
    change_card(facts, 100, links={"GPU-101": "none"})
    assert "of process 101" in topology.decide(layout, facts).no_access.reason
    facts[7] = Facts(trouble="no kernels")
    assert "process 7 cannot use its GPUs" in topology.decide(layout, facts).refusal.reason


@pytest.mark.parametrize(
    ("flags", "ordered"),
    [
        ("", True),
        ("--xla_dump_to=/x --xla_gpu_command_buffer_scheduling_mode=SERIALIZE", True),
        ("--xla_gpu_command_buffer_scheduling_mode=LHS", True),
        ("--xla_gpu_command_buffer_scheduling_mode=CONCURRENT", False),
        ("--xla_gpu_command_buffer_scheduling_mode='CONCURRENT_REGIONS'", False),
        ("--xla_gpu_graph_enable_concurrent_region", False),
        ("--xla_gpu_graph_enable_concurrent_region=false", True),
    ],
)
def test_modes_that_reorder_calls_are_known(flags, ordered, tmp_path):
    (tmp_path / "flags").write_text(flags)
    assert machine.graphs_keep_order(flags) == ordered
    assert machine.graphs_keep_order(str(tmp_path / "flags")) == ordered


class Store:
    """The key-value client of jax.distributed, for threads. It notes each thread's requests."""

    def __init__(self):
        self._values, self._changed = {}, threading.Condition()
        self.requests = collections.defaultdict(set)

    def __getattr__(self, method):
        def request(key, *arguments):
            with self._changed:
                self.requests[threading.current_thread().name].add((method, key))
                self._changed.notify_all()
                return getattr(self, method.replace("key_value", ""))(key, *arguments)

        return request

    def _set(self, key, value):
        if key in self._values:
            raise jax.errors.JaxRuntimeError("ALREADY_EXISTS")
        self._values[key] = value

    def _increment(self, key, amount):
        self._values[key] = self._values.get(key, 0) + amount
        return self._values[key]

    def _try_get(self, key):
        if key not in self._values:
            raise jax.errors.JaxRuntimeError("NOT_FOUND")
        return self._values[key]

    def blocking__get(self, key, milliseconds):
        if not self._changed.wait_for(lambda: key in self._values, milliseconds / 1000):
            raise jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED")
        return self._values[key]

    def _dir_get(self, folder):
        return [item for item in self._values.items() if item[0].startswith(f"{folder}/")]

    def _delete(self, folder):
        for key, _ in self._dir_get(folder):
            del self._values[key]


@pytest.fixture
def store(monkeypatch):
    store = Store()
    monkeypatch.setattr(jax_backends, "key_value_client", lambda: store)
    return store


def test_a_vote_of_64_processes_costs_each_a_few_requests(store):
    layout, facts = cluster(per_process=8)

    def decide(ballots):
        return dataclasses.asdict(topology.decide(layout, list(map(Facts.from_json, ballots))))

    def vote(process):
        threading.current_thread().name = str(process)
        room = Rendezvous(0, process, range(HOSTS))
        return json.dumps(room.vote("step", dataclasses.asdict(facts[process]), decide, 60))

    with concurrent.futures.ThreadPoolExecutor(HOSTS) as pool:
        (verdict,) = set(pool.map(vote, range(HOSTS)))
    assert Verdict.from_json(json.loads(verdict)) == on_hopper("nvlink", True, 66, threaded=True)
    assert sorted(map(len, store.requests.values())) == [3] * (HOSTS - 1) + [5]


def test_a_vote_has_one_outcome_for_the_absent_too(store):
    for process in (1, 0, 2):  # The first gives up before the others come.
        with pytest.raises(Absent) as absent:
            Rendezvous(0, process, range(3)).vote("step", 1, sum, 0.01)
        assert absent.value.processes == [0, 2]
