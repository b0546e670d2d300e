import concurrent.futures
import contextlib
import fcntl
import functools
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import faulty_server
from llamasup.binary.backend import Backend
from llamasup.binary.build import BuildRequest, build
from llamasup.binary.locate import describe
from llamasup.binary.pin import load_pin
from llamasup.binary.source import prepare_source
from llamasup.cli.console import Console
from llamasup.errors import InputError
from llamasup.plan.worker_spec import plan_command
from other_servers import BUILDS, PIN, VULKAN_PACKAGES, conda_prefix, older_server
from prerequisites import require
from running import Running
from shaped_model import LARGE, SMALL, write_shaped_model
from stand_in_gpus import StandInGpus, compile_stand_in
from tiny_model import write_tiny_model


def pytest_addoption(parser):
    parser.addoption("--server", help="a llama-server to test instead of the pinned CPU build")
    parser.addoption("--backend", default="cpu", help="the one that --server was built for")
    parser.addoption(
        "--wheels", help="a folder of wheels for tests/release, which builds none then"
    )
    parser.addoption("--wheel-variable", action="append", help="for CMake, in tests/release")
    parser.addoption("--stand-in", action="store_true", help="run tests/gpu on a stand-in GPU")


@pytest.fixture(scope="session")
def server(pytestconfig):
    """The real pinned server, built into the user's cache the first time."""
    if named := pytestconfig.getoption("--server"):
        return Path(named)
    capture = pytestconfig.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled(), contextlib.closing(Console()) as console:
        return build(load_pin(), BuildRequest(Backend.CPU), console)


@pytest.fixture(scope="session")
def flags(server):
    return describe(server).flags


@pytest.fixture(scope="session", autouse=True)
def clean_environment(server):
    """Tests see none of the developer's llama.cpp settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LLAMA_")]:
            patch.delenv(name)
        patch.setenv("LLAMASUP_SERVER", str(server))
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A test marked `alone` waits for those in other processes, and holds back new ones."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    shared = Path(item.config.option.basetemp).parent
    with (shared / "gate.lock").open("w") as gate, (shared / "machine.lock").open("w") as machine:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(machine, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        return (yield)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture
def events():
    return []


@pytest.fixture
def check(events):
    """What `llamasup check` does with these words, in this process."""

    def run(*words, server=None):
        words = [*words, "--server", server] if server else words
        return plan_command([str(word) for word in words], events.append)

    return run


@pytest.fixture
def refusal(check):
    """The message with which these words are refused as wrong input."""

    def run(*words, **settings):
        with pytest.raises(InputError) as caught:
            check(*words, **settings)
        return str(caught.value)

    return run


@pytest.fixture
def launch(tmp_path):
    """Start `llamasup run` with these words. What is left of it is killed after the test."""
    started = []

    def run(*words, wait=True, **settings):
        started.append(Running(words, tmp_path / f"run-{len(started)}", **settings))
        return started[-1].ready() if wait else started[-1]

    yield run
    for running in started:
        running.close()


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    """A `llamasup run` for the tests that leave it as they found it."""
    running = Running([tiny, "--flash-attn", "on"], tmp_path_factory.mktemp("served") / "run")
    yield running.ready()
    running.close()


@pytest.fixture
def wrapped(server, tmp_path):
    """The real server behind a few lines of shell, for faults that it cannot be made to show."""

    def write(lines):
        script = tmp_path / "wrapped-server"
        script.write_text(f'#!/bin/sh\n{lines}\nexec "{server}" "$@"\n')
        script.chmod(0o755)
        return script

    return write


@pytest.fixture
def held(wrapped, tmp_path):
    """A server whose loads stand still while the file `hold`, or `hold` + $HOLD, exists."""
    stop = f'if [ "$1" = --model ] && [ -e {tmp_path}/hold$HOLD ]; then'
    wait = f"while [ -e {tmp_path}/hold$HOLD ]; do sleep 0.05; done; fi"
    return wrapped(f"{stop} {wait}")


@pytest.fixture
def faulty(server, wrapped, tmp_path):
    """A server that has the fault which the file `fault` names; see faulty_server.py."""
    relay = f'"{sys.executable}" -S "{faulty_server.__file__}" "{tmp_path}/fault" "{server}"'
    return wrapped(f'case "$*" in *--host*) exec {relay} "$@";; esac')


@pytest.fixture
def serve(launch, config):
    """Start `llamasup serve` with this config."""
    return lambda text, *words, **more: launch(config(text), *words, verb="serve", **more)


@pytest.fixture
def pool():
    threads = concurrent.futures.ThreadPoolExecutor(16)
    yield threads
    threads.shutdown(wait=False)


@pytest.fixture(scope="session")
def binaries(server):
    """A binary's description, by the name of its build."""
    return functools.cache(lambda name: describe(server if name == PIN else older_server(name)))


@pytest.fixture(params=[*BUILDS, PIN])
def build_name(request):
    return request.param


@pytest.fixture
def binary(binaries, build_name):
    """Each of the eight builds in turn."""
    return binaries(build_name)


@pytest.fixture(scope="session")
def hub_model():
    """The file of a real small model, converted into the user's cache the first time."""
    return functools.cache(lambda name: plan_command([f"hf:{name}"], lambda _: None).model)


@pytest.fixture(scope="session")
def embedder(hub_model):
    return hub_model("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def reranker(hub_model):
    return hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="session")
def templates():
    """The chat templates in the pin's tree."""
    return prepare_source(load_pin(), lambda _: None) / "models" / "templates"


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    """The file of a generated model, by the name of its shape in shaped_model.py."""
    folder = tmp_path_factory.mktemp("shapes")
    shapes = SMALL | LARGE
    return functools.cache(lambda name: write_shaped_model(folder / f"{name}.gguf", shapes[name]))


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    require(sys.platform == "linux", "Linux, for the stand-in GPUs")
    source = prepare_source(load_pin(), lambda _: None)
    return compile_stand_in(source, tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def gpus(stand_in_library, server, tmp_path):
    """Stand-in GPUs of these sizes in MiB. A command that gets their `variables` sees them."""
    return lambda *sizes, **kind: StandInGpus(
        stand_in_library, server, tmp_path / "gpus", sizes, **kind
    )


@pytest.fixture
def config(tmp_path, tiny):
    """Write llamasup.toml, beside a tiny.gguf."""
    shutil.copy(tiny, tmp_path / "tiny.gguf")

    def write(text):
        (tmp_path / "llamasup.toml").write_text(textwrap.dedent(text))
        return tmp_path / "llamasup.toml"

    return write


@pytest.fixture(scope="session")
def vulkan_sdk():
    """A folder for VULKAN_SDK, which holds lavapipe too."""
    require(sys.platform == "linux", "Linux, for Vulkan")
    return conda_prefix("vulkan", *VULKAN_PACKAGES)


@pytest.fixture
def lavapipe(vulkan_sdk):
    """The variables that make lavapipe a server's only Vulkan device, and ask for it."""
    (driver,) = vulkan_sdk.glob("share/vulkan/icd.d/lvp_icd*.json")
    return {"VK_DRIVER_FILES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}
