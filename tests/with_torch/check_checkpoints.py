"""Checkpoints are loaded as they were saved, whatever their configs say."""

import json

import pytest
import torch
import torchvision
import transformers
from safetensors.torch import load_file, save_file

from lockstep_services.engines.pytorch.native import Model

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 20}


def save_without_head(folder, kind, head):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SIZES)).eval()
    model.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [head]}))
    return model


def load(folder):
    return Model(folder / "config.json", "huggingface", {"keywords": '["input_ids"]'})


@pytest.mark.parametrize(("kind", "head"), [("mpnet", "MPNetForMaskedLM"), ("bert", "BertForPreTraining")])
def test_a_checkpoint_without_its_pretraining_head_runs_as_it_was_saved(tmp_path, kind, head):
    saved, tokens = save_without_head(tmp_path, kind, head), torch.tensor([[3, 7, 5]])
    found = load(tmp_path)(tokens)
    assert [*found] == ["last_hidden_state", "pooler_output"]
    torch.testing.assert_close(found["last_hidden_state"], saved(tokens).last_hidden_state)


@pytest.mark.parametrize(
    "edit",
    [lambda state: state.pop("encoder.layer.0.output.dense.bias"), lambda state: state.update(fc=torch.ones(2))],
    ids=["a weight is missing", "the head has another name"],
)
def test_any_other_checkpoint_is_refused(tmp_path, edit):
    save_without_head(tmp_path, "bert", "BertForMaskedLM")
    edit(state := {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()})
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="has no weights for"):
        load(tmp_path)


@pytest.mark.parametrize("head", ["BertLMHeadModel", "BertForSequenceClassification"])
def test_a_head_that_does_the_models_task_must_be_there(tmp_path, head):
    save_without_head(tmp_path, "bert", head)
    with pytest.raises(ValueError, match=r"has no weights for (cls|classifier)\."):
        load(tmp_path)


def test_a_dropped_head_and_unused_weights_are_noted(tmp_path):
    save_without_head(tmp_path / "lacks", "bert", "BertForMaskedLM")
    assert "lacks that head, so it runs as BertModel" in load(tmp_path / "lacks").inner.loading_notes[0]
    transformers.BertForPreTraining(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path)
    assert load(tmp_path).inner.loading_notes == []
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("BertForPreTraining", "BertModel"))
    assert "does not use the checkpoint's cls.predictions" in load(tmp_path).inner.loading_notes[0]


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_are_not_rounded_to_the_configs_dtype(tmp_path, key, dtype):
    saved = save_without_head(tmp_path, "bert", "BertModel")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["dtype"]
    (tmp_path / "config.json").write_text(json.dumps(config | {key: dtype}))
    torch.testing.assert_close(load(tmp_path).inner.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["plain", "wrapped", "safetensors"])
def test_a_layer_that_reads_its_weights_version_gets_it(tmp_path, form):
    (tmp_path / "net.py").write_text("import torchvision\nbuild = torchvision.models.mnasnet0_5\n")
    net = torchvision.models.mnasnet0_5()
    name = "w.safetensors" if form == "safetensors" else "w.pt"
    if form == "safetensors":
        save_file(net.state_dict(), tmp_path / name)
    else:
        torch.save(
            {"model": torch.nn.DataParallel(net).state_dict()} if form == "wrapped" else net.state_dict(),
            tmp_path / name,
        )
    loaded = Model(tmp_path / "net.py", "factory", {"factory": "build", "weights": name}).inner
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)
