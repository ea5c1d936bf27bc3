"""The real MiniLM's copies, loaded by the lines of their cards."""

import contextlib
import re

import pytest
import torch
from checkpoints import manifest_of
from sentence_transformers import SentenceTransformer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The bridge opened in 1932.", "I was charged twice this month.", "Eine Katze sitzt im Schnee.", "Ok"]


# transformers rounds INT8's activations too, and FP8's weights only.
@pytest.mark.parametrize(("options", "least"), [((), 0.99), (("--scheme", "int8"), 0.97)], ids=["default", "int8"])
def test_its_embeddings_are_near_the_originals(converter, tmp_path, options, least):
    converter("--src", MINILM, "--dst", tmp_path, *options).expect(0)
    assert "1_Pooling/config.json" in manifest_of(tmp_path)["files"]
    names = {}
    with contextlib.chdir(tmp_path.parent):
        exec(re.search(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1], names)
    original = SentenceTransformer(converter("--src", MINILM, "--download-only").out.strip(), device="cpu")
    ours, theirs = (model.encode(SENTENCES, convert_to_tensor=True).float() for model in (names["model"], original))
    similarity = torch.cosine_similarity(ours, theirs)
    assert least < similarity.min() < 0.999999
