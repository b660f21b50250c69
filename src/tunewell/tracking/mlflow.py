"""MLflow: the job as parameters, the curves, the report, and a model that MLflow can serve."""

import os
import re
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.errors import first_line
from tunewell.files import write_json
from tunewell.job import code, text
from tunewell.runs.folder import RunFolder
from tunewell.tracking import destination, mlflow_model, public, public_model, tunewell_adapter
from tunewell.tracking.base import Line, Tracker, numbers
from tunewell.tracking.report import page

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
# Without this tag, MLflow records the path of the program that it runs in.
SOURCE = {"mlflow.source.name": "tunewell"}


class Mlflow(Tracker):
    """Sends a run's settings, metrics, report and model to an MLflow server."""

    resends_steps = False  # MLflow would keep both values of a repeated step.

    def open(self, step: int) -> None:
        if isinstance(self.job.track.mlflow, str):
            mlflow.set_tracking_uri(self.job.track.mlflow)
        self._client = mlflow.MlflowClient()
        run_id = self.state.run_id
        if run_id and self._client.get_run(run_id).info.lifecycle_stage == "deleted":
            run_id = None
            self.state.model_uri = None
            self.state.sent = 0
        self._run_id = run_id or self._create_run()
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_parameters()

    def _create_run(self) -> str:
        run_name = self.folder.path.name
        title = wanted = self.job.track.experiment or run_name
        experiment = self._client.get_experiment_by_name(title)
        number = 1
        while experiment and experiment.lifecycle_stage == "deleted":  # It still holds its name.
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
        """Return the tags for the MLflow run.

        A merge's tags also name its adapter, and link to the adapter's run if that is on the same
        server.
        """
        tags = SOURCE | {"tunewell.task": code.name_of(str(self.job.task))}
        merge = self.folder.read_setup().merge
        if merge is None:
            return tags
        tags["tunewell.source"] = Path(merge.adapter).name
        if merge.trained:
            source = RunFolder(Path(merge.adapter)).read_tracker("mlflow")
            if source.run_id and source.place and source.place[0] == self.job.track.mlflow:
                link = f"#/experiments/{source.experiment_id}/runs/{source.run_id}"
                tags["tunewell.source_run_id"] = source.run_id
                tags["mlflow.note.content"] = f"Merged from [this run]({link})."
        return tags

    def _log_parameters(self) -> None:
        logged = self._client.get_run(self._run_id).data.params  # MLflow can't change these.
        values = {
            _key(key): str(value)[:MAX_CHARACTERS] for key, value in text.flat(self.settings())
        }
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
        self._log_files(run_state)
        try:
            if run_state == "succeeded":
                self._publish_model()
        finally:  # a model that doesn't arrive is no failure of the training
            self._client.set_terminated(self._run_id, STATES[run_state])

    def _log_files(self, run_state: str) -> None:
        """Sends copies of the run's files without local paths, and its rows only if asked."""
        with_rows = bool(self.job.track.rows)
        summary = self.folder.read_summary().to_dict()
        evaluation = self.folder.read_evaluation().to_dict()
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "job.yaml").write_text(text.dump(self.settings()), encoding="utf-8")
            try:
                report = page.render_to_share(self.folder, run_state, with_rows=with_rows)
                Path(scratch, "report.html").write_text(report, encoding="utf-8")
            except Exception as error:  # A broken report must not keep the model from being sent.
                self.say(f"Warning: the report for MLflow was not written: {first_line(error)}.")
            if summary:
                write_json(Path(scratch, "summary.json"), public.summary(summary))
            if evaluation and with_rows:
                write_json(Path(scratch, "evaluation.json"), public.tables(evaluation))
            self._client.log_artifacts(self._run_id, scratch)

    def _publish_model(self) -> None:
        """Upload the model and register it if the job asks, skipping whatever is already done."""
        self.expect_upload(self.folder.model)
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "600"  # the server has just answered
        if self.state.model_uri is None:
            self.state.model_uri = self._log_model()
            self.state.has_all = None  # That record was about an earlier model.
        name = self.job.track.registered_name
        wanted = destination(self.job, "mlflow")
        is_registered = (self.state.has_all or [])[: len(wanted)] == wanted
        if name and not is_registered:
            version = mlflow.register_model(self.state.model_uri, name).version
            self.say(f"MLflow: registered as models:/{name}/{version}")
        self.say(f"MLflow: the model is runs:/{self._run_id}/model")

    def _log_model(self) -> str:
        """Logs the model from its files, without loading the weights. Returns its URI."""
        base = public_model.local_base(self.folder.model)
        if base:
            _remember_base(self.folder.model, base)
            self.say(
                "MLflow: the adapter's base is a local folder, which is not uploaded. On another "
                f"machine, put that model at {public_model.BASE_FOLDER}."
            )
        # MLflow records the folder's path as it is given, so it is given a relative one.
        with (
            public_model.staged(self.folder.model) as staged,
            chdir(staged.parent),
            tempfile.TemporaryDirectory() as scratch,
        ):
            flavor, options = _flavor(Path(staged.name), Path(scratch), has_local_base=bool(base))
            return self._log_flavor(flavor, options)

    def _log_flavor(self, flavor: Any, options: dict[str, Any]) -> str:
        """Upload the model with an MLflow flavour's module, and return the model's URI."""
        if self._has_logged_models():
            with mlflow.start_run(run_id=self._run_id):
                return str(flavor.log_model(name="model", tags=SOURCE, **options).model_uri)
        with tempfile.TemporaryDirectory(prefix=".upload-", dir=self.folder.path) as scratch:
            flavor.save_model(path=f"{scratch}/model", **options)
            self._client.log_artifacts(self._run_id, f"{scratch}/model", "model")
        return f"runs:/{self._run_id}/model"

    def _has_logged_models(self) -> bool:
        """Return whether the server has MLflow 3's logged models.

        On a server of MLflow 2, a model is one of its run's artifacts instead.
        """
        experiment_id = self._client.get_run(self._run_id).info.experiment_id
        try:
            self._client.search_logged_models([experiment_id], max_results=1)
        except MlflowException as error:
            if error.get_http_status_code() not in (404, 405):
                raise
            return False
        return True


