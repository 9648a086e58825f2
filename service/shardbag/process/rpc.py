"""The gRPC side of a server: its streams, the token check, health and reflection."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardbag.base.context import CallContext
from shardbag.base.errors import Error, InvalidRequest, Unauthenticated, Unavailable
from shardbag.process.certificates import Certificates
from shardbag.process.ports import listen
from shardbag.process.settings import Settings
from shardbag.transport.addresses import Address
from shardbag.transport.admission import Reservation
from shardbag.transport.channels import MAX_QUEUED_HEADER, SLOW_LINK_HEADER, server_options
from shardbag.transport.frames import with_field
from shardbag.transport.outbox import ReplyBody
from shardbag.transport.responder import GrpcContext, Handler, Incoming, Responder, context_for
from shardbag.transport.security import Security
from shardbag.transport.status import message_of, status_of
from shardbag.v1.embeddings_pb2 import LookupResponse

_SERVING = health_pb2.HealthCheckResponse.SERVING
_NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING
# Well within the silence that a caller takes for a stall.
_HEARTBEAT_SECONDS = 0.2


class RpcServer:
    """Serves `handler` on the stream at `stream_path`, and as the unary methods in `unary`."""

    def __init__(
        self,
        settings: Settings,
        stream_path: str,
        unary: Mapping[str, int],
        handler: Handler,
        max_request_bytes: int,
    ) -> None:
        self._handler, self._max_request_bytes = handler, max_request_bytes
        self._headers = ((MAX_QUEUED_HEADER, str(settings.max_queued_requests)),)
        self._responders: set[Responder] = set()
        self._is_draining = False
        self.screen: Callable[[int, CallContext], None] = lambda method, context: None
        """Sees each unary call before its message is read, and may raise to refuse it."""
        tls, is_mutual = settings.security.tls, settings.security.mutual_tls
        self.certificates = None if tls is None else Certificates(tls, is_mutual)
        self.probes: set[str] = set()
        """The paths of the methods that, like the health service, need no token."""
        security = settings.security
        guards = [] if security.token is None else [_TokenCheck(security, self.probes)]
        self._server = grpc.aio.server(
            interceptors=guards, options=server_options(max_request_bytes, settings.max_connections)
        )

        _, self._service, stream_name = stream_path.split("/")
        methods: dict[str, Any] = {stream_name: grpc.stream_stream_rpc_method_handler(self._stream)}
        for name, method in unary.items():
            methods[name] = self._unary(method, handler)
        self._services: list[str] = []
        self._descriptors = _Descriptors()
        self._add_methods(self._service, methods)
        self._health = _Health()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.port = self._bind(settings)

    def add_service(
        self, service: ServiceDescriptor, unary: Mapping[str, tuple[int, Handler]]
    ) -> None:
        """Before `start`. Each method has a handler, and the number that `screen` sees."""
        self._descriptors.pools.insert(0, service.file.pool)
        methods = {name: self._unary(*method) for name, method in unary.items()}
        self._add_methods(service.full_name, methods)

    def _add_methods(self, service: str, methods: dict[str, Any]) -> None:
        self._services.append(service)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, methods)]
        )

    def _bind(self, settings: Settings) -> int:
        listen(settings.host, settings.port, "--port").close()  # gRPC would not say what is wrong.
        address = str(Address(settings.host, settings.port))
        try:
            if self.certificates is None:
                return self._server.add_insecure_port(address)
            return self._server.add_secure_port(address, self.certificates.grpc_credentials())
        except RuntimeError:
            raise Error(f"cannot listen on {address}; choose another --port or --host") from None

    async def start(self) -> None:
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, cast(Any, self._descriptors))
        await self.set_ready(False)
        await self._server.start()

    async def set_ready(self, is_ready: bool) -> None:
        for service in ("", *self._services):
            await self._health.set(service, _SERVING if is_ready else _NOT_SERVING)

    @property
    def has_streams(self) -> bool:
        return bool(self._responders)

    def announce_change(self) -> None:
        for responder in self._responders:
            responder.announce_change()

    async def drain(self, seconds: float) -> None:
        """Tell the streams, refuse new calls, and wait for the rest."""
        self._is_draining = True
        self._health.is_closing.set()
        for responder in self._responders:
            responder.announce_drain()
        await self._server.stop(seconds)

    async def _stream(self, _requests: object, context: GrpcContext) -> None:
        is_slow = _header(context.invocation_metadata(), SLOW_LINK_HEADER) is not None
        agreed = [(SLOW_LINK_HEADER, "1")] if is_slow else []
        await context.send_initial_metadata((*self._headers, *agreed))
        responder = Responder(context, self._handler, self._max_request_bytes, is_slow)
        heartbeats = asyncio.create_task(self._send_heartbeats(responder)) if is_slow else None
        if self._is_draining:
            responder.announce_drain()
        self._responders.add(responder)
        try:
            await responder.run()
        except Error as error:
            await _abort(context, error)
        finally:
            self._responders.remove(responder)
            if heartbeats is not None:
                heartbeats.cancel()

    async def _send_heartbeats(self, responder: Responder) -> None:
        """A caller's ping waits behind its upload, so it gets signs of life unasked."""
        while not self._is_draining:
            responder.send_heartbeat()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _unary(self, method: int, handler: Handler) -> Any:
        async def answer(_: Any, context: GrpcContext) -> bytes:
            reservation, remaining = Reservation(), context.time_remaining()
            timeout = None if remaining is None else max(remaining, 1e-6)
            headers: Any = context.invocation_metadata() or ()
            given = _header(headers, "x-request-id")
            call_context = context_for(timeout, [given] if given else [], headers)
            try:
                self.screen(method, call_context)
                if not isinstance(request := await context.read(), bytes):
                    raise InvalidRequest("the call has no message")
                # Runs once the reply has gone out, so that one that is not read still counts.
                context.add_done_callback(lambda _: reservation.give_back())  # type: ignore[arg-type]
                outcome = handler(Incoming(method, request, call_context, reservation))
                response, data, messages = (
                    outcome if isinstance(outcome, ReplyBody) else await outcome
                )
            except Exception as error:
                await _abort(context, error)
            if messages:
                return bytes(messages[0])
            return (
                with_field(LookupResponse.VALUES_FIELD_NUMBER, data, response) if data else response
            )

        # The same on the wire, and the call can be refused before its message is read.
        return grpc.stream_unary_rpc_method_handler(answer)


