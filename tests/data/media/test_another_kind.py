"""A second kind of media, signals in .npy files, which is defined and registered here alone."""

import io
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from pydantic.fields import FieldInfo

import tiny
import tunewell
from tunewell.data.columns import Shape
from tunewell.data.examples import Example
from tunewell.data.identities import Identities
from tunewell.data.media import kinds
from tunewell.data.media.base import Media, MediaFile
from tunewell.data.media.references import digest_of
from tunewell.data.rows import BadRow
from tunewell.errors import Refused
from tunewell.job import schema
from tunewell.models.heads import registry as heads
from tunewell.models.heads.media_classification import MediaClassification
from tunewell.models.media import processors
from tunewell.models.media.base import MediaProcessor
from tunewell.tasks import registry as tasks
from tunewell.tasks.classify.media import ClassifyMedia
from tunewell.tasks.classify.task import Classify

SAMPLES = 64
STRIDE = 8


class Signals(Media):
    role = noun = "signal"
    one = "a signal"
    plural = "signals"
    endings = (".npy",)
    mime_type = "application/x-npy"
    model_advice = "Choose a model such as wav2vec2"

    def inspect(self, source, title):
        try:
            return np.load(source if isinstance(source, str) else io.BytesIO(source)).shape
        except ValueError:
            raise BadRow(f"the signal {title} is broken", "Replace it") from None


SIGNALS = Signals()


class SignalProcessor(MediaProcessor):
    kind = SIGNALS

    def process(self, example, key):
        return {"input_values": torch.tensor(np.load(io.BytesIO(example.media[0].read())))[None]}

    def positions(self, dimensions=None):
        return (dimensions[0] if dimensions else SAMPLES) // STRIDE

    @property
    def stand_in(self):
        file = io.BytesIO()
        np.save(file, wave(1))
        content = file.getvalue()
        return Example(0, np.zeros(1), media=(MediaFile(SIGNALS, content, digest_of(content)),))


class SignalClassification(MediaClassification):
    title = "a signal classifier"
    auto_class_name = "AutoModelForAudioClassification"
    class_endings = ("Wav2Vec2ForSequenceClassification",)
    task_types = ("SIGNAL_CLS",)
    pipeline_tag = "audio-classification"
    media = SIGNALS

    def claims(self, config):
        return config.model_type == "wav2vec2"


class ClassifySignals(ClassifyMedia):
    head = SignalClassification()


@contextmanager
def column_role(role):
    """Does what one more line in `schema.Columns` would do."""

    def rebuild():
        for section in (schema.Columns, schema.Source, schema.Data, schema.Job):
            section.model_rebuild(force=True)

    fields = schema.Columns.model_fields
    fields[role] = FieldInfo.from_annotated_attribute(schema.Names | None, None)
    rebuild()
    try:
        yield
    finally:
        del fields[role]
        rebuild()


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch, column_role("signal"):
        patch.setattr(kinds, "KINDS", [*kinds.KINDS, SIGNALS])
        patch.setattr(processors, "PROCESSORS", [*processors.PROCESSORS, SignalProcessor])
        patch.setattr(heads, "HEADS", [ClassifySignals.head, *heads.HEADS])
        patch.setitem(tasks.VARIANTS, "signal_classifier", ClassifySignals)
        # The shapes were made from `KINDS` when the task was imported.
        patch.setattr(Classify, "shapes", (*Classify.shapes, Shape(("signal", "label"))))
        yield


@pytest.fixture(scope="module")
def signal_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signal_model")
    config = transformers.Wav2Vec2Config(
        conv_dim=[8], conv_kernel=[STRIDE], conv_stride=[STRIDE], hidden_size=8,
        num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, classifier_proj_size=8,
        num_conv_pos_embeddings=2, num_conv_pos_embedding_groups=1, mask_time_prob=0.0, layerdrop=0.0,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.Wav2Vec2Model(config).save_pretrained(folder)
    return folder


def wave(frequency, samples=SAMPLES):
    return np.sin(np.arange(samples, dtype=np.float32) * frequency / 10)


def save_signals():
    """Writes a folder for each class, and returns the rows of a table that lists its files."""
    rows = []
    for frequency in (1, 2, 21, 22):
        label = "high" if frequency > 10 else "low"
        file = Path("waves", label, f"{frequency}.npy")
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, wave(frequency))
        rows.append({"path": str(file), "label": label})
    return rows


def test_a_table_of_paths_is_recognised_trained_on_and_predicted(signal_model):
    rows = save_signals()
    run = tiny.train(signal_model, rows, "train.steps=1")
    setup = json.loads((run.path / "setup.json").read_text())
    assert setup["data"]["signals"] == 4 and "data.train signals" in setup["fingerprints"]
    assert np.isfinite(tiny.steps(run)).all() and len(tiny.steps(run)) == 1

    predicted = tunewell.load(run.path).predict([row["path"] for row in rows])
    plain = transformers.AutoModelForAudioClassification.from_pretrained(run.path / "model")
    logits = plain(torch.tensor(np.stack([np.load(row["path"]) for row in rows]))).logits
    best = logits.softmax(-1).max(-1)
    assert [row["label"] for row in predicted] == [
        plain.config.id2label[int(n)] for n in best.indices
    ]
    assert [row["confidence"] for row in predicted] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_the_cache_and_the_identities_follow_the_content_of_the_files(signal_model):
    rows = save_signals()

    def read(source):
        train = tiny.prepared(signal_model, source).splits["train"]
        return dict(zip(Identities(train.cache).of(train).tolist(), train.lengths, strict=True))

    before = read(rows)
    assert list(before.values()) == [SAMPLES // STRIDE] * 4
    np.save(rows[0]["path"], wave(1, 2 * SAMPLES))
    after = read(rows)
    assert [after[identity] for identity in after.keys() - before.keys()] == [2 * SAMPLES // STRIDE]
    assert read("waves") == after  # A folder of class folders gives the same rows.


def test_a_bad_file_is_refused_with_its_row_in_the_words_of_its_kind(signal_model):
    rows = save_signals()
    Path(rows[1]["path"]).write_text("noise")
    with pytest.raises(Refused, match=r"line 2: the signal .*2\.npy.* is broken"):
        tiny.prepared(signal_model, rows)
    Path(rows[1]["path"]).unlink()
    with pytest.raises(Refused, match=r"line 2: the signal .* is missing"):
        tiny.prepared(signal_model, rows)
