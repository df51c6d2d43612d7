"""Encodings, class lists and label tables, as people save them."""

import numpy as np

from support import Graph


def test_the_flag_sets_the_encoding_of_the_data_but_not_of_the_vocabulary(lockstep, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nżółw\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (tmp_path / "in.txt").write_text("żółw\n", encoding="cp1250")
    graph = Graph()
    graph.output(graph.input("input_ids", 1, 4, dtype="int64"), name="y")
    flags = ["--inputs", "in.txt", "--save-outputs", "--encoding"]
    outcome = lockstep.run(graph.save(tmp_path / "m.onnx"), "onnxruntime", flags=[*flags, "cp1250"])
    assert np.load(outcome.folder / outcome.case["results"][0]["outputs_file"])["y"].tolist() == [[2, 4, 3, 0]]
    assert lockstep.run("m.onnx", "onnxruntime", flags=[*flags, "base64"]).code == 2
