"""The client's end of an HTTP/2 connection that carries a single stream (RFC 9113).

grpcio hands each message through three threads, and copies it twice on its way in; h2 costs about
as much. Here a message is read on the event loop, and straight into its final buffer.
"""

import asyncio
import struct
from collections.abc import Sequence
from typing import Any, Protocol, cast

import hpack

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PUSH_PROMISE = 0, 1, 3, 4, 5
_PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 6, 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 2, 4, 5
_CONNECTION, _STREAM = 0, 1

# A frame starts with its length and type in one word, its flags, and its stream.
_HEAD = struct.Struct(">IBI")
_SETTING, _WORD = struct.Struct(">HI"), struct.Struct(">I")
_31_BITS = 2**31 - 1
_DEFAULT_WINDOW, _DEFAULT_FRAME_BYTES, _LARGEST_FRAME_BYTES = 2**16 - 1, 2**14, 2**24 - 1

# All that arrives is taken at once, so only TCP need hold the server back.
WINDOW_BYTES = 2**30
# Holds any frame but DATA, whole.
_SCRATCH_BYTES = 2**16
# A space this small, such as a message's prefix, is not worth a read of its own.
_TINY_BYTES = 1024
# Pings and settings that are answered while the socket is full. Their answers wait in memory.
_MOST_UNSENT_ACKS = 1000
_NOTHING = memoryview(b"")


class Receiver(Protocol):
    """Hears an `Http2Stream`, and supplies the memory that its data is read into.

    It may raise ValueError, which ends the stream as malformed.
    """

    def headers_received(self, headers: dict[str, str]) -> None: ...
    def space(self) -> memoryview:
        """Where the next bytes of data go. It is never empty."""

    def filled(self, count: int) -> None: ...
    def became_writable(self) -> None: ...
    def going_away(self) -> None: ...
    def ended(self, why: str) -> None: ...


