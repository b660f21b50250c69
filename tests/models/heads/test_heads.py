"""Each head keeps the contract of the base class, and no other code branches on its kind."""

import ast
import json
import sys
from pathlib import Path

import pytest
import transformers

import tunewell
from tunewell.data.labels.targets import Targets
from tunewell.models import heads
from tunewell.models.heads import auto_classes, registry
from tunewell.models.loading.source import locate

SOURCE = Path(tunewell.__file__).parent
each_head = pytest.mark.parametrize("head", registry.HEADS, ids=repr)


def names_of_kinds():
    """Return the names of the heads' instances and classes."""
    names = set()
    for head in registry.HEADS:
        module = vars(sys.modules[type(head).__module__])
        names |= {name for name, value in module.items() if value is head}
        names |= {cls.__name__ for cls in type(head).__mro__ if cls not in (heads.Head, object)}
    return names


def branches_on_a_kind(source, kinds):
    """Return the comparisons that name a head, or hold one of its attributes against a literal."""

    def last_name(node):
        return getattr(node, "attr", None) or getattr(node, "id", None)

    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and last_name(node.func) in ("isinstance", "issubclass"):
            operands = node.args if last_name(node.args[0]) == "head" else []
        else:
            continue
        names_a_kind = any(last_name(part) in kinds for o in operands for part in ast.walk(o))
        reads_its_name = any(
            isinstance(operand, ast.Attribute)
            and last_name(operand.value) == "head"
            and operand.attr in ("title", "pipeline_tag", "auto_class_name", "page_view")
            for operand in operands
        )
        if names_a_kind or reads_its_name:
            found.append(ast.unparse(node))
    return found


@pytest.mark.parametrize(
    "line",
    [
        "task.head is EMBEDDER",
        "head in (heads.CLASSIFIER, other)",
        "isinstance(spec.head, CausalLM)",
        "spec.head.title == 'a tagger'",
    ],
)
def test_the_search_for_branches_finds_each_form(line):
    assert branches_on_a_kind(line, names_of_kinds()) == [line]


def test_no_code_outside_the_heads_branches_on_a_heads_kind():
    kinds = names_of_kinds()
    found = {}
    for file in SOURCE.rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        if "head" in source and file.parent.name != "heads":
            found[str(file.relative_to(SOURCE))] = branches_on_a_kind(source, kinds)
    assert {file: lines for file, lines in found.items() if lines} == {}


@each_head
def test_each_auto_class_has_a_public_mapping_to_classes_with_the_heads_endings(head):
    for task_type in head.task_types:
        name = head.auto_class_name_for(task_type)
        assert hasattr(transformers, name)
        configs = (transformers.BertConfig(), transformers.T5Config(), transformers.ViTConfig())
        classes = [auto_classes.model_class_name(name, config) for config in configs]
        built = next(each for each in classes if each)
        assert registry.of_model_class(built) is (head if head.class_endings else None)


@each_head
def test_an_adapter_is_recognised_by_its_task_type_or_else_by_its_models_class(head):
    settings = {"task_type": head.task_types[0]}
    if not head.is_known_to_peft:
        settings = {"auto_mapping": {"base_model_class": f"Some{head.class_endings[0]}"}}
    assert registry.of_adapter(settings) is head


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, heads.MASKED_LM),
        ({"model_type": "bert", "architectures": ["BertForTokenClassification"]}, heads.TAGGER),
        ({"model_type": "marian", "architectures": ["MarianMTModel"]}, heads.LANGUAGE_MODEL),
        # Its name has none of the usual endings.
        ({"model_type": "reformer", "architectures": ["ReformerModelWithLMHead"]},
         heads.LANGUAGE_MODEL),
    ],
)  # fmt: skip
def test_a_saved_model_is_recognised_by_its_architecture(config, expected):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    source = locate(str(Path("model").absolute()))
    assert (
        registry.of_saved_model(source, transformers.AutoConfig.from_pretrained("model"))
        is expected
    )


def test_an_image_model_gets_its_own_head_from_a_classifier_and_is_refused_any_other(model):
    source = locate(model("bert"))
    config = transformers.ViTConfig()
    assert registry.for_model(heads.CLASSIFIER, source, config) is heads.IMAGE_CLASSIFIER
    with pytest.raises(tunewell.Refused, match="classifies images, and can't be a tagger"):
        registry.for_model(heads.TAGGER, source, config)


def test_a_taggers_settings_are_saved_in_the_config_and_cleared_for_new_training(model):
    tagger = transformers.AutoModelForTokenClassification.from_pretrained(model("bert"))
    targets = Targets("tags", ["O", "B-X", "I-X"], settings={"splits_words": True})
    heads.TAGGER.set_up(tagger, targets, {"classifier.weight"}, seed=0)
    heads.TAGGER.save_targets(tagger, targets)
    assert heads.TAGGER.saved_targets(tagger.config) == targets
    heads.TAGGER.set_up(tagger, targets, set(), seed=0)
    assert heads.TAGGER.saved_targets(tagger.config).settings == {}
