"""The release's processor, with a tokenizer that splits text as its tokenizer.json does."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoProcessor, TokenizersBackend

from clef_fp8.serve.release import TOKENIZER, ServeError

# Tokenizers differ on capitals, digits, runs of spaces, combining marks and scripts without spaces.
SAMPLES = ("They'LL pay McKay 12,345.67", ' {"a/b": [1]}\r\n\n  \tend  ', "cafe\u0301 ﬁ हिन्दी ภาษาไทยนี้", "请退款 👍🏽")


def load_processor(folder: Path) -> Any:
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    # A model's own class takes only the vocabulary from the file, and which class is chosen varies with the version.
    processor.tokenizer = TokenizersBackend.from_pretrained(folder)
    check_tokenizer(processor.tokenizer, folder / TOKENIZER)
    return processor


def check_tokenizer(loaded: Any, path: Path) -> None:
    """The files beside tokenizer.json can still add tokens, or change how text is split."""
    published = Tokenizer.from_file(str(path))
    published.no_padding()
    published.no_truncation()
    for text in (*SAMPLES, *(f"a {token} b{token}c" for token in loaded.get_added_vocab())):
        if loaded(text, add_special_tokens=False).input_ids != published.encode(text, add_special_tokens=False).ids:
            raise ServeError(
                f"The tokenizer that transformers loads splits {text!r} otherwise than {path}, so the model would "
                "misread its prompts. Restore the release's tokenizer_config.json, and remove added tokenizer files."
            )
