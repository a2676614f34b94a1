"""Adds a column of embeddings to a small table, with the model all-MiniLM-L6-v2, and then searches it.

    pip install onnxruntime "tokenizers>=1" huggingface-hub
    python examples/embeddings.py

The model (90 MB) is downloaded from Hugging Face. The table is made in a temporary folder.
"""

import tempfile

import numpy as np
import onnxruntime
import pyarrow as pa
from huggingface_hub import hf_hub_download
from pyiceberg.catalog.sql import SqlCatalog
from tokenizers import Tokenizer

import fill_assets

MODEL = "Xenova/all-MiniLM-L6-v2"
POSTS = [
    {"id": 1, "title": "Sourdough", "body": "Feed the starter the night before you bake."},
    {"id": 2, "title": "Flat tyre", "body": "Patch the inner tube, and pump it up again."},
    {"id": 3, "title": "Tomatoes", "body": "Plant them out after the last frost."},
]

session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def encode(texts):
    """For each text, the mean of its tokens' vectors, at length 1."""
    vectors = []
    for text in texts:
        ids = np.array([[token for token in tokenizer.encode(text).ids[:256] if token]], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        vectors.append(session.run(None, inputs)[0][0].mean(axis=0))
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


@fill_assets.function(batch=64, returns=pa.list_(pa.float32()), version=MODEL)
def embed(title, body):
    return encode(f"{one}\n{other}" for one, other in zip(title.to_pylist(), body.to_pylist(), strict=True))


with tempfile.TemporaryDirectory() as folder:
    catalog = SqlCatalog("blog", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder)
    catalog.create_namespace("blog")
    posts = pa.Table.from_pylist(POSTS)
    table = catalog.create_table("blog.posts", posts.schema)
    table.append(posts)

    print(fill_assets.backfill(table, set={"vector": embed}, key="id", add_columns=True, workdir=f"{folder}/work"))

    rows, question = table.scan().to_arrow(), "How do I repair my bicycle?"
    scores = np.array(rows["vector"].to_pylist()) @ encode([question])[0]
    print(question, "See:", rows["title"][scores.argmax()])