def _remember_base(adapter: Path, base: Path) -> None:
    """Link to an adapter's local base model in the cache, so that MLflow's copy loads here."""
    link = tunewell_adapter.link_to_base(adapter)
    if link:
        with suppress(OSError):  # a cache that can't be written must not cost the upload
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(base)


def _flavor(model: Path, scratch: Path, *, has_local_base: bool) -> tuple[Any, dict[str, Any]]:
    """Return the module of MLflow that can store a model, and the arguments for its `log_model`.

    `model` is relative to the working folder. Any code that goes with it is written to `scratch`.
    """
    saved = mlflow_model.SavedModel(model)
    if saved.pipeline_task:  # MLflow knows a pipeline's signature.
        return mlflow.transformers, {
            "transformers_model": f"./{model}",  # MLflow would look a bare name up on the Hub
            "task": saved.pipeline_task,
            "pip_requirements": [*saved.requirements(), "accelerate"],
        }

    inputs = Schema([ColSpec("string", name) for name in saved.input_names] or [ColSpec("string")])
    outputs = Schema([ColSpec("string")])
    if saved.gives_vectors:
        outputs = Schema([TensorSpec(np.dtype("float32"), (-1, -1))])
    elif saved.gives_labels:
        outputs = Schema([ColSpec("string", "label"), ColSpec("double", "score")])
    modules = saved.modules(scratch, has_local_base=has_local_base)
    return mlflow.pyfunc, {
        "loader_module": modules[0].stem,
        "code_paths": [str(module) for module in modules],
        "data_path": str(model),
        "pip_requirements": saved.requirements(),
        "signature": ModelSignature(inputs, outputs),  # for Unity Catalog
    }


def _key(name: str) -> str:
    """Make a name valid as an MLflow key, which allows few characters and no `..` in a path."""
    cleaned = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:MAX_CHARACTERS]
    return "/".join(part if part.strip(".") else "_" for part in cleaned.split("/"))
