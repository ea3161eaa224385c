"""Beam's Python workers as threads of this process, for a Flink on the same machine.

Beam's own loopback pool takes orders on every network interface, and prints a trace for each bundle
that a cancelled job cuts short.
"""

import threading
import traceback
from collections.abc import Callable
from typing import Any

import grpc
from apache_beam.portability.api import beam_fn_api_pb2, beam_fn_api_pb2_grpc
from apache_beam.runners.worker.sdk_worker import SdkHarness
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer
from apache_beam.utils.thread_pool_executor import shared_unbounded_instance


def start_pool(port: int = 0) -> tuple[grpc.Server, str]:
    """The server, and its address."""
    server = grpc.server(shared_unbounded_instance())
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(_Pool(), server)
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    return server, f"127.0.0.1:{port}"


class _Pool(BeamFnExternalWorkerPoolServicer):
    def StartWorker(self, request: Any, _: object) -> Any:
        harness = _Harness(request.control_endpoint.url, worker_id=request.worker_id)
        self._worker_threads[request.worker_id] = harness
        threading.Thread(target=harness.run, daemon=True).start()
        return beam_fn_api_pb2.StartWorkerResponse()


class _Harness(SdkHarness):
    def _execute(self, task: Callable[[], Any], request: Any) -> None:
        def tell_only_flink() -> Any:
            try:
                return task()
            except Exception:
                return beam_fn_api_pb2.InstructionResponse(
                    instruction_id=request.instruction_id, error=traceback.format_exc()
                )

        super()._execute(tell_only_flink, request)