class Http2Stream(asyncio.BufferedProtocol):
    """One request and its response, as HTTP/2 frames on a connection that carries nothing else.

    It never sends more than the server's flow-control windows allow. Its receiver hears of the
    end once, and of no data after that.
    """

    def __init__(self, headers: Sequence[tuple[str, str]], receiver: Receiver) -> None:
        self.is_writable = False
        """Whether all that was written has gone to the socket, or nearly."""
        self._request_headers, self._receiver = headers, receiver
        self._transport: asyncio.Transport | None = None
        self._has_ended = self._is_paused = self._reads_in_place = False
        self.has_settings = False
        """Whether the server has begun to speak HTTP/2."""
        self.has_hung_up = False
        """Whether the connection was made, and then ended by the server or the network."""

        self._scratch, self._held = memoryview(bytearray(_SCRATCH_BYTES)), 0
        self._data_left = self._padding_left = self._unacknowledged = 0
        self._header_block, self._is_last_block = b"", False
        self._decoder = hpack.Decoder()

        self._unsent, self._unsent_acks = _NOTHING, 0
        self._windows = {_CONNECTION: _DEFAULT_WINDOW, _STREAM: _DEFAULT_WINDOW}
        self._initial_window, self._frame_bytes = _DEFAULT_WINDOW, _DEFAULT_FRAME_BYTES

    @property
    def socket(self) -> Any:
        """None unless it is connected."""
        is_open = self._transport is not None and not self._transport.is_closing()
        return self._transport.get_extra_info("socket") if self._transport and is_open else None

    def write(self, data: bytes) -> None:
        """Only while it `is_writable`."""
        self._unsent = memoryview(data)
        self._send_data()

    def end(self, why: str) -> None:
        """Tells the receiver, once. Whoever owns the stream must then `close` it."""
        if not self._has_ended:
            self._has_ended, self.is_writable, self._unsent = True, False, _NOTHING
            self._receiver.ended(why)

    def close(self) -> None:
        """Never from the receiver: asyncio's TLS breaks if it is aborted in the midst of a read."""
        self.end("it is no longer needed")
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._has_ended:
            self.close()
            return
        settings = {
            _ENABLE_PUSH: 0,
            _INITIAL_WINDOW_SIZE: WINDOW_BYTES,
            _MAX_FRAME_SIZE: _LARGEST_FRAME_BYTES,
        }
        self._transport.write(_PREFACE)
        self._send(_SETTINGS, 0, _CONNECTION, b"".join(_SETTING.pack(*s) for s in settings.items()))
        self._send(_WINDOW_UPDATE, 0, _CONNECTION, _WORD.pack(WINDOW_BYTES - _DEFAULT_WINDOW))
        block = _encode_headers(self._request_headers)
        for start in range(0, len(block), _DEFAULT_FRAME_BYTES):
            stop = start + _DEFAULT_FRAME_BYTES
            flags = _END_HEADERS if stop >= len(block) else 0
            self._send(_CONTINUATION if start else _HEADERS, flags, _STREAM, block[start:stop])
        self._resume()

    def eof_received(self) -> None:
        # Before `connection_lost`, the transport would wait to send all that it holds.
        self.has_hung_up = self._transport is not None
        self.end("the connection was closed")

    def connection_lost(self, error: Exception | None) -> None:
        self.has_hung_up = self._transport is not None
        self._transport = None  # To abort it now would make asyncio close it twice.
        self.end(str(error or "") or "the connection was closed")

    def pause_writing(self) -> None:
        self._is_paused, self.is_writable = True, False

    def resume_writing(self) -> None:
        self._is_paused, self._unsent_acks = False, 0
        self._resume()

    def get_buffer(self, _size_hint: int) -> memoryview:
        if self._data_left >= _SCRATCH_BYTES and len(space := self._receiver.space()) > _TINY_BYTES:
            self._reads_in_place = True
            return space[: self._data_left]
        self._reads_in_place = False
        return self._scratch[self._held :]

    def buffer_updated(self, count: int) -> None:
        try:
            if not self._reads_in_place:
                self._read_frames(self._scratch[: self._held + count])
            elif not self._has_ended:
                self._data_left -= count
                self._receiver.filled(count)
        except (ValueError, struct.error) as error:
            self.end(f"it sent a malformed frame: {error}")

    def _read_frames(self, unread: memoryview) -> None:
        while unread and not self._has_ended:
            if self._data_left:
                space = self._receiver.space()
                used = min(self._data_left, len(unread), len(space))
                space[:used] = unread[:used]
                self._data_left -= used
                self._receiver.filled(used)
            elif self._padding_left:
                used = min(self._padding_left, len(unread))
                self._padding_left -= used
            elif len(unread) < _HEAD.size or not (used := self._read_frame(unread)):
                break
            unread = unread[used:]
        self._held = 0 if self._has_ended else len(unread)
        if self._held:
            self._scratch[: self._held] = unread

    def _read_frame(self, unread: memoryview) -> int:
        """Act on a whole frame, or on the head of a DATA frame. Returns the bytes used, if any."""
        word, flags, stream = _HEAD.unpack_from(unread)
        size, kind, stream = word >> 8, word & 255, stream & _31_BITS
        if not self.has_settings and kind != _SETTINGS:
            self.end("it does not speak HTTP/2")
        elif kind == _DATA:
            return self._begin_data(size, flags, stream, unread)
        elif (end := _HEAD.size + size) <= len(unread):
            self._obey(kind, flags, stream, unread[_HEAD.size : end])
            return int(end)
        elif end > _SCRATCH_BYTES:
            raise ValueError(f"one of type {kind} has {size} bytes")
        return 0

    def _begin_data(self, size: int, flags: int, stream: int, unread: memoryview) -> int:
        used, padding = _HEAD.size, 0
        if flags & _PADDED:
            if len(unread) == used:
                return 0
            used, padding = used + 1, unread[used]
        self._data_left, self._padding_left = size + _HEAD.size - used - padding, padding
        if stream != _STREAM or self._data_left < 0:
            raise ValueError(f"DATA of {size} bytes, {padding} of them padding, on stream {stream}")
        if flags & _END_STREAM:
            self.end("the stream ended with no status")
        self._unacknowledged += size
        if self._unacknowledged >= WINDOW_BYTES // 2:
            for target in (_CONNECTION, _STREAM):
                self._send(_WINDOW_UPDATE, 0, target, _WORD.pack(self._unacknowledged))
            self._unacknowledged = 0
        return used

    def _obey(self, kind: int, flags: int, stream: int, body: memoryview) -> None:
        if kind == _PUSH_PROMISE or (kind <= _CONTINUATION and stream not in self._windows):
            raise ValueError(f"one of type {kind} on stream {stream}")
        if kind == _WINDOW_UPDATE:
            self._windows[stream] += _WORD.unpack(body)[0] & _31_BITS
            if self._unsent:
                self._resume()
        elif kind == _PING and not flags & _ACK:
            if len(body) != 8:
                raise ValueError(f"a PING has {len(body)} bytes")
            self._acknowledge(_PING, bytes(body))
        elif kind == _SETTINGS and not flags & _ACK:
            self._apply_settings(body)
        elif kind in (_HEADERS, _CONTINUATION):
            self._read_headers(kind, flags, body)
        elif kind == _RST_STREAM:
            self.end(f"the stream was reset, with HTTP/2 error {_WORD.unpack(body)[0]}")
        elif kind == _GOAWAY:
            last_stream, code = struct.unpack_from(">II", body)
            # A graceful one lets the stream run to its end.
            if code or last_stream & _31_BITS < _STREAM:
                self.end(f"it is going away, with HTTP/2 error {code}: {bytes(body[8:208])!r}")
            else:
                self._receiver.going_away()

    def _apply_settings(self, body: memoryview) -> None:
        self.has_settings = True
        for name, value in _SETTING.iter_unpack(body):
            if name == _INITIAL_WINDOW_SIZE:
                self._windows[_STREAM] += value - self._initial_window
                self._initial_window = value
            elif name == _MAX_FRAME_SIZE:
                if not _DEFAULT_FRAME_BYTES <= value <= _LARGEST_FRAME_BYTES:
                    raise ValueError(f"its largest frame is to have {value} bytes")
                self._frame_bytes = value
        self._acknowledge(_SETTINGS, b"")
        self._resume()

    def _acknowledge(self, kind: int, body: bytes) -> None:
        self._unsent_acks += self._is_paused
        if self._unsent_acks > _MOST_UNSENT_ACKS:
            self.end("it keeps sending pings or settings, and reads nothing")
        else:
            self._send(kind, _ACK, _CONNECTION, body)

    def _read_headers(self, kind: int, flags: int, body: memoryview) -> None:
        if kind == _HEADERS:
            self._is_last_block = bool(flags & _END_STREAM)
            if flags & _PADDED and body:
                body = body[1 : max(len(body) - body[0], 0)]
            if flags & _PRIORITY:
                body = body[5:]
        self._header_block += body
        if len(self._header_block) > _SCRATCH_BYTES:
            raise ValueError(f"its headers pass {_SCRATCH_BYTES} bytes")
        if flags & _END_HEADERS:
            block, self._header_block = self._header_block, b""
            try:
                headers = self._decoder.decode(block)
            except hpack.HPACKError as error:  # Its text may hold the whole block.
                raise ValueError(f"its headers cannot be decoded: {type(error).__name__}") from None
            self._receiver.headers_received({str(each[0]): str(each[1]) for each in headers})
            if self._is_last_block:
                self.end("the stream ended with no status")

    def _resume(self) -> None:
        if self._is_paused:  # Or each small window update would put one more frame in memory.
            return
        self._send_data()
        if self.is_writable:
            self._receiver.became_writable()

    def _send_data(self) -> None:
        windows = self._windows
        while unsent := self._unsent:
            size = min(len(unsent), self._frame_bytes, windows[_CONNECTION], windows[_STREAM])
            if size <= 0:
                break
            self._unsent = unsent[size:] or _NOTHING  # An empty slice would keep the message.
            windows[_CONNECTION] -= size
            windows[_STREAM] -= size
            self._send(_DATA, 0, _STREAM, unsent[:size])
        self.is_writable = not (self._unsent or self._is_paused or self._has_ended)

    def _send(self, kind: int, flags: int, stream: int, body: bytes | memoryview) -> None:
        if self._transport is not None and not self._transport.is_closing():
            head = _HEAD.pack(len(body) << 8 | kind, flags, stream)
            # From Python 3.12, asyncio spins on an empty chunk.
            self._transport.writelines([head, body] if body else [head])


def _encode_headers(headers: Sequence[tuple[str, str]]) -> bytes:
    """As literals that no proxy may index (RFC 7541, 6.2.3). hpack would log the token."""
    return b"".join(b"\x10" + _literal(name) + _literal(value) for name, value in headers)


def _literal(text: str) -> bytes:
    data = text.encode()
    if len(data) < 127:
        return bytes([len(data)]) + data
    size, rest = [127], len(data) - 127
    while rest >= 128:
        size.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*size, rest]) + data
