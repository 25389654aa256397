"""What moerl reads of a vLLM server's reply to a prompt.

A reply has two JSON objects and a list for each token. Parsed whole, they would be most of the collector's work, and
would set off Python's garbage collector over the whole batch again and again. So only these fields are parsed.
"""

import io

import numpy as np
import pybase64
from msgspec import Raw, Struct

from moerl.errors import PeerLostError, RunError, SamplerError
from moerl.inference.engine import Completion
from moerl.models.architecture import Architecture

_NOT_FINITE = -9999.0  # what vLLM reports for a log-prob that is NaN or -inf
_NULL = Raw(b"null")
_HEADER_BYTES = 4096


class Logprob(Struct, gc=False):
    logprob: float


class _Logprobs(Struct):
    content: list[Logprob] | None = None


class _VersionSpan(Struct):
    version: str
    start: int
    end: int


class Choice(Struct):
    """One response. An aborted one may lack any of the fields that have defaults."""

    index: int
    finish_reason: str | None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[_VersionSpan] | None = None
    routed_experts: Raw = _NULL
    """The JSON text of a .npy file in base64, as a view of the reply."""

    def completion(self, arch: Architecture, server: str) -> Completion:
        """Check it, and turn it into a `Completion`."""
        if self.finish_reason not in ("stop", "length"):  # an aborted request also has status 200
            raise SamplerError(f"{server} cut a response short, with finish_reason '{self.finish_reason}'.")
        if arch.experts and self.routed_experts in (_NULL, Raw(b'""')):
            raise SamplerError(f"{server} returned no routed experts.")
        ids, spans = self.token_ids or [], self.weight_versions or []
        if not all(span.version.isdigit() for span in spans):
            raise PeerLostError(f"{server} has restarted, and sampled from no policy's weights.")
        versions = np.repeat([int(span.version) for span in spans], [span.end - span.start for span in spans])
        logprobs = np.array([token.logprob for token in (self.logprobs and self.logprobs.content) or []], np.float32)
        for name, values in (("versions", versions), ("log-probs", logprobs)):
            if len(values) != len(ids) or not ids:
                raise SamplerError(f"{server} gave {name} for {len(values)} of {len(ids)} tokens.")
        if (logprobs <= _NOT_FINITE).any():
            raise RunError(f"The logits of {server} are not finite: the weights are damaged or have diverged.")
        routes = None
        if arch.experts:
            routes = _array(self.routed_experts)
            if arch.moe_layers < arch.layers:  # vLLM gives the other layers rows of zeros
                routes = routes.take(arch.moe_layer_numbers, axis=1)
        return Completion(ids, logprobs, routes, "stop" if self.finish_reason == "stop" else "length", versions)


class Sampled(Struct):
    """The responses to a prompt."""

    choices: list[Choice]


class Scored(Struct):
    """The likeliest tokens at each position of a prompt, with the prompt's own. The first position has none."""

    prompt_logprobs: list[dict[int, Logprob] | None]


def _array(text: Raw) -> np.ndarray:
    """The array in a .npy file in base64. `np.load` would copy it twice more."""
    content = pybase64.b64decode_as_bytearray(memoryview(text)[1:-1], validate=True)
    header = io.BytesIO(content[:_HEADER_BYTES])
    np.lib.format.read_magic(header)
    shape, is_by_column, dtype = np.lib.format.read_array_header_1_0(header)
    return np.frombuffer(content, dtype, offset=header.tell()).reshape(shape, order="F" if is_by_column else "C")
