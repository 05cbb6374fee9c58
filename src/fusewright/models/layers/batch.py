"""What a layer is told: once, the room for its state; and at each call, whose tokens it is given."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

MAX_STEP_TOKENS = 64  # of one request in one `step`

Value = TypeVar("Value")


class Unsupported(Exception):
    """Why a model must run its own forward. The message completes "since ...", as in "its norm has a bias"."""


@dataclass
class Shared:
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What the first layer to ask for `key` made."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


@dataclass
class Room(Shared):
    """
    Attributes:
        capacity: the most tokens of a request.
        rope_rows: the positions that may come, if RoPE would change past them.
        dtype: of the activations.
        format: of a latent cache.
        has_kernels: whether operators are GPU kernels, so that few launches matter more than copies.
        spare_bytes: what is left for copies of weights.
        recurrent: fp32 [requests, size], what is left of the one tensor that holds all recurrent states.
    """

    requests: int
    capacity: int
    rope_rows: int | None
    dtype: torch.dtype
    device: torch.device
    format: str
    has_kernels: bool
    spare_bytes: int
    recurrent: Any = None

    def recurrent_state(self, *shape: int) -> Tensor:
        """[requests, *shape]. It is zero at the start of a request, and a session can save and restore it."""
        size = math.prod(shape)
        state, self.recurrent = self.recurrent[:, :size], self.recurrent[:, size:]
        return state.unflatten(1, shape)


@dataclass
class Batch(Shared):
    """T tokens, one request's after another's. Each tensor here is [T].

    Attributes:
        requests: whose each token is; −1 for padding, which must change no state.
        slots: request × capacity + position, or −1.
    """

    tokens: Tensor
    positions: Tensor
    requests: Tensor
    slots: Tensor


@dataclass
class Rows(Batch):
    """For `step`: R rows of T / R tokens, padded on the left. The host need not know what they hold.

    A decode loop advances one such batch in place, so what `once` keeps for it may depend only on `requests`.

    Attributes:
        lengths: [R], the length of each row's request up to the row's last token.
        page_table: [R, 1], each row's request, which may have several rows. None: row r is request r.
    """

    lengths: Tensor
    page_table: Tensor | None


class Span(NamedTuple):
    """Positions `start` to `end` of a request, which are `rows` of the batch."""

    request: int
    start: int
    end: int
    rows: slice


@dataclass
class Spans(Batch):
    """For `prefill`: at most one span of each request, of any length, and no padding."""

    spans: list[Span]


class Mixer(Protocol):
    """The part of a block through which tokens see earlier ones. It owns that state, in any form.

    Both `prefill` and `step` take the normalised x [T, hidden], add its tokens to the state, and return [T, hidden].
    A request's state starts afresh at position 0. `step` may be captured in a CUDA graph.

    Attributes:
        module: transformers' module, whose forward this replaces.
        window: the most tokens that one sees, or None for all.
        token_bytes: what a step reads for each token that it sees, once it is allocated.
        recurrent_size: the floats of each request that it takes from `Room.recurrent_state`.
    """

    module: Any
    window: int | None
    token_bytes: int
    recurrent_size: int

    def bypassed(self) -> list[nn.Module]:
        """The modules whose forwards it computes without calling them."""

    def state_bytes(self, room: Room, capacity: int) -> int:
        """At most what `allocate` would take if the room had this capacity, beside what it takes of `spare_bytes`."""

    def allocate(self, room: Room, input_norm: Any) -> None: ...

    def prefill(self, x: Tensor, batch: Spans) -> Tensor: ...

    def step(self, x: Tensor, batch: Rows) -> Tensor: ...

    def can_resume(self, position: int, written: int) -> bool:
        """Whether a request can go on from `position`, after `written` tokens. Recurrent states do not count."""
