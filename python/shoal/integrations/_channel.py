"""A weight channel for frameworks that connect their processes first, and show the tensors only at a push.

A `weights.Sender` must describe its tensors before it connects, and such a framework's generator can be run
only once. So the channel has one tensor, a bucket of bytes, which is pushed as often as it fills. An index
at its head says what it holds, and names and shapes may change from one push to the next.

Every process makes an `End`, the framework gathers their `card`s, and each end connects with all of them.
"""

from __future__ import annotations

import asyncio
import json
import os
import socket
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from shoal import Error, weights

Pair = tuple[str, torch.Tensor]

_INDEX_BYTES = 64 << 10
_ALIGNMENT = 64
# Larger ones leave the cache, or only hold memory. A bucket moves whole, however little is in it.
_MOST_BYTES_ON_CPU = 16 << 20
_MOST_BYTES_ON_GPU = 256 << 20


@dataclass(frozen=True)
class Card:
    """What the other ends need to know of one. It is small and picklable."""

    sends: bool
    host: str
    processes: str  # equal where processes can see each other, which a host's name does not prove
    description: weights.Description

    def to_text(self) -> str:
        """For a way that should carry no pickle, such as HTTP."""
        return json.dumps([self.sends, self.host, self.processes, self.description.to_text()])

    @classmethod
    def from_text(cls, text: str) -> Card:
        try:
            sends, host, processes, description = json.loads(text)
        except (TypeError, ValueError):
            raise ValueError("this is not the description of a weight channel's end") from None
        return cls(sends, host, processes, weights.Description.from_text(description))


def check(cards: Sequence[Card]) -> None:
    """Raises unless these ends make a channel. A driver can call it, to fail once and not in every end."""
    senders = sum(card.sends for card in cards)
    if senders != 1 or len(cards) < 2:
        raise Error(
            "Shoal's weight channel needs one sender and at least one receiver, "
            f"not {senders} and {len(cards) - senders}."
        )
    if len(places := {(card.host, card.processes) for card in cards}) > 1:
        hosts = ", ".join(sorted(host for host, _ in places))
        raise Error(
            f"Shoal's weight channel has ends on {len(places)} hosts or containers ({hosts}), and this "
            "adapter works only within one. Put the sender and all receivers together, or choose a backend "
            "that crosses hosts, such as NCCL."
        )


class End:
    """The one sender, or a receiver. A push that fails closes it, so that the others do not wait for it.

    Args:
        bucket_bytes: The most that the sender's bucket may take.
        device: Of the bucket, and so of the received tensors. By default the current GPU, if there is one.
        timeout: Seconds to wait for other ends without progress. A dead end is noticed without it.
    """

    def __init__(
        self, *, sends: bool, bucket_bytes: int, device: Any = None, timeout: float | None = None
    ) -> None:
        if bucket_bytes < 1:
            raise ValueError(f"a bucket has a positive number of bytes, not {bucket_bytes}")
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:  # other threads have another current GPU
            device = torch.device("cuda", torch.cuda.current_device())
        self._timeout = timeout
        self._bucket = _Bucket(bucket_bytes, device) if sends else None
        self._end = weights.Sender(self._bucket.weights) if self._bucket else weights.Receiver(device=device)
        processes = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        self.card = Card(sends, socket.gethostname(), processes, self._end.describe())

    def connect(self, cards: Sequence[Card]) -> None:
        """Takes the cards of all ends, its own included, and waits for nobody."""
        check(cards)
        self._end.connect(card.description for card in cards)

    async def send(self, pairs: Iterable[Pair] | AsyncIterable[Pair]) -> int:
        """Runs one push, and returns its tensors' bytes. Each is copied before the next is asked for."""
        sender, bucket = self._end, self._bucket
        if not isinstance(sender, weights.Sender) or bucket is None:
            raise Error("this end of the channel is a receiver, or is closed")

        async def flush(*, is_last: bool) -> None:
            bucket.seal(is_last=is_last)
            await asyncio.to_thread(sender.send, timeout=self._timeout)

        total = 0
        try:
            async for name, tensor in _each(pairs):
                rest = _bytes_of(name, tensor)
                total += len(rest)
                while (left := bucket.add(name, tensor, rest)) is not None:
                    rest = left
                    await flush(is_last=False)
            await flush(is_last=True)
        except BaseException:
            self.close()
            raise
        return total

    async def batches(self) -> AsyncGenerator[list[Pair], None]:
        """Runs one push, and yields the tensors that each bucket completes. One that is kept stays valid."""
        receiver = self._end
        if not isinstance(receiver, weights.Receiver):
            raise Error("this end of the channel is the sender")
        reader = _BucketReader()
        try:
            while not reader.is_done:
                received = await asyncio.to_thread(dict, receiver.tensors(timeout=self._timeout))
                if batch := reader.read(received["bucket"]):
                    yield batch
        finally:
            if not reader.is_done:
                self.close()

    def close(self) -> None:
        self._end.close()
        self._bucket = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


