"""KServe v2 on the gRPC port."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from shardbag.base.errors import InvalidRequest, NotFound, Unavailable
from shardbag.fanout.threads import off_the_loop
from shardbag.request.request import Limits, Options
from shardbag.request.request_ids import first_usable_id, new_request_id
from shardbag.router.http_answer import INLINE_BYTES, on_json_thread
from shardbag.router.kserve import metadata
from shardbag.router.kserve.inference import (
    REQUEST_PARAMETERS,
    Inference,
    InferenceAnswer,
    check_output_count,
    check_parameters,
    infer,
    inference_of,
    options_of,
)
from shardbag.router.kserve.inputs import check_input_count
from shardbag.router.kserve.tensors import InputTensor, read_contents, read_raw, shape_of
from shardbag.router.router import Router
from shardbag.transport.admission import HeldBytes
from shardbag.transport.frames import array_field, parse
from shardbag.transport.outbox import ReplyBody
from shardbag.transport.responder import Handler, Incoming
from shardbag.v1.kserve import inference_pb2 as pb
from shardbag.v1.stream_pb2 import METHOD_GET_MODEL, METHOD_LOOKUP

# Copying a larger answer would hold up the event loop for milliseconds.
_THREAD_FROM_BYTES = 2**22


def add_kserve_methods(router: Router) -> None:
    async def model_ready(call: Incoming) -> ReplyBody:
        try:
            await metadata.check_model_ready(router, _options(pb.ModelReadyRequest, call))
        except (NotFound, Unavailable):
            return _reply(pb.ModelReadyResponse(ready=False))
        return _reply(pb.ModelReadyResponse(ready=True))

    async def model_metadata(call: Incoming) -> ReplyBody:
        fields = await metadata.model_metadata(router, _options(pb.ModelMetadataRequest, call))
        return _reply(pb.ModelMetadataResponse(**fields))

    async def model_config(call: Incoming) -> ReplyBody:
        fields = await metadata.model_config(router, _options(pb.ModelConfigRequest, call))
        return _reply(pb.ModelConfigResponse(config=fields))

    probes: dict[str, Handler] = {
        "ServerLive": lambda _: _reply(pb.ServerLiveResponse(live=True)),
        "ServerReady": lambda _: _reply(pb.ServerReadyResponse(ready=metadata.is_ready(router))),
    }
    others: dict[str, Handler] = {
        "ServerMetadata": lambda _: _reply(pb.ServerMetadataResponse(**metadata.server_metadata())),
        "ModelReady": model_ready,
        "ModelMetadata": model_metadata,
        "ModelConfig": model_config,
    }
    methods = {name: (METHOD_GET_MODEL, handler) for name, handler in (probes | others).items()}
    service, rpc = _service(), router.server.rpc
    rpc.add_service(service, {**methods, "ModelInfer": (METHOD_LOOKUP, partial(_infer, router))})
    rpc.probes.update(f"/{service.full_name}/{name}" for name in probes)


def _service() -> ServiceDescriptor:
    """Our proto under the protocol's package, in a pool apart, where it clashes with no other."""
    ours = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    renamed = str(ours).replace(ours.package, "inference").replace(ours.name, "inference.proto")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(renamed, descriptor_pb2.FileDescriptorProto()))
    service: ServiceDescriptor = pool.FindServiceByName("inference.GRPCInferenceService")
    return service


def _options(kind: Any, call: Incoming) -> Options:
    wanted = parse(kind, call.request)
    return options_of(wanted.name, wanted.version)


def _reply(message: Message) -> ReplyBody:
    return ReplyBody(message.SerializeToString())


async def _infer(router: Router, call: Incoming) -> ReplyBody:
    context, size = call.context, len(call.request)
    given_ids, own_id = context.request_ids, new_request_id()
    context.request_ids = (first_usable_id(*given_ids, own_id),)

    def decode() -> Inference:
        router.limits.check_request_bytes(size)
        message = parse(pb.ModelInferRequest, call.request)
        context.request_ids = (first_usable_id(*given_ids, message.id, own_id),)
        return _inference_of(message, router.limits)

    decoded = None
    if size > INLINE_BYTES:  # Strings and typed contents take a step of Python for each id.
        held = HeldBytes(router.server.admission)
        try:
            router.limits.check_request_bytes(size)
            router.server.admission.check(size)
            held.add(3 * size)  # As it came, as a message, and as arrays.
            decoded = await on_json_thread(decode)
        except BaseException as error:
            router.server.recorder.failed(context, error)
            raise
        finally:
            held.give_back()
    answer = await infer(router, lambda: decoded or decode(), size, context, call.reservation)
    if sum([tensor.array.nbytes for tensor in answer.tensors]) > _THREAD_FROM_BYTES:
        return await off_the_loop(_encode, answer)
    return _encode(answer)


def _inference_of(message: pb.ModelInferRequest, limits: Limits) -> Inference:
    check_input_count(len(message.inputs), limits)
    check_output_count(len(message.outputs))
    check_parameters(message.parameters, REQUEST_PARAMETERS, "the request")
    for output in message.outputs:
        if output.parameters:
            check_parameters(output.parameters, (), f"output {output.name!r}")
    return inference_of(
        (message.model_name, message.model_version),
        message.id,
        _values_of(message.parameters),
        list(_inputs_of(message)),
        [output.name for output in message.outputs],
        limits,
    )


def _values_of(parameters: Mapping[str, pb.InferParameter]) -> dict[str, Any]:
    values = {}
    for name, parameter in parameters.items():
        if (choice := parameter.WhichOneof("parameter_choice")) is None:
            raise InvalidRequest(f"parameter {name!r} has no value")
        values[name] = getattr(parameter, choice)
    return values


def _inputs_of(message: pb.ModelInferRequest) -> Iterable[InputTensor]:
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise InvalidRequest(
            f"the request has {len(message.inputs)} inputs, but {len(raw)} raw_input_contents"
        )
    for position, tensor in enumerate(message.inputs):
        name = tensor.name
        if tensor.parameters:
            check_parameters(tensor.parameters, (), f"input {name!r}")
        head = name, tensor.datatype, shape_of(name, tensor.shape)
        if not raw:
            yield InputTensor(*head, tensor.contents, read_contents)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InvalidRequest(f"input {name!r:.200} has both contents and raw_input_contents")
        else:
            yield InputTensor(*head, raw[position], read_raw)


def _encode(answer: InferenceAnswer) -> ReplyBody:
    """Always raw, which is all that Triton's client reads."""
    response, data = pb.ModelInferResponse(), list[bytes | memoryview]()
    response.model_name, response.model_version, response.id = answer[:3]
    for name, datatype, array, unknown_keys in answer.tensors:
        output = response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        if unknown_keys:
            output.parameters["unknown_keys"].int64_param = unknown_keys
        data += array_field(response.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, np.ascontiguousarray(array))
    return ReplyBody(b"".join([response.SerializeToString(), *data]))
