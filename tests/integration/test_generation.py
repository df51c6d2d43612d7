import json
import subprocess

import pytest

import lockstep as api
from lockstep._base.cache import build_once, cache_root, fingerprint
from support import ENGINES, TESTS, assert_all_agree, engine_python, read_json

PROMPT = ["--prompt", "w5 w11 w2 w40", "--new-tokens", 12]


def tiny(kind):
    script = TESTS / "models" / "save_language_model.py"

    def save(folder):
        subprocess.run([engine_python("pytorch"), script, folder, kind], check=True)

    return build_once(cache_root() / "models" / f"tiny-{kind}-{fingerprint(script.read_text())}", save)


def generated(outcome):
    return {label: result["generation"] for label, result in outcome.results.items()}


def test_every_engine_gives_the_tokens_of_transformers(lockstep, launcher):
    model, flags = tiny("llama"), [*PROMPT, "--batch-size", 2]
    outcome = lockstep.run(model, *ENGINES, "openvino", command="generate", flags=flags, launcher=launcher)
    assert_all_agree(outcome)
    wanted = read_json(model / "tokens.json")
    assert len({*wanted}) > 5
    for found in generated(outcome).values():
        assert (found["tokens"], found["parting"]) == (wanted, None)
        assert min(found["first_token_ms"], found["tokens_per_s"], found["bandwidth_share"]) > 0
    layers = outcome.results["tvm"]["layer_check"]
    assert layers["checked"] == layers["layers"] > 20
    assert outcome.results["tvm"]["outputs"][0]["shape"] == [2, 12, 97]
    assert [len(one["samples_ms"]) for one in outcome.results["tvm"]["rounds"]] == [11, 11]
    for form in ("markdown", "csv", "html"):
        assert f"w{wanted[0]} w{wanted[1]}" in lockstep("report", "out", "--format", form).stdout
    assert lockstep("compare", "out", "out").code == 0


def test_a_fault_in_a_late_step_is_a_mismatch_and_its_text_parts_there(lockstep):
    outcome = lockstep.run(tiny("llama"), "onnxruntime", "faulty:fault=late-token", command="generate", flags=PROMPT)
    (_, sound), (_, faulty) = generated(outcome).items()
    assert (outcome.code, outcome.case["verdict"]) == (1, "mismatch")
    assert (faulty["parting"]["step"], faulty["parting"]["is_tie"]) == (7, False)
    assert faulty["tokens"][:7] == sound["tokens"][:7]
    assert faulty["tokens"][7] != sound["tokens"][7]
    assert "parting at new token 8, which is no tie" in outcome.text


def test_an_export_is_used_only_at_the_lengths_at_which_it_is_the_model(lockstep):
    model = tiny("gpt_neo")
    wanted = read_json(model / "tokens.json")
    within = lockstep.run(model, "onnxruntime", command="generate", flags=PROMPT)
    assert generated(within)["onnxruntime"]["tokens"] == wanted
    beyond = lockstep.run(
        model, "onnxruntime", "pytorch:stock", command="generate", flags=[*PROMPT, "--new-tokens", 15]
    )
    assert (beyond.code, beyond.statuses) == (3, ["unsupported", "ok"])
    assert "Lockstep's export differs from transformers" in beyond.text
    assert generated(beyond)["pytorch:stock"]["tokens"][:12] == wanted


@pytest.mark.parametrize("flag", ["--batch-size", "--prompt-tokens", "--new-tokens"])
@pytest.mark.parametrize("size", [10**9, 10**20])
def test_a_size_beyond_the_limits_is_refused(lockstep, tmp_path, flag, size):
    (tmp_path / "lm").mkdir()
    (tmp_path / "lm" / "config.json").write_text(
        '{"architectures": ["BloomForCausalLM"], "hidden_size": 8, "vocab_size": 9}'
    )
    (tmp_path / "lm" / "model.safetensors").touch()
    outcome = lockstep.run("lm", "onnxruntime", command="generate", flags=[flag, size])
    assert outcome.code == 2
    assert "over the limit of 8 GiB" in outcome.text


@pytest.mark.parametrize("index", ['{"weight_map": {"a": "mod', "[]", '{"weight_map": 1}', "[" * 100_000], ids=len)
def test_a_damaged_index_is_named(lockstep, tmp_path, index):
    (tmp_path / "config.json").write_text('{"architectures": ["BloomForCausalLM"]}')
    (tmp_path / "model.safetensors.index.json").write_text(index)
    outcome = lockstep.run(tmp_path, "onnxruntime", command="generate")
    assert outcome.code == 2
    assert "model.safetensors.index.json" in outcome.text


def test_changed_text_is_a_regression_and_another_prompt_is_no_comparison(lockstep):
    for out, backend in {"old": "x=faulty", "new": "x=faulty:fault=late-token"}.items():
        assert lockstep.run(tiny("llama"), backend, command="generate", flags=PROMPT, out=f"runs/{out}").code == 0
    changed = lockstep("compare", "runs/old", "runs/new")
    assert changed.code == 1
    assert "the text changed from new token 8 on" in changed.text
    assert "the text changed from new token 8 on" in lockstep("history", "runs").text
    lockstep.run(tiny("llama"), "x=faulty", command="generate", flags=[*PROMPT, "--prompt", "w5 w11 w2 w41"])
    assert "different inputs" in lockstep("compare", "runs/old", "out").text


def test_a_suite_keeps_its_other_cases_when_a_prompt_or_a_model_does_not_fit(tmp_path):
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert" / "config.json").write_text('{"architectures": ["BertForMaskedLM"]}')
    entries = f'{{ model = {json.dumps(str(tiny("llama")))}, prompt_tokens = [3, 63] }}, {{ model = "bert" }}'
    (tmp_path / "s.toml").write_text(f'scenario = "generate"\nnew_tokens = 2\nmodels = [{entries}]')
    report = api.suite(tmp_path / "s.toml", ["onnxruntime"], iterations=1, launcher="local")
    assert len(report.cases[0].results[0].generation.tokens) == 2
    assert "beyond the model's context of 64" in report.cases[1].error
    assert "no causal language model (it is BertForMaskedLM)" in report.cases[2].error


@pytest.mark.parametrize("kind", ["gpt_neox", "qwen3", "bloom", "opt", "gemma3_text"])
@pytest.mark.full
def test_other_architectures(lockstep, kind):
    outcome = lockstep.run(tiny(kind), "pytorch", "onnxruntime", "openvino", "tvm", command="generate", flags=PROMPT)
    assert_all_agree(outcome)
    assert {(*found["tokens"],) for found in generated(outcome).values()} == {(*read_json(tiny(kind) / "tokens.json"),)}


@pytest.mark.full
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_give_the_tokens_of_transformers(lockstep, name):
    prompt = "The capital of France is"
    outcome = lockstep.run(f"hf:{name}", *ENGINES, "openvino", command="generate", flags=["--prompt", prompt])
    assert_all_agree(outcome)
    code = f"""if True:
        import torch, transformers
        ids = transformers.AutoTokenizer.from_pretrained({name!r})({prompt!r}, return_tensors="pt")
        model = transformers.AutoModelForCausalLM.from_pretrained({name!r}, dtype=torch.float32)
        print(model.generate(**ids, max_new_tokens=32, do_sample=False)[0, ids.input_ids.shape[1]:].tolist())
    """
    wanted = json.loads(
        subprocess.run([engine_python("pytorch"), "-c", code], stdout=subprocess.PIPE, check=True).stdout
    )
    assert [found["tokens"] for found in generated(outcome).values()] == [wanted] * (len(ENGINES) + 1)
