"""MLflow: the job as parameters, the curves, the report, and a model that MLflow can serve."""

import os
import re
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from tunewell.files import read_json
from tunewell.job.text import flat
from tunewell.runs.folder import RunFolder
from tunewell.tracking.base import Line, Tracker, numbers

for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the courier repeats
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "12",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",
}.items():
    os.environ.setdefault(_name, _value)

import mlflow  # noqa: E402
from mlflow.entities import Metric, Param  # noqa: E402

# The strictest limits that servers have had.
MAX_CHARACTERS, MAX_PARAMETERS, MAX_METRICS = 250, 100, 1000
STATES = {"succeeded": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
FILES = ("job.yaml", "summary.json", "evaluation.json", "report.html")


class Mlflow(Tracker):
    repeats = False  # it would keep both values of a step

    def open(self, step: int) -> None:
        if isinstance(uri := self.job.track.mlflow, str):
            mlflow.set_tracking_uri(uri)
        self._client, name = mlflow.MlflowClient(), self.folder.path.name
        if "run_id" not in self.record:
            title = self.job.track.experiment or name
            found = self._client.get_experiment_by_name(title)
            experiment = found.experiment_id if found else self._client.create_experiment(title)
            made = self._client.create_run(experiment, run_name=name, tags=self._tags())
            self.record |= {"run_id": made.info.run_id, "experiment_id": experiment}
            self.say(f"MLflow: run {made.info.run_id} of the experiment {title}")
        self._id = self.record["run_id"]
        self._client.update_run(self._id, status="RUNNING")
        known = self._client.get_run(self._id).data.params  # a parameter can't be changed
        every = {_key(key): str(value)[:MAX_CHARACTERS] for key, value in flat(self.settings())}
        new = [Param(key, value) for key, value in every.items() if key not in known]
        for start in range(0, len(new), MAX_PARAMETERS):
            self._client.log_batch(self._id, params=new[start : start + MAX_PARAMETERS])

    def _tags(self) -> dict[str, str]:
        tags = {"mlflow.source.name": "tunewell", "tunewell.task": str(self.job.task)}
        if merge := self.folder.read("setup").get("merge"):
            tags["tunewell.source"] = Path(merge["adapter"]).name
            source = RunFolder(Path(merge["adapter"])).read("mlflow") if merge["trained"] else {}
            if "run_id" in source and source["place"][0] == self.job.track.mlflow:
                page = f"#/experiments/{source['experiment_id']}/runs/{source['run_id']}"
                tags["tunewell.source_run_id"] = source["run_id"]
                tags["mlflow.note.content"] = f"Merged from [this run]({page})."
        return tags

    def log(self, lines: list[Line]) -> None:
        now = round(1000 * time.time())
        metrics = [
            Metric(_key(key), value, now, line["step"])
            for line in lines
            for key, value in numbers(line)
        ]
        for start in range(0, len(metrics), MAX_METRICS):
            self._client.log_batch(self._id, metrics=metrics[start : start + MAX_METRICS])

    def finish(self, state: str) -> None:
        if state == "succeeded":
            self.log([{"step": self.folder.read("summary").get("steps", 0)} | self.results()])
        for file in filter(Path.exists, (self.folder.path / name for name in FILES)):
            self._client.log_artifact(self._id, str(file))
        if state == "succeeded":
            self.expect(self.folder.model)
            os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "600"  # the server has just answered
            if "model_uri" not in self.record:
                self.record["model_uri"] = self._log_model()
            if name := self.job.track.registered_name:
                version = mlflow.register_model(self.record["model_uri"], name).version
                self.say(f"MLflow: registered as models:/{name}/{version}")
            self.say(f"MLflow: the model is runs:/{self._id}/model")
        self._client.set_terminated(self._id, STATES[state])

    def _log_model(self) -> str:
        """From its files, so that no weights are loaded."""
        model = self.folder.model
        adapter, embeds = ((model / n).exists() for n in ("adapter_config.json", "modules.json"))
        needs = ["torch", "transformers", *["peft"] * adapter]
        needs = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in needs]
        with mlflow.start_run(run_id=self._id):
            if not adapter and not embeds and (task := _pipeline_task(model)):
                logged = mlflow.transformers.log_model(
                    str(model), name="model", task=task, pip_requirements=[*needs, "accelerate"]
                )
            else:
                logged = mlflow.pyfunc.log_model(
                    name="model",
                    loader_module="tunewell_model",
                    code_paths=[str(Path(__file__).with_name("tunewell_model.py"))],
                    data_path=str(model),
                    pip_requirements=needs + ["sentence-transformers"] * embeds,
                )
        return str(logged.model_uri)


def _pipeline_task(model: Path) -> str | None:
    """None where no pipeline gives the model's own answers."""
    with suppress(OSError, KeyError):
        config = read_json(model / "config.json")
        if "SequenceClassification" in config["architectures"][0]:
            return "text-classification"
        return None if config.get("is_encoder_decoder") else "text-generation"
    return None


def _key(name: str) -> str:
    """Servers take few signs, and nothing that could be read as a path to elsewhere."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))[:MAX_CHARACTERS].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
