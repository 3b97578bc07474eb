"""The benchmark's streaming client for a Triton model, over gRPC."""

import json

import grpc  # type: ignore[import-untyped]
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.bench.load import Trace
from despina.bench.workload import Job
from despina.errors import DespinaError

_CHECK_SECONDS = 10


def _request(model: str, job: Job) -> bytes:
    parameters = {"max_tokens": job.max_tokens, "temperature": 0, "ignore_eos": True}
    strings = {"text_input": job.text.encode(), "sampling_parameters": json.dumps(parameters).encode()}
    if job.media:
        strings[job.media] = job.file
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in strings.items():
        request.inputs.add(name=name, datatype="BYTES", shape=[1])
        request.raw_input_contents.append(len(value).to_bytes(4, "little") + value)
    for name in ("stream", "return_num_input_tokens", "return_num_output_tokens"):
        request.inputs.add(name=name, datatype="BOOL", shape=[1])
        request.raw_input_contents.append(b"\1")
    return request.SerializeToString()


class TritonClient:
    """A client that reads raw protobuf messages: tritonclient's wrappers and arrays cost more than gRPC."""

    def __init__(self, url: str, model: str | None = None) -> None:
        self.url = url
        self.model = model or ""

    async def open(self) -> None:
        self._channel = grpc.aio.insecure_channel(self.url)
        try:
            index = await service_pb2_grpc.GRPCInferenceServiceStub(self._channel).RepositoryIndex(
                service_pb2.RepositoryIndexRequest(ready=True), timeout=_CHECK_SECONDS
            )
        except grpc.RpcError as error:
            raise DespinaError(
                f"no Triton answers gRPC at {self.url}; an OpenAI-compatible server's URL starts with http://"
            ) from error
        ready = sorted({model.name for model in index.models})
        self.model = self.model or (ready[0] if len(ready) == 1 else "")
        if self.model not in ready:
            raise DespinaError(f"choose a model with --model; ready: {', '.join(ready) or 'none'}")
        # A stream for each request, as separate users have. On a shared one, an error names no request.
        self._infer = self._channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    async def stream(self, job: Job, trace: Trace) -> None:
        call = self._infer(_request(self.model, job))
        failure = None
        try:
            # Read to the end even after an error: a late cancellation keeps Triton 2.51 from unloading.
            while (message := await call.read()) is not grpc.aio.EOF:
                failure = failure or message.error_message
                response = message.infer_response
                for output, content in zip(response.outputs, response.raw_output_contents, strict=True):
                    if output.name == "num_output_tokens":
                        trace.add(int.from_bytes(content, "little"))
                    elif output.name == "num_input_tokens":
                        trace.input_tokens = int.from_bytes(content, "little")
        except grpc.aio.AioRpcError as error:
            failure = f"{error.code().name}: {error.details()}"
        if failure:
            raise DespinaError(failure)

    async def close(self) -> None:
        await self._channel.close()