async def drain(pairs: Iterable[Pair] | AsyncIterable[Pair]) -> None:
    """For a trainer's rank that does not send: its generator runs collectives with the sender's."""
    async for _ in _each(pairs):
        pass


class _Bucket:
    """The index is JSON, padded with spaces: whether the push ends here, and an entry for each piece."""

    def __init__(self, size: int, device: torch.device) -> None:
        is_on_cpu = device.type == "cpu"
        self._size = _aligned(min(size, _MOST_BYTES_ON_CPU if is_on_cpu else _MOST_BYTES_ON_GPU))
        with torch.inference_mode(False):  # or it could be written only in that mode
            self.weights = {
                "bucket": torch.zeros(_INDEX_BYTES + self._size, dtype=torch.uint8, device=device)
            }
            if is_on_cpu:
                weights.share(self.weights)
        self._clear()

    def add(self, name: str, tensor: torch.Tensor, rest: torch.Tensor) -> torch.Tensor | None:
        """Takes what it can of a tensor's remaining bytes. Returns what must wait for the next bucket."""
        count = min(len(rest), self._size - self._used)
        dtype = str(tensor.dtype).removeprefix("torch.")
        entry = json.dumps([name, dtype, list(tensor.shape), self._used, count])
        if len(entry) >= self._index_room and not self._entries:
            raise ValueError(f"the name of weight '{name[:60]}...' is too long")
        # A receiver must copy a tensor that comes in pieces, so only those larger than a bucket do.
        if len(entry) >= self._index_room or (count < len(rest) and self._used):
            return rest
        start = _INDEX_BYTES + self._used
        self.weights["bucket"][start : start + count].copy_(rest[:count])
        self._entries.append(entry)
        self._index_room -= len(entry) + 1
        self._used += _aligned(count)
        return rest[count:] if count < len(rest) else None

    def seal(self, *, is_last: bool) -> None:
        index = bytearray(f"[{int(is_last)},[{','.join(self._entries)}]]".encode().ljust(_INDEX_BYTES))
        self.weights["bucket"][:_INDEX_BYTES].copy_(torch.frombuffer(index, dtype=torch.uint8))
        self._clear()

    def _clear(self) -> None:
        self._entries: list[str] = []
        self._used, self._index_room = 0, _INDEX_BYTES - len("[0,[]]")


class _BucketReader:
    def __init__(self) -> None:
        self.is_done = False
        self._whole = torch.empty(0)  # the bytes of a tensor that comes in pieces
        self._filled = 0

    def read(self, bucket: torch.Tensor) -> list[Pair]:
        is_last, entries = json.loads(bucket[:_INDEX_BYTES].cpu().numpy().tobytes())
        batch = []
        for name, dtype_name, shape, start, count in entries:
            dtype = getattr(torch, dtype_name)
            size = torch.Size(shape).numel() * dtype.itemsize
            piece = bucket[_INDEX_BYTES + start :][:count]
            if count < size:
                if not self._filled:
                    self._whole = bucket.new_empty(size)
                self._whole[self._filled : self._filled + count].copy_(piece)
                self._filled = (self._filled + count) % size
                if self._filled:
                    continue
                piece = self._whole
            batch.append((name, piece.view(dtype).view(shape)))
        self.is_done = bool(is_last)
        return batch


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _bytes_of(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or hasattr(tensor, "full_tensor"):
        raise TypeError(f"weight '{name}' must be a whole torch tensor, not a {type(tensor).__name__}")
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous with any stride, which view() refuses.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


async def _each(pairs: Iterable[Pair] | AsyncIterable[Pair]) -> AsyncIterator[Pair]:
    if isinstance(pairs, AsyncIterable):
        async for pair in pairs:
            yield pair
    else:
        for pair in pairs:
            yield pair
