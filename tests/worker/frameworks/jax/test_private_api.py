"""What rankguard relies on in JAX's private API, and in its gloo."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jaxlib
import pytest
from launching import environment_for

from rankguard.worker.frameworks.jax import private

JOINED = """
    import gc, socket, threading, time, weakref
    import jax, jax.numpy as jnp
    from rankguard.worker.frameworks.jax import private

    def join():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
        service, client = private.start_service(endpoint, 1), private.new_client(endpoint, 0, 1)
        client.connect()
        return service, client

    private.use_collectives(lambda: private.new_collectives("127.0.0.1"))
    service, client = join()
"""


def run(source, folder):
    """In a process of its own, since a client ends its process over much."""
    command = [sys.executable, "-c", textwrap.dedent(JOINED) + textwrap.dedent(source)]
    return subprocess.run(command, env=environment_for(folder), cwd=folder, capture_output=True, text=True, timeout=120)


def test_nothing_is_missing():
    assert private.missing() is None


def test_a_shutdown_fails_every_wait_on_the_client(tmp_path):
    source = """
        threading.Timer(0.2, client.shutdown).start()
        for _ in range(2):
            try:
                client.blocking_key_value_get("never", 10**9)
            except jax.errors.JaxRuntimeError as error:
                print(str(error)[:9])
    """
    assert run(source, tmp_path).stdout.split() == ["CANCELLED"] * 2


def test_a_client_ends_its_process_when_its_connection_breaks_which_is_why_there_is_a_relay(tmp_path):
    source = """
        from rankguard.worker.system import native
        while True:  # until its long poll is under way
            for fd, inode in native.sockets():
                native.on_socket(fd, inode, lambda sock: sock.shutdown(socket.SHUT_RDWR))
            time.sleep(0.1)
    """
    done = run(source, tmp_path)
    assert done.returncode and "Terminating process" in done.stderr


def test_a_backend_is_freed_and_the_next_one_needs_no_new_trace(tmp_path):
    source = """
        double = jax.jit(lambda x: print("traced") or 2 * x)
        assert not private.backends_have_started()
        print(double(jnp.ones(())), private.backends_have_started())
        backend = weakref.ref(jax.devices()[0].client)
        client.shutdown()
        private.forget_backends()
        gc.collect()
        print(backend())
        service, client = join()
        print(double(jnp.ones(())), private.weakened(jnp.ones(2)).weak_type)
        client.shutdown()
    """
    done = run(source, tmp_path)
    assert done.stdout.split() == ["traced", "2.0", "True", "None", "2.0", "True"], done.stderr


def test_a_rank_other_than_0_writes_to_the_cache_only_when_it_is_let(tmp_path):
    source = """
        import os
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        os.mkdir("cache")
        jax.devices()
        jax._src.distributed.global_state.process_id = 1
        for function in (jnp.sin, jnp.cos):
            function(1.0)
            print(bool(os.listdir("cache")))
            private.let_every_rank_write_the_cache()
        client.shutdown()
    """
    assert run(source, tmp_path).stdout.split() == ["False", "True"]


def test_the_slots_of_a_gloo_buffers_vtable():
    library = Path(jaxlib.__file__).with_name("libjax_common.so")
    listing = subprocess.run(["nm", library], capture_output=True, text=True, check=True).stdout
    symbols = {name: int(at, 16) for at, name in re.findall(r"^(\w+) . (\w+tcp13UnboundBuffer\w+)$", listing, re.M)}
    loaded = next(line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(library.name))
    base = int(loaded.partition("-")[0], 16)
    with private.Memory() as memory:
        entries = memory.words(base + symbols["_ZTVN4gloo9transport3tcp13UnboundBufferE"] + 16, 8)
    for slot, method in private.ABORT_SLOTS.items():
        assert entries[slot] == base + symbols[f"_ZN4gloo9transport3tcp13UnboundBuffer13{method}Ev"]


@pytest.mark.parametrize(("call", "count"), [("", 1), ("private.keep_all_reduces_apart()", 2)])
def test_all_reduces_are_combined_unless_they_are_kept_apart(tmp_path, call, count):
    source = f"""
        {call}
        jax.config.update("jax_num_cpu_devices", 2)
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
        sums = jax.jit(lambda a, b: (a.sum(0), b.sum(0)), in_shardings=rows)
        print(sums.lower(jnp.ones((2, 3)), jnp.ones((2, 5))).compile().as_text().count(" all-reduce("))
        client.shutdown()
    """
    assert run(source, tmp_path).stdout.split() == [str(count)]


def test_collectives_have_the_size_that_is_swapped(tmp_path):
    """They are made with make_shared, so two words come before them, and malloc may give a few more."""
    source = """
        import ctypes

        def print_size():
            collectives = private.new_collectives("127.0.0.1")
            address = private.address_of_collectives(collectives)
            print(ctypes.CDLL(None).malloc_usable_size(ctypes.c_void_p(address - 16)) - 16)

        print_size()
        thread = threading.Thread(target=print_size)  # its heap lies near Python's objects
        thread.start()
        thread.join()
        client.shutdown()
    """
    assert private.can_swap_collectives()
    sizes = run(source, tmp_path).stdout.split()
    assert [0 <= int(size) - private.COLLECTIVES_BYTES < 32 for size in sizes] == [True, True]


@pytest.mark.jax
def test_a_backend_connects_anew_after_a_swap_and_keeps_its_programs(tmp_path):
    """The two devices reduce over gloo, which notes each connection in the service."""
    source = """
        from rankguard.worker.frameworks.jax.collectives import has_collective
        jax.config.update("jax_num_cpu_devices", 2)
        kept = private.new_collectives("127.0.0.1")
        private.use_collectives(lambda: kept)
        rows = jax.device_put(jnp.ones(2), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x")))
        total, double = jax.jit(lambda x: print("> traced") or x.sum()), jax.jit(lambda x: 2 * x)
        double(rows)
        services = [service]
        for _ in range(2):
            print(">", float(total(rows)), bool(client.key_value_dir_get_bytes("cpu:gloo")))
            client.shutdown()
            service, client = join()
            services.append(service)
            private.swap_collectives(kept, private.new_collectives("127.0.0.1"))
        with private.before_first_runs(lambda text: print(">", has_collective(text()))):
            double(rows), total(rows).block_until_ready()
        client.shutdown()
    """
    done = run(source, tmp_path)
    assert re.findall("^> (.*)", done.stdout, re.M) == ["traced", *["2.0 True"] * 2, "False", "True"], done.stderr


@pytest.mark.jax
@pytest.mark.parametrize("spec", ["jax.devices()[1]", "jax.NamedSharding(mesh, jax.P())"])
def test_one_more_program_of_each_kind_waits_for_all_that_were_dispatched(tmp_path, spec):
    source = f"""
        from rankguard.worker.frameworks.jax import dispatched
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices(), ("x",))
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: jnp.sin(y @ x), x))
        matrix = jax.device_put(jnp.ones((400, 400)), {spec})
        dispatched.await_all_on_cpus()
        results = [slow(matrix) for _ in range(3)]
        dispatched.await_all_on_cpus()
        print(all(result.is_ready() for result in results))
        client.shutdown()
    """
    done = run(source, tmp_path)
    assert done.stdout.split() == ["True"], done.stderr


@pytest.mark.jax
def test_a_warm_up_leaves_no_backend_and_no_file_and_the_cache_still_works(tmp_path):
    source = """
        import os
        from rankguard.worker.frameworks.jax import warm_up
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        os.mkdir("cache")
        make, made = warm_up._make_programs, []
        warm_up._make_programs = lambda: made.append(make() or weakref.ref(jax.devices()[0].client))
        warm_up.warm_up()
        print(made[0](), private.backends_have_started(), os.listdir("cache"))
        jnp.sin(1.0)
        print(bool(os.listdir("cache")))
        client.shutdown()
    """
    done = run(source, tmp_path)
    assert done.stdout.split() == ["None", "False", "[]", "True"], done.stderr
