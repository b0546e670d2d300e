"""`llamasup rpc-worker`."""

from typing import Annotated

import typer

from llamasup.cli.common import ServerPath, reporting


def rpc_worker(
    host: Annotated[
        str, typer.Option("-H", "--host", help="Any other has no protection: see the docs.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option("-p", "--port", min=1, max=65535)] = 50052,
    threads: Annotated[int | None, typer.Option("-t", "--threads", min=1)] = None,
    device: Annotated[
        str, typer.Option("-d", "--device", help="Such as CUDA0,CUDA1; by default every GPU.")
    ] = "",
    cache: Annotated[
        bool, typer.Option("-c", "--cache", help="Keep large tensors on disk, for the next load.")
    ] = False,
    allow_cpu: Annotated[
        bool, typer.Option("--allow-cpu", help="Use the CPU if a GPU build finds no GPU.")
    ] = False,
    server: ServerPath = None,
) -> None:
    """Lend this machine's devices to a llamasup elsewhere, which names it in --rpc."""
    with reporting(when_stopped=0) as console:
        from llamasup.integrations.rpc_worker import RpcRequest, keep_running

        devices = [name.strip() for name in device.split(",") if name.strip()]
        request = RpcRequest(host, port, threads, devices, cache, allow_cpu, server)
        keep_running(request, console, lambda at: console.result(f"RPC worker at {at}"))
