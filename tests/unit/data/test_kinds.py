import pytest

from lockstep._config.specs import CaseSpec
from lockstep._data.kinds import data_kind
from lockstep._onnx.model import load_model
from support import Graph

WAVEFORM, IMAGE, TOKENS = ("float32", "n", "t"), ("float32", "n", 3, 8, 8), ("int64", "n", "t")


@pytest.mark.parametrize(
    ("takes", "files", "kind"),
    [
        (WAVEFORM, "a.wav cover.jpg back.jpg", "recordings"),
        (WAVEFORM, "a.MP3 a.txt a.json b.json", "recordings"),
        (("float32", 1, 1, 1600), "a.wav b.ogg cover.jpg", "recordings"),
        (IMAGE, "a.png a.txt b.txt a.json b.json sound.wav more.wav", "images"),
        (IMAGE, "a.npz b.npz preview.png", "sets"),
        (TOKENS, "a.txt logo.png chart.png config.json", "texts"),
        (TOKENS, "a.npz b.npz README.txt", "sets"),
        (WAVEFORM, "a.json cover.jpg", "sets"),
        (TOKENS, "only.png", "images"),
    ],
)
def test_the_model_decides_among_the_kinds_of_file_in_a_folder(tmp_path, takes, files, kind):
    graph = Graph()
    graph.output(graph.input("x", *takes[1:], dtype=takes[0]), name="y")
    model = graph.save(tmp_path / "m.onnx")
    (tmp_path / "data").mkdir()
    for name in files.split():
        (tmp_path / "data" / name).touch()
    assert data_kind(CaseSpec.of(str(model), sources=(tmp_path / "data",)), load_model(model)) == kind
