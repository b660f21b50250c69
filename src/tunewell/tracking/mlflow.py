"""MLflow: the job as parameters, the curves, the report, and a model that MLflow can serve."""

import os
import re
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.files import read_json
from tunewell.job import code
from tunewell.job.text import flat
from tunewell.models.heads import CLASSIFIER, IMAGE_CLASSIFIER, MASKED_LM, TAGGER
from tunewell.runs.folder import RunFolder
from tunewell.tracking.base import Line, Tracker, numbers

# MLflow reads some of these as it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the uploader retries
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "12")
os.environ.setdefault("MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING", "false")
os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")

import mlflow
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema, TensorSpec

# The strictest limits that servers have had.
MAX_CHARACTERS = 250
MAX_PARAMETERS = 100
MAX_METRICS = 1000
STATES = {"succeeded": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
FILES = ("job.yaml", "summary.json", "evaluation.json", "report.html")


class Mlflow(Tracker):
    resends_steps = False  # it would keep both values of a step

    def open(self, step: int) -> None:
        if isinstance(self.job.track.mlflow, str):
            mlflow.set_tracking_uri(self.job.track.mlflow)
        self._client = mlflow.MlflowClient()
        run_id = self.state.run_id
        if run_id and self._client.get_run(run_id).info.lifecycle_stage == "deleted":
            run_id, self.state.model_uri, self.state.sent = None, None, 0
        self._run_id = run_id or self._create_run()
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_parameters()

    def _create_run(self) -> str:
        run_name = self.folder.path.name
        title = wanted = self.job.track.experiment or run_name
        experiment = self._client.get_experiment_by_name(title)
        number = 1
        while experiment and experiment.lifecycle_stage == "deleted":  # which keeps its name
            number += 1
            title = f"{wanted}-{number}"
            experiment = self._client.get_experiment_by_name(title)
        if title != wanted:
            self.say(f"MLflow: the experiment {wanted} is deleted, and still holds that name.")
        if experiment:
            experiment_id = experiment.experiment_id
        else:
            experiment_id = self._client.create_experiment(title)
        run = self._client.create_run(experiment_id, run_name=run_name, tags=self._tags())
        run_id: str = run.info.run_id
        self.state.run_id = run_id
        self.state.experiment_id = experiment_id
        self.say(f"MLflow: run {run_id} of the experiment {title}")
        return run_id

    def _tags(self) -> dict[str, str]:
        """A merge's tags name its adapter, and link to that one's run if it is on this server."""
        tags = {"mlflow.source.name": "tunewell", "tunewell.task": code.name_of(str(self.job.task))}
        merge = self.folder.read_setup().merge
        if merge is None:
            return tags
        tags["tunewell.source"] = Path(merge.adapter).name
        if merge.trained:
            source = RunFolder(Path(merge.adapter)).read_tracker("mlflow")
            if source.run_id and source.place and source.place[0] == self.job.track.mlflow:
                page = f"#/experiments/{source.experiment_id}/runs/{source.run_id}"
                tags["tunewell.source_run_id"] = source.run_id
                tags["mlflow.note.content"] = f"Merged from [this run]({page})."
        return tags

    def _log_parameters(self) -> None:
        logged = self._client.get_run(self._run_id).data.params  # which can't be changed
        values = {_key(key): str(value)[:MAX_CHARACTERS] for key, value in flat(self.settings())}
        new = [Param(key, value) for key, value in values.items() if key not in logged]
        for start in range(0, len(new), MAX_PARAMETERS):
            self._client.log_batch(self._run_id, params=new[start : start + MAX_PARAMETERS])

    def log(self, lines: list[Line]) -> None:
        milliseconds = round(1000 * time.time())
        metrics = []
        for line in lines:
            for key, value in numbers(line).items():
                metrics.append(Metric(_key(key), value, milliseconds, line["step"]))
        for start in range(0, len(metrics), MAX_METRICS):
            self._client.log_batch(self._run_id, metrics=metrics[start : start + MAX_METRICS])

    def finish(self, run_state: str) -> None:
        if run_state == "succeeded":
            self.log([{"step": self.folder.read_summary().steps, **self.results()}])
        for name in FILES:
            file = self.folder.path / name
            if file.exists():
                self._client.log_artifact(self._run_id, str(file))
        try:
            if run_state == "succeeded":
                self._publish_model()
        finally:  # a model that doesn't arrive is no failure of the training
            self._client.set_terminated(self._run_id, STATES[run_state])

    def _publish_model(self) -> None:
        self.expect_upload(self.folder.model)
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "600"  # the server has just answered
        if self.state.model_uri is None:
            self.state.model_uri = self._log_model()
        name = self.job.track.registered_name
        if name:
            version = mlflow.register_model(self.state.model_uri, name).version
            self.say(f"MLflow: registered as models:/{name}/{version}")
        self.say(f"MLflow: the model is runs:/{self._run_id}/model")

    def _log_model(self) -> str:
        """Logs the model from its files, without loading the weights. Returns its URI."""
        flavor, options = _flavor(self.folder.model)
        if self._has_logged_models():
            with mlflow.start_run(run_id=self._run_id):
                return str(flavor.log_model(name="model", **options).model_uri)
        with tempfile.TemporaryDirectory(prefix=".upload-", dir=self.folder.path) as scratch:
            flavor.save_model(path=f"{scratch}/model", **options)
            self._client.log_artifacts(self._run_id, f"{scratch}/model", "model")
        return f"runs:/{self._run_id}/model"

    def _has_logged_models(self) -> bool:
        """False for a server of MLflow 2, where a model is one of its run's artifacts."""
        experiment_id = self._client.get_run(self._run_id).info.experiment_id
        try:
            self._client.search_logged_models([experiment_id], max_results=1)
        except MlflowException as error:
            if error.get_http_status_code() not in (404, 405):
                raise
            return False
        return True


def _flavor(model: Path) -> tuple[Any, dict[str, Any]]:
    """Returns the module of MLflow's that can store a model, and the arguments for that."""
    requirements = [_pin("torch"), _pin("transformers")]
    is_adapter = (model / "adapter_config.json").exists()
    is_sentence_model = (model / "modules.json").exists()
    if is_adapter:
        requirements.append(_pin("peft"))
    if is_sentence_model:
        requirements.append("sentence-transformers")
    reads_images = _pipeline_task(model) == IMAGE_CLASSIFIER.pipeline_tag
    if reads_images:  # MLflow's own flavour would open any path or URL that a request names
        requirements.append("pillow")
    is_ours = is_adapter or is_sentence_model or reads_images
    pipeline_task = None if is_ours else _pipeline_task(model)
    if pipeline_task:  # for which MLflow knows the signature
        return mlflow.transformers, {
            "transformers_model": str(model),
            "task": pipeline_task,
            "pip_requirements": [*requirements, "accelerate"],
        }

    outputs = Schema([ColSpec("string")])
    if is_sentence_model:
        outputs = Schema([TensorSpec(np.dtype("float32"), (-1, -1))])
    elif reads_images or _pipeline_task(model) == CLASSIFIER.pipeline_tag:
        outputs = Schema([ColSpec("string", "label"), ColSpec("double", "score")])
    return mlflow.pyfunc, {
        "loader_module": "tunewell_model",
        "code_paths": [str(Path(__file__).with_name("tunewell_model.py"))],
        "data_path": str(model),
        "pip_requirements": requirements,
        "signature": ModelSignature(Schema([ColSpec("string")]), outputs),  # for Unity Catalog
    }


def _pin(package: str) -> str:
    """Returns a requirement for the installed version, without a local part such as +cpu."""
    return f"{package}=={metadata.version(package).partition('+')[0]}"


def _pipeline_task(model: Path) -> str | None:
    """Returns the transformers pipeline that gives the model's own answers, if there is one."""
    with suppress(OSError, KeyError):
        config = read_json(model / "config.json")
        for head in (CLASSIFIER, TAGGER, MASKED_LM, IMAGE_CLASSIFIER):
            if config["architectures"][0].endswith(head.class_endings):
                return head.pipeline_tag
        if not config.get("is_encoder_decoder"):
            return "text-generation"
    return None


def _key(name: str) -> str:
    """Cleans a name for servers, which take few signs and nothing like a path to elsewhere."""
    cleaned = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:MAX_CHARACTERS]
    return "/".join(part if part.strip(".") else "_" for part in cleaned.split("/"))
