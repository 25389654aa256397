"""Published chat templates, each with a byte-level tokenizer that has its family's markers and stop tokens."""

import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken
from transformers import GenerationConfig

from moerl.models.sources import byte_tokenizer, tiny_moe_config

PUBLISHED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
DEEPSEEK_EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# By the start of a template's name, the tokenizer's EOS and then the others of the generation config.
_STOPS = {
    "deepseek": [DEEPSEEK_EOS],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|endoftext|>", "<|call|>"],
    "granite": ["<|end_of_text|>"],
    "llama": ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"],
    "mistral": ["</s>"],
    "": ["<|im_end|>", "<|endoftext|>"],
}
_MARKER = re.compile("<[|\uff5c][\\w\u2581]+[|\uff5c]>|</?(?:think|tool_call|tool_response)>|\\[(?:TOOL_CALLS|ARGS)]")


def published(name):
    return (PUBLISHED / f"{name}.jinja").read_text(encoding="utf-8")


def save_model(folder, name, template=None, stops=None, special_think=False):
    """Saves all but weights, and returns the tokenizer. As in the real ones, <|these|> and [THESE] are special."""
    template = template or published(name)
    stops = stops or next(tokens for family, tokens in _STOPS.items() if name.startswith(family))
    tokenizer = byte_tokenizer()
    for marker in dict.fromkeys([*stops, "<s>", *_MARKER.findall(template)]):
        is_special = (
            marker in (*stops, "<s>") or "|" in marker or "[" in marker or (special_think and "think" in marker)
        )
        tokenizer.add_tokens(AddedToken(marker, special=is_special, normalized=False))
    tokenizer.eos_token, tokenizer.bos_token, tokenizer.chat_template = stops[0], "<s>", template
    tokenizer.save_pretrained(folder)
    config = tiny_moe_config()
    config.vocab_size, config.eos_token_id = len(tokenizer), tokenizer.eos_token_id
    config.save_pretrained(folder)
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stops)).save_pretrained(folder)
    return tokenizer
