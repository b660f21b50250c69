"""Hashes of rows' inputs, by which a row is recognised in another file or by a later run.

A hash covers what the model is given, and never the label or the reply. It does not depend on the
tokenizer, the template, the file's format or its column names. Runs store these hashes, so the way
in which they are computed must not change.
"""

import json
import unicodedata
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tunewell.data.cache import Cache
from tunewell.data.chat.conversations import Conversation, conversation_of, preference_of
from tunewell.data.encoding import Cells, text_hash
from tunewell.data.examples import Examples
from tunewell.data.labels import label_cells
from tunewell.data.media import kinds
from tunewell.data.rows import BadRow, joined
from tunewell.files import atomic_write
from tunewell.job.schema import Columns, Role

FILE = "identities.safetensors"  # in the token cache's folder
SEPARATOR = "\x1f"
# The roles that make up an input, in the order in which they are hashed.
INPUT_ROLES = (
    "system", "history", "messages", "prompt", "context", "text", "text_pair", "anchor",
    *Columns.marked(Role.FURTHER_INPUT),
)  # fmt: skip


class Identities:
    """The hashes of a cache's rows. The files are read once, and the hashes kept with the cache.

    A row's first hash is that of its own input. Any further ones are of other inputs whose answer
    it teaches: the earlier turns of a conversation, or a scored pair in the other order.
    """

    def __init__(self, cache: Cache) -> None:
        try:
            stored = load_file(cache.folder / FILE)
        except (OSError, SafetensorError):
            stored = _hash_rows(cache)
            with suppress(OSError), atomic_write(cache.folder / FILE) as temporary:
                temporary.write_bytes(save(stored))
        self._hashes = stored["hashes"]  # all rows' hashes, concatenated
        self._counts = stored["counts"]  # [rows]

    def of(self, examples: Examples) -> np.ndarray:
        """Return the hash of each example's input. Examples made from the same row share one."""
        starts = np.cumsum(self._counts, dtype=np.int64) - self._counts
        return self._hashes[starts[examples.column("rows")]]

    def taught_by(self, examples: Examples) -> np.ndarray:
        """Return the sorted hashes of all inputs that a model sees by training on the examples."""
        is_used = np.zeros(len(self._counts), bool)
        is_used[examples.column("rows")] = True
        return distinct(self._hashes[np.repeat(is_used, self._counts)])


def distinct(*hashes: np.ndarray) -> np.ndarray:
    """Return the sorted union of arrays of hashes, much faster than `np.unique` on millions."""
    ordered = np.sort(np.concatenate(hashes))
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def among(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return a mask of the `hashes` that occur in the sorted array `ordered`."""
    found = np.zeros(len(hashes), bool)
    if len(ordered):
        order = np.argsort(hashes)  # Searching in order is several times faster on large arrays.
        wanted = hashes[order]
        found[order] = ordered.take(ordered.searchsorted(wanted), mode="clip") == wanted
    return found


def _hash_rows(cache: Cache) -> dict[str, np.ndarray]:
    """Read a cache's sources again, and return every row's hashes and how many it has."""
    own_hashes = array("Q")
    own_counts = array("i")
    for recipe in cache.recipes:
        roles = recipe.roles
        holds_prompt = "chosen" in roles and roles.get("prompt") == roles["chosen"]
        for chunk in recipe.chunks():
            if "input_ids" in roles:  # The cache has their hashes, which are added below.
                own_hashes.extend([0] * len(chunk))
                own_counts.extend([1] * len(chunk))
                continue
            for cells in chunk.rows(roles):
                of_row = hashes_of(cells, holds_prompt=holds_prompt)
                own_hashes.extend(of_row)
                own_counts.append(len(of_row))
    counts = np.array(own_counts, np.int32)
    hashes = np.array(own_hashes, np.uint64) + np.repeat(_beside_text(cache, len(counts)), counts)
    return {"hashes": hashes, "counts": counts}


def _beside_text(cache: Cache, row_count: int) -> np.ndarray:
    """Return for each row a hash of its input that is not text: its media, or its token ids."""
    columns = cache.columns
    has_ids = np.array(["input_ids" in recipe.roles for recipe in cache.recipes])
    by_example = np.where(has_ids[columns["sources"]], columns["texts"], np.uint64(0))
    if cache.has_media:
        owners = np.repeat(np.arange(len(cache)), cache.media_counts)
        np.add.at(by_example, owners, cache.media_digests.astype(np.uint64))
    by_row = np.zeros(row_count, np.uint64)
    by_row[columns["rows"]] = by_example  # A conversation's last example has all of its media.
    return by_row


def hashes_of(cells: Cells, *, holds_prompt: bool = False) -> list[int]:
    """Return the hash of a row's input, then those of other inputs whose answer the row gives.

    Args:
        cells: The row, by role.
        holds_prompt: Whether the chosen and the rejected answer begin with their prompt.
    """
    if "score" in cells and "positive" in cells:  # A cosine is the same in either order.
        pair = [_text(cells.get(role, []), role) for role in ("anchor", "positive")]
        return [_hash(pair), _hash(reversed(pair))]
    if "score" not in cells and ("prompt" in cells or "messages" in cells or "chosen" in cells):
        with suppress(BadRow):  # A user's task may read these roles in its own way.
            if "chosen" in cells and "rejected" in cells:
                return _of_turns(preference_of(cells, hold_prompt=holds_prompt)[0])[:1]
            if "prompt" in cells or "messages" in cells:
                return _of_turns(conversation_of(cells, answered=False, takes_images=True))
    if "tokens" in cells:
        words = cells["tokens"][0]
        with suppress(BadRow):
            if isinstance(words, str):
                words = label_cells.as_words(words)
            return [_hash([_text(words if isinstance(words, list) else [words], "token")])]
    roles = [role for role in INPUT_ROLES if role in cells]
    if "score" in cells and "response" in cells:  # The response is what is being scored.
        roles.append("response")
    if not roles and not kinds.of_roles(cells):
        roles = sorted(set(cells) - {"label", "score"})
    return [_hash([_text(cells[role], role) for role in roles])]


def _of_turns(conversation: Conversation) -> list[int]:
    """Hash the turns that precede each reply, the last reply first. Replies are left out."""
    digest = xxhash.xxh3_64()
    separator = ""
    hashes = []
    for index, turn in enumerate(conversation.messages):
        if turn["role"] == "assistant":
            hashes.append(digest.intdigest())
            continue
        texts = [turn["content"]]
        if turn["role"] == "user" and conversation.context and index >= conversation.context_turn:
            texts.append(conversation.context)
        digest.update((separator + _canonical(texts)).encode(errors="surrogatepass"))
        separator = SEPARATOR
    return [digest.intdigest(), *hashes]


def _text(cells: list[Any], role: str) -> str:
    """Join a role's cells into one text, or write them as JSON if they hold no plain text."""
    try:
        return joined(cells, role, required=False)
    except BadRow:
        return json.dumps(cells, default=str)


def _hash(texts: Iterable[str]) -> int:
    return text_hash(_canonical(texts))


def _canonical(texts: Iterable[str]) -> str:
    """Join texts in a form that ignores differences in white space and Unicode composition."""
    content = SEPARATOR.join([" ".join(text.split()) for text in texts])
    return unicodedata.normalize("NFC", content)
