"""Stop texts in the in-process sampler, which must end a response at the same token as vLLM does."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class StopWatcher:
    """The end of one response's text, special tokens included, which is searched for stop texts as it grows."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: tuple[str, ...]) -> None:
        self._tokenizer, self._stop, self._tail = tokenizer, stop, ""
        self._longest = max(map(len, stop))
        # The prompt decides only how the first token is spelt: SentencePiece drops the space that begins a text.
        self._stream = DecodeStream(prompt, skip_special_tokens=False)

    def is_completed_by(self, token: int) -> bool:
        """Append the response's next token, and return whether it completes a stop text."""
        text = self._tail + self._decode(token)
        self._tail = text[-self._longest :]
        return any(stop in text for stop in self._stop)

    def _decode(self, token: int) -> str:
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception as error:  # tokenizers has no class for it
            if "Invalid prefix" not in str(error):
                raise
            # A stray byte has changed how earlier bytes are decoded. vLLM too begins afresh at this token.
            self._stream = DecodeStream(skip_special_tokens=False)
            piece = self._stream.step(self._tokenizer, token)
        return piece or ""
