"""All that is known of a model without its weights: configuration, tokenizer, size and limits."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import transformers
import xxhash

from tunewell.data.tokenized import Vocabulary
from tunewell.errors import Refused, first_line, is_out_of_memory
from tunewell.files import read_json
from tunewell.hardware.memory import Size
from tunewell.models import sentences, size
from tunewell.models.heads import Head, auto_classes, registry
from tunewell.models.loading import timm_models
from tunewell.models.loading.source import ModelSource
from tunewell.models.media import processors
from tunewell.models.sentences import SentenceModules
from tunewell.models.weights import shards

_CHECK_FILES = "Check that its files are whole and that it suits the task"
# What any tokenizer may read, beside the vocabulary files that its class names.
_TOKENIZER_FILES = (
    "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json",
    "tokenizer.model", "tekken.json",
)  # fmt: skip


class ModelSpec:
    """A model's config, head, tokenizer and structure, read without loading its weights."""

    def __init__(
        self,
        source: ModelSource,
        head: Head | None,
        trust_remote_code: bool,
    ) -> None:
        """Read the model's files. If `head` is None, use the one that the model was saved with."""
        self.source = source
        self.trust_remote_code = trust_remote_code
        timm_models.require_timm(source.root.folder, source.name)
        with self.refusing("read"):
            self.config = transformers.AutoConfig.from_pretrained(
                source.folder_with("config.json"), trust_remote_code=trust_remote_code
            )
        timm_models.complete_config(self.config)
        self.head = registry.for_model(head, source, self.config)
        self.tokenizer = self._load_tokenizer()
        # The source's and the target's language code, if the tokenizer was saved with them.
        settings = getattr(self.tokenizer, "init_kwargs", {})
        self.saved_languages = (settings.get("src_lang"), settings.get("tgt_lang"))
        self.head.check_model(self)
        self.task_type = self.head.task_type(self.config.is_encoder_decoder)  # as PEFT names it
        self.auto_class = self.head.auto_class(source, self.config, self.task_type)
        self._require_class()
        with self.refusing(f"used as {self.head.title}"), torch.device("meta"):
            self.meta_model = self.auto_class.from_config(
                copy.deepcopy(self.config), trust_remote_code=trust_remote_code
            )
        self.rows = 0  # the number of rows in the embedding table
        self.added_ids: list[int] = []
        # The chat template of a job with conversations. The tokens that it writes must be trained.
        self.trained_template: str | None = None
        self.media = processors.for_model(self, self.head.media)  # None if it takes only text
        self.is_shown_media = False  # whether the job's rows hold any media
        if not self.head.has_tokenizer:
            return
        self.rows = self.meta_model.get_input_embeddings().weight.shape[0]
        if source.base:  # an adapter's added tokens lie beyond its base's table
            self.rows = max(self.rows, len(self.tokenizer))
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token or self.tokenizer.unk_token
        if self.media:
            self._use_processors_template()

    def _load_tokenizer(self) -> Any:
        """Load the tokenizer, or return None if the head has none."""
        if not self.head.has_tokenizer:
            return None
        with self.refusing("read"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.source.folder_with("tokenizer_config.json"),
                trust_remote_code=self.trust_remote_code,
            )
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            name = self.source.name
            raise Refused(f"model: {name} has no tokenizer. Save the tokenizer beside it.")
        return tokenizer

    def _use_processors_template(self) -> None:
        """Use the processor's chat template, since the tokenizer's may know nothing of images."""
        file = self.source.folder_with("tokenizer_config.json") / "chat_template.json"
        if file.is_file() and not file.with_suffix(".jinja").is_file():
            with self.refusing("read"):
                self.tokenizer.chat_template = read_json(file)["chat_template"]

    def _require_class(self) -> None:
        """Refuse a model that neither transformers nor its own code can give this head."""
        has_own_code = getattr(self.config, "auto_map", None)
        mapping = auto_classes.mapping_of(self.auto_class.__name__)
        if type(self.config) not in mapping and not has_own_code:
            raise Refused(f"model: {self.head.unsupported(self)}")

    def check_weights(self, *, may_download: bool = True) -> bool:
        """Refuse missing or unreadable weight files, and return whether they are pickled."""
        with self.refusing("read"):
            for source in (self.source, self.source.root):
                files = source.weight_files(may_download=may_download)
                for file in files:
                    if file.suffix == ".bin":
                        shards.unpickle(file, "meta")
                    else:
                        shards.Tensors([file])
        return any(file.suffix == ".bin" for file in files)

    @property
    def is_decoder(self) -> bool:
        """Whether the model is a decoder without an encoder, whatever its head."""
        is_masked_lm = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_encoder = is_masked_lm and not getattr(self.config, "is_decoder", False)
        return not is_encoder and not self.config.is_encoder_decoder

    @contextmanager
    def refusing(
        self, verb: str, fix: str = _CHECK_FILES, *, only_out_of_memory: bool = False
    ) -> Iterator[None]:
        """Turn an exception in the block into a `Refused` error that names the model.

        The message is "model: NAME can't be VERB (cause). FIX." With `only_out_of_memory`, other
        exceptions pass through unchanged.
        """
        try:
            yield
        except Refused:
            raise
        except Exception as error:  # any library's complaint about the model's files
            if is_out_of_memory(error):
                fix = "Free some memory, or see what fits with `tunewell plan`"
            elif only_out_of_memory:
                raise
            elif "trust_remote_code" in str(error):
                fix = "If you trust its authors, set trust_remote_code=true"
            raise Refused(
                f"model: {self.source.name} can't be {verb} ({first_line(error)}). {fix}."
            ) from None

    @cached_property
    def sentences(self) -> SentenceModules:
        """The pooling, the further layers and the prompts of an embedding model."""
        with self.refusing("read"):
            return sentences.read(self.source, self.config, self.tokenizer)

    @cached_property
    def size(self) -> Size:
        """The sizes from which the model's memory is estimated."""
        if self.media and self.tokenizer is None:
            inputs = self.media.stand_in_inputs
            return size.measure_by_running(self.meta_model, inputs, self.media.positions())
        return size.measure(self.meta_model)

    @property
    def length_limit(self) -> int | None:
        """The most tokens that the model can read at once, or None if no limit is known."""
        if not self.head.has_tokenizer:
            return None
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if positions and positions > 0:
            return int(positions) - first_position(self.meta_model)
        stated = self.tokenizer.model_max_length
        return stated if stated < 10**9 else None

    @property
    def vocabulary(self) -> Vocabulary:
        """The number of valid token ids, and the special tokens that frame or pad a text."""
        tokenizer = self.tokenizer
        bare = tokenizer("a", add_special_tokens=False)["input_ids"]
        framed = tokenizer("a", add_special_tokens=True)["input_ids"]
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        shared = tokenizer.pad_token_id in (tokenizer.eos_token_id, tokenizer.unk_token_id)
        return Vocabulary(
            size=min(len(tokenizer), self.needed_rows),
            pad=None if shared else tokenizer.pad_token_id,
            eos=tokenizer.eos_token_id,
            prefix_ids=framed[:start],
            suffix_ids=framed[start + len(bare) :],
        )

    @property
    def needed_rows(self) -> int:
        """The rows that the embedding table needs with any added tokens. It never shrinks."""
        return max(self.rows, max(self.added_ids, default=0) + 1)

    def saved_prompt_prefix(self) -> str | None:
        """Return the text that an earlier run put before each prompt, if the model records one."""
        file = self.source.folder_with("generation_config.json") / "generation_config.json"
        with self.refusing("read"):
            return read_json(file).get("prompt_prefix") if file.is_file() else None

    def add_tokens(self, tokens: list[str]) -> None:
        """Add tokens to the tokenizer, and note the ids of those that are new in `added_ids`."""
        if not tokens:
            return
        known = self.tokenizer.get_vocab()
        whole = [transformers.AddedToken(token, normalized=False) for token in tokens]
        self.tokenizer.add_tokens(whole)
        new = [token for token in tokens if token not in known]
        self.added_ids += self.tokenizer.convert_tokens_to_ids(list(dict.fromkeys(new)))

    def tokenizer_fingerprint(self) -> str:
        """Hash all that decides a text's tokens: the tokenizer's files, and what a job changes."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            return ""
        digest = xxhash.xxh3_128()
        folder = self.source.folder_with("tokenizer_config.json")
        for name in sorted({*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()}):
            if (folder / name).is_file():
                digest.update(name.encode() + (folder / name).read_bytes())
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            backend.no_truncation()  # left behind by the last call
            backend.no_padding()
            digest.update(backend.to_str().encode())
        settings = [
            type(tokenizer).__name__,
            transformers.__version__,
            tokenizer.added_tokens_decoder,
            tokenizer.special_tokens_map,
            tokenizer.chat_template,
            tokenizer.truncation_side,
            tokenizer.model_input_names,
        ]
        digest.update(repr(settings).encode())
        return digest.hexdigest()


def first_position(model: Any) -> int:
    """Return the position id of a text's first token.

    It is 0, except that RoBERTa and its relatives count from after the padding index.
    """
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
