"""What users may rely on. A release only ever adds to these lists."""

import inspect
import pkgutil
from pathlib import Path

import typer.main

import tunewell
from tunewell import extend
from tunewell.cli.commands import app
from tunewell.inference.model import Model
from tunewell.job.loading import known_keys

FUNCTIONS = {
    "train": "job / *overrides wait **keys",
    "plan": "job / *overrides on measure **keys",
    "resume": "run / *overrides wait output",
    "eval": "run data / *overrides details errors require output",
    "compare": "a b data / *overrides fail_if_worse output",
    "audit": "run / *overrides to output",
    "sweep": "job / *overrides **keys",
    "predict": "run data / *overrides keep top_k max_new_tokens side temperature top_p seed to output",
    "load": "run / *overrides output",
    "chat": "run / *overrides system max_new_tokens temperature top_p seed output",
    "merge": "run / *overrides name cluster wait output",
    "export": "run / *overrides format to quantize output",
    "serve": "run / *overrides host port allow output",
    "push": "run repo / private output",
    "report": "*runs output",
    "cancel": "run / output",
    "list": "output",
    "status": "run / output",
    "logs": "run / follow output",
    "doctor": "*targets output",
    "trust": "run / yes output",
    "import_": "file / devices",
    "schema": "",
}
CLUSTER = {
    "create": "name / cpu memory gpu type type_label workers max_workers shared_memory volume "
    "volume_size storage_class image namespace pull_secret service_account toleration local dry_run",
    "list": "namespace",
    "delete": "name / namespace",
}
FLAGS = {
    "train": "--dry-run --json --wait",
    "plan": "--json --no-measure --on",
    "resume": "--json --output --wait",
    "eval": "--errors --json --output --require",
    "compare": "--fail-if-worse --json --output",
    "audit": "--json --output --to",
    "sweep": "--json",
    "predict": "--json --keep --max-new-tokens --output --seed --side --temperature --to --top-k --top-p",
    "chat": "--max-new-tokens --output --seed --system --temperature --top-p",
    "merge": "--cluster --json --name --output --wait",
    "export": "--format --json --output --quantize --to",
    "serve": "--allow --host --output --port",
    "push": "--json --output --public",
    "report": "--json --output",
    "cluster create": "--cpu --dry-run --gpu --image --json --local --max-workers --memory --namespace "
    "--pull-secret --service-account --shared-memory --storage-class --toleration --type --type-label --volume --volume-size --workers",
    "cluster list": "--json --namespace",
    "cluster delete": "--json --namespace",
    "cancel": "--json --output",
    "list": "--json --output",
    "status": "--json --output",
    "logs": "--follow --json --output -f",
    "doctor": "--json --output",
    "trust": "--json --output --yes",
    "import": "--devices --json",
    "schema": "--json",
}
SOURCE = "path config split revision sheet limit each weight columns"
ROLES = (
    "text text_pair label prompt context response system history messages tools input_ids "
    "anchor positive negative score chosen rejected tokens tags spans image question answers"
)
KEYS = {
    "": "version name output task model revision trust_remote_code data lora distill grpo train eval save compute env slurm ray track hub sweep trial",
    "sweep.": "trials space parallel",
    "trial.": "bar",
    "grpo.": "rewards weights samples max_new_tokens temperature kl timeout",
    "distill.": "teacher temperature weight",
    "ray.": "cluster namespace nodes gpus_per_node cpus_per_node storage restarts pass_env",
    "track.": "tensorboard mlflow experiment registered_name wandb rows",
    "hub.": "repo every_save private",
    "data.": "train eval holdout test group_by columns labels template template_args added_tokens "
    "loss_on max_length on_too_long on_bad_row corpus label_type label_separator ignore_columns "
    "query_prefix passage_prefix prompt_prefix max_target_length mine_negatives "
    "max_image_size image_args pixel_ranges augment source_language target_language out_of_scope",
    "data.train.": SOURCE,
    "data.eval.": SOURCE,
    "data.test.": SOURCE,
    "data.corpus.": SOURCE,
    "data.columns.": ROLES,
    **{f"data.{split}.columns.": ROLES for split in ("train", "eval", "test", "corpus")},
    "lora.": "rank alpha dropout targets variant quantize",
    "train.": "batch_size batch_tokens epochs steps learning_rate schedule warmup weight_decay "
    "clip optimizer dropout seed class_weights label_smoothing mask_rate loss beta gamma callbacks vision fit_head freeze token_dropout",
    "eval.": "every metric best_by folds slices patience repeats threshold calibrate abstain samples turns beams",
    "save.": "every keep",
    "compute.": "device workers precision engine micro_batch_tokens recompute deepspeed timeout",
    "slurm.": "file partition account qos constraint nodes gpus_per_node cpus_per_node memory time "
    "setup options srun_options container requeues save_ahead",
    "slurm.container.": "image runtime mounts python",
    "compute.deepspeed.": "file stage offload",
}


def spelled(function):
    parameters = inspect.signature(function).parameters.values()
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    words = [stars.get(p.kind, "") + p.name for p in parameters]
    if positional := sum(p.kind == p.POSITIONAL_ONLY for p in parameters):
        words.insert(positional, "/")
    return " ".join(words)


def test_the_python_api():
    assert set(tunewell.__all__) == {
        *FUNCTIONS,
        "Run",
        "Refused",
        "Failed",
        "GateFailed",
        "Interrupted",
        "cluster",
    }
    assert {n: spelled(getattr(tunewell.cluster, n)) for n in tunewell.cluster.__all__} == CLUSTER
    assert {name: spelled(getattr(tunewell, name)) for name in FUNCTIONS} == FUNCTIONS
    # A module of a verb's name would hide the verb once it is imported.
    assert not {module.name for module in pkgutil.iter_modules(tunewell.__path__)} & set(FUNCTIONS)
    public = {name for name in dir(tunewell.Run(Path())) if not name.startswith("_")}
    assert public == {"path", "name", "state", "summary", "metrics"}


def test_a_loaded_model():
    assert {name for name in dir(Model) if not name.startswith("_")} == {"predict"}
    assert (
        spelled(Model.predict)
        == "self data / *overrides keep top_k max_new_tokens side temperature top_p seed"
    )


def test_what_a_task_of_ones_own_needs():
    names = "CLASSIFIER EMBEDDER LANGUAGE_MODEL BadRow Encoding Evaluation Row Shape Task"
    assert extend.__all__ == names.split()


def test_the_commands_and_their_flags():
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"cluster {name}": each for name, each in commands.pop("cluster").commands.items()}
    assert {
        name: " ".join(sorted(word for p in command.params for word in p.opts if word[0] == "-"))
        for name, command in commands.items()
    } == FLAGS
    own = {word for option in typer.main.get_command(app).params for word in option.opts}
    assert own == {"--version", "--install-completion", "--show-completion"}


def test_the_job_keys():
    assert set(known_keys()) == {
        prefix + key for prefix, keys in KEYS.items() for key in keys.split()
    }
