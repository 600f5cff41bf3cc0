"""`jax-overlap run` and `enable`: scripts run as under `python`, and get groups by themselves."""

import json
import subprocess
import sys
import textwrap

import pytest

import jax_overlap
from launching import launch, worker_environment
from rewrite_support import needs_rewrite

pytestmark = pytest.mark.every_jax

MLP = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def mlp_for(mesh, axis="tensor"):
    def array(shape, *spec):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, P(*spec)))

    def mlp(x, up, down):
        print("traced")
        h = jax.lax.with_sharding_constraint(x @ up, NamedSharding(mesh, P(None, axis)))
        return jax.nn.gelu(h) @ down

    shapes = array((8192, 4096), axis), array((4096, 14336), None, axis), array((14336, 4096), axis)
    return jax.jit(mlp, out_shardings=shapes[0].sharding), shapes
"""
ON_MESH = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def ones_on(devices, *names):
    mesh = Mesh(np.reshape(devices, (1,) * (len(names) - 1) + (-1,)), names)
    return jax.jit(lambda: jax.numpy.ones(8), out_shardings=NamedSharding(mesh, P(names[-1])))
"""


@pytest.fixture
def script(tmp_path):
    def write(*parts, name="script.py"):
        (path := tmp_path / name).write_text("".join(map(textwrap.dedent, parts)))
        return path

    return write


def python(*arguments, cwd=None, stdin=""):
    environment = worker_environment({"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 4})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=cwd, input=stdin
    )


def run(*arguments, **options):
    return python("-m", "jax_overlap", "run", *arguments, **options)


def with_pass(test):
    for mark in needs_rewrite:
        test = mark(test)
    return test


@pytest.mark.parametrize("command", [["own.py"], ["-m", "own"]], ids=["script", "module"])
def test_a_script_runs_as_under_python(script, tmp_path, command):
    script(
        """
        import json, os, sys
        early = "jax" in sys.modules
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        print(json.dumps([early, str(jax.numpy.ones(1).dtype), __name__, __file__, input()]))
        print(json.dumps([sys.argv, sys.path]))
        sys.exit(7)
        """,
        name="own.py",
    )
    arguments = *command, "--axis", "-m", "zwei Wörter"
    options = {"cwd": tmp_path, "stdin": "typed\n"}
    theirs, ours = python(*arguments, **options), run("--axis", "tensor", *arguments, **options)
    assert (ours.stdout, ours.returncode) == (theirs.stdout, 7), ours.stderr
    assert json.loads(ours.stdout.splitlines()[0])[:2] == [False, "float64"]


def test_an_error_shows_only_the_scripts_frames(script):
    path = script("raise KeyError('own')")
    ours = run("--axis", "tensor", path)
    assert ours.returncode == 1
    assert ours.stderr == python(path).stderr + "jax_overlap: the script used no device of JAX's\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--axis", "tensor", "absent.py"], "there is no script 'absent.py'"),
        (["--axis", "a,a", "-m", "this"], "tuple of different names"),
        (["--axis", "", "-m", "this"], "is not the name of a mesh axis"),
        (["--axis", "a", "--timeout-s", "0", "-m", "this"], "must be a positive"),
        (["-m", "this"], "--axis"),
    ],
)
def test_a_bad_command_is_refused_before_the_script_starts(arguments, message):
    done = run(*arguments)
    assert done.returncode == 2 and message in done.stderr and not done.stdout, done.stderr


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ((), {}, "needs the name of a mesh axis"),
        ((3,), {}, "is not the name of a mesh axis"),
        (("tensor",), {"rewrite": False}, "has no option 'rewrite'"),
        (("tensor",), {"workspace_bytes": -1}, "must be an integer"),
    ],
)
def test_enable_refuses_bad_arguments(axes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_overlap.enable(*axes, **options)


def test_a_missing_axis_is_reported_with_the_axes_that_were_seen(script):
    path = script(ON_MESH, 'ones_on(jax.devices(), "tensor", "model")()')
    done = run("--axis", "tensor", "--axis", "model", path)
    assert done.returncode == 0 and done.stderr.count("jax_overlap:") == 1, done.stderr
    assert "with the axis 'tensor' and more than one" in done.stderr
    assert "axes 'tensor' of size 1, 'model' of size 4." in done.stderr


@with_pass
def test_each_mesh_gets_its_group_and_no_program_is_compiled_twice(script):
    path = script(
        MLP,
        """
        import jax_overlap
        devices = np.array(jax_overlap.preview_devices(8))
        meshes = Mesh(devices, ("tensor",)), Mesh(devices.reshape(2, 4), ("data", "expert"))
        programs = [mlp_for(mesh, mesh.axis_names[-1]) for mesh in meshes]
        programs.append(mlp_for(Mesh(devices[:2], ("other",)), "other"))
        for mlp, shapes in programs * 2:
            print(len(jax_overlap.explain(mlp.lower(*shapes).compile())))
        """,
    )
    done = run("--axis", "tensor", "--axis", "expert", path)
    assert done.stdout.split() == "traced 2 traced 2 traced 0 2 2 0".split(), done.stderr  # noqa: SIM905
    said = [line for line in done.stderr.splitlines() if line.startswith("jax_overlap:")]
    assert len(said) == 2, done.stderr
    assert all("jit_mlp makes 2 of our calls (1 all_gather on fused, 1 reduce_s" in s for s in said)


@with_pass
def test_a_programs_own_initialize_wins_and_enable_takes_over_after_it(script):
    path = script(
        MLP,
        """
        import jax_overlap
        jax_overlap.enable("tensor")
        mesh = Mesh(np.array(jax_overlap.preview_devices(8)), ("tensor",))
        mlp, shapes = mlp_for(mesh)
        def calls():
            print(len(jax_overlap.explain(mlp.lower(*shapes).compile())))
        calls()
        with jax_overlap.initialize(mesh, "tensor", timeout_s=5):
            calls()
        calls()
        """,
    )
    done = python(path)
    assert done.stdout.replace("traced", "").split() == ["2", "0", "2"], done.stderr


def test_meshes_of_some_processes_need_only_those(script):
    path = script(
        ON_MESH,
        """
        from jax_overlap._base import state
        first = jax.process_index() // 2 * 2
        if first:
            ones_on(jax.devices()[first : first + 2], "tensor")()
        ones_on(jax.devices(), "data", "tensor")()
        print(sorted(group.ranks for group in state.live()))
        """,
    )
    done = launch("-m", 4, "jax_overlap", "run", "--axis", "tensor", "--timeout-s", 60, path)
    assert [out.splitlines()[-1] for out in done.stdout] == ["[4]"] * 2 + ["[2, 4]"] * 2


def test_a_process_that_never_compiles_ends_the_others_in_our_error(script):
    path = script(
        ON_MESH,
        """
        import time
        time.sleep(100) if jax.process_index() else ones_on(jax.devices(), "tensor")()
        """,
    )
    done = python(
        "-m", "jax_overlap", "launch", "-n", 2, "--axis", "tensor", "--timeout-s", 1, path
    )
    message = "process 1 did not compile a program for this mesh within timeout_s=1"
    assert done.returncode == 1 and message in done.stderr, done.stderr
