"""Quick decoding, against the tokenizer's own."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moerl.data.decoding import decoder_of


class Shouting(PreTrainedTokenizerFast):
    def _decode(self, *arguments, **options):
        return super()._decode(*arguments, **options).upper()


@pytest.mark.parametrize(
    ("kind", "decoder", "is_quick"),
    [
        (PreTrainedTokenizerFast, decoders.ByteLevel(), True),
        (PreTrainedTokenizerFast, decoders.Metaspace(), False),
        (Shouting, decoders.ByteLevel(), False),
    ],
)
def test_any_ids_give_the_tokenizers_own_text(kind, decoder, is_quick):
    """Random bytes are mostly broken UTF-8, and the highest ids name no token."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġthe", "Ġ.", "ðŁĺ", "Ã©"]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.decoder = decoder
    tokenizer = kind(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.add_tokens(["<think>", "two words", "<｜é▁中｜>", "café", "\n\n"])  # noqa: RUF001
    decode, random = decoder_of(tokenizer), np.random.default_rng(0)
    assert (decode != tokenizer.decode) == is_quick
    for length in (0, *[1, 3] * 200, 50_000):
        ids = random.integers(len(tokenizer) + 3, size=length).tolist()
        assert decode(ids) == tokenizer.decode(ids)
