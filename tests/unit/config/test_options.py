"""An option means the same as a flag, as a key of a suite file and as an argument in Python."""

import functools
from pathlib import Path

import pytest
import typer

from lockstep._base.errors import UsageError
from lockstep._cli.app import app
from lockstep._config.options import Origin
from lockstep._config.specs import CaseSpec, Request, RunSettings
from lockstep._config.suite_files import load_suite

PYTHON = Origin(prefix="")
MODEL = "ops:softmax"
OPTIONS = {one.key: one for spec in (CaseSpec, RunSettings) for one in spec.options().values()}
# By key: the flags, the value in TOML, and the value in Python.
FORMS = {
    "backends": ("-b onnxruntime --backend tvm:stock", '["onnxruntime", "tvm:stock"]', ("onnxruntime", "tvm:stock")),
    "weights": ("--weights file", '"file"', Path("file")),
    "output_names": ("--output-name y --output-name z", '["y", "z"]', ["y", "z"]),
    "inputs": ("--inputs file", '"file"', Path("file")),
    "shapes": ("--shape x=1x128", '{ x = "1x128" }', {"x": (1, 128)}),
    "dims": ("--dim length=64", "{ length = 64 }", {"length": 64}),
    "batch_size": ("--batch-size 4", "4", 4),
    "rng": ("--rng x:normal(0,2)", '"x:normal(0,2)"', ["x:normal(0,2)"]),
    "seed": ("--seed 7", "7", 7),
    "thorough": ("--thorough", "true", True),
    "quick": ("--quick", "true", True),
    "strict": ("--strict", "true", True),
    "tokenizer": ("--tokenizer file", '"file"', "file"),
    "encoding": ("--encoding cp1252", '"cp1252"', "cp1252"),
    "resize": ("--resize 256", "256", 256),
    "crop": ("--crop 224x200", "[224, 200]", (224, 200)),
    "mean": ("--mean 0.4,0.5,0.6", "[0.4, 0.5, 0.6]", (0.4, 0.5, 0.6)),
    "std": ("--std 0.25", "0.25", 0.25),
    "channel_order": ("--channel-order bgr", '"bgr"', "bgr"),
    "white": ("--white 255", "255", 255),
    "expected": ("--expected file", '"file"', Path("file")),
    "tolerance": ("--tolerance y=1e-3", "{ y = 1e-3 }", {"y": 0.001}),
    "unordered": ("--unordered y", '["y"]', "y"),
    "labels": ("--labels file", '"file"', Path("file")),
    "classes": ("--classes file", '"file"', Path("file")),
    "metric": ("--metric own.py:f1", '"own.py:f1"', "own.py:f1"),
    "min_accuracy": ("--min-accuracy 0.76", "0.76", 0.76),
    "max_drop": ("--max-drop 1", "1", 1),
    "warmup": ("--warmup 0", "0", 0),
    "iterations": ("--iterations 20", "20", 20),
    "max_time": ("--max-time 2.5", "2.5", 2.5),
    "threads": ("--threads 2", "2", 2),
    "scenario": ("--scenario generate", '"generate"', "generate"),
    "max_latency": ("--max-latency 2.5", "2.5", 2.5),
    "instances": ("--instances 2", "2", 2),
    "prompt": ("--prompt Größe", '"Größe"', "Größe"),
    "prompt_tokens": ("--prompt-tokens 7", "7", 7),
    "new_tokens": ("--new-tokens 7", "7", 7),
    "device": ("--device cuda:1", '"cuda:1"', "cuda:1"),
    "max_memory_rise": ("--max-memory-rise 10", "10", 10),
    "max_load_rise": ("--max-load-rise 20", "20", 20),
    "max_slowdown": ("--max-slowdown 0", "0", 0),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("file", "own.py"):
        Path(name).touch()


@functools.cache
def command(name):
    return typer.main.get_command(app).commands[name]


def from_flags(flags):
    parsed = command("suite").make_context("suite", [MODEL, *flags.split()]).params
    return Request({key: None if parsed[key] == () else parsed[key] for key in OPTIONS}).applied_to(CaseSpec.of(MODEL))


def from_suite(line):
    Path("suite.toml").write_text(f'[[models]]\nmodel = "{MODEL}"\n{line}')
    [spec] = load_suite("suite.toml")
    return spec


def from_python(**options):
    return Request(options, PYTHON).applied_to(CaseSpec.of(MODEL))


@pytest.mark.parametrize("key", [one.key for one in CaseSpec.options().values()])
def test_an_option_gives_the_same_case_wherever_it_is_given(key):
    flags, toml, value = FORMS[key]
    spec = from_flags(flags)
    assert spec != CaseSpec.of(MODEL)
    assert from_suite(f"{key} = {toml}") == spec
    assert from_python(**{key: value}) == spec


def test_no_option_gives_the_defaults():
    assert from_flags("") == CaseSpec.of(MODEL)
    assert from_suite("") == CaseSpec.of(MODEL)
    assert from_python(**dict.fromkeys(OPTIONS)) == CaseSpec.of(MODEL)


@pytest.mark.parametrize("name", ["run", "throughput"])
def test_a_command_has_the_flag_of_every_option_but_those_of_other_scenarios(name):
    flags = {parameter.name: tuple(parameter.opts) for parameter in command(name).params}
    wanted = {key: one.flags if one.command in (None, name) else None for key, one in OPTIONS.items()}
    assert {key: flags.get(key) for key in OPTIONS} == wanted


def test_the_runs_settings_are_kept_apart_from_the_cases():
    request = Request({"timeout": 5, "out": "results", "seed": 3}, PYTHON)
    assert request.settings == RunSettings(timeout_s=5.0, out=Path("results"))
    assert request.applied_to(CaseSpec.of(MODEL)) == CaseSpec.of(MODEL, seed=3)


def test_a_later_value_adds_to_a_table_and_replaces_a_number():
    spec = Request({"dims": ["b=3"], "seed": 2}).applied_to(from_suite("dims = { a = 1, b = 2 }\nseed = 1"))
    assert spec.inputs.shape.dims == {"a": 1, "b": 3}
    assert spec.inputs.seed == 2


def test_an_unknown_key_is_named_with_the_nearest_known_one():
    with pytest.raises(UsageError, match=r"^iteration: unknown key: did you mean 'iterations'"):
        from_python(iteration=3)
    with pytest.raises(
        UsageError, match=r"^suite.toml: models entry 1 iteration: unknown key: did you mean 'iterations'"
    ):
        from_suite("iteration = 3")


def test_a_misspelt_setting_of_the_run_is_named():
    with pytest.raises(UsageError, match=r"^lancher: unknown key"):
        from_python(lancher="local")


@pytest.mark.parametrize("key", ["source", "max_time_s", "with_copies"])
def test_a_field_is_no_key_unless_it_is_declared_as_one(key):
    with pytest.raises(UsageError, match=f"^{key}: unknown key"):
        from_python(**{key: 1})


def test_a_bad_value_is_named_as_the_user_gave_it():
    with pytest.raises(UsageError, match=r"^--batch-size must be at least 1"):
        from_flags("--batch-size 0")
    with pytest.raises(UsageError, match=r"^suite.toml: models entry 1 batch_size must be at least 1"):
        from_suite("batch_size = 0")
    with pytest.raises(UsageError, match=r"^batch_size must be at least 1"):
        from_python(batch_size=0)


@pytest.mark.parametrize(
    ("given", "is_on"), [("false", False), ("False", False), (0, False), ("true", True), (True, True)]
)
def test_a_switch_means_what_its_word_says(given, is_on):
    assert CaseSpec().with_options({"thorough": given}).inputs.thorough is is_on


def test_a_switch_takes_no_other_word():
    with pytest.raises(UsageError, match="--thorough is true or false, not 'nope'"):
        CaseSpec().with_options({"thorough": "nope"})