class _Descriptors:
    """Protobuf's pools as one, for reflection, since another's service may have its own pool."""

    def __init__(self) -> None:
        self.pools = [descriptor_pool.Default()]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def find(*arguments: Any) -> Any:
            for pool in self.pools:
                with suppress(KeyError):
                    return getattr(pool, method)(*arguments)
            raise KeyError(arguments)

        return find


class _Health(health.aio.HealthServicer):
    """Ends its watches, which never end by themselves, so that they do not hold up a drain."""

    def __init__(self) -> None:
        super().__init__()
        self.is_closing = asyncio.Event()

    async def Watch(self, request: Any, context: Any) -> None:
        watch = asyncio.create_task(super().Watch(request, context))
        try:
            await self.is_closing.wait()
        finally:
            watch.cancel()
            await asyncio.gather(watch, return_exceptions=True)
        await _abort(context, Unavailable("shutting down"))


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, security: Security, probes: set[str]) -> None:
        self._security, self._probes = security, probes

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        try:
            path = handler_call_details.method
            if not (path.startswith(f"/{health.SERVICE_NAME}/") or path in self._probes):
                metadata = handler_call_details.invocation_metadata
                self._security.check_token(_header(metadata, "authorization"))
        except Unauthenticated as error:
            refusal = error

            async def refuse(_requests: object, context: GrpcContext) -> None:
                await _abort(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


def _header(metadata: Any, name: str) -> str | None:
    return next((value for key, value in metadata or () if key == name), None)


async def _abort(context: GrpcContext, error: Exception) -> None:
    try:
        await context.abort(status_of(error).grpc, message_of(error))
    except grpc.aio.InternalError:
        # The caller has gone, and grpcio would log a traceback for each such call.
        raise asyncio.CancelledError from None
