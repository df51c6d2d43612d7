import pytest

from lockstep._base.errors import UsageError
from lockstep._base.text_files import TextReader
from lockstep._data.classes import Classes
from lockstep._data.labels import labels_by_file, labels_in_order


@pytest.mark.parametrize(
    "text",
    [
        "\tlabel\n0\t2\n1\t2\n2\t0\n",
        ",label\n0,2\n1,2\n2,0\n",
        "\tlabel\tscore\n7\t2\t1\n3\t2\t1\n5\t0\t1\n",
        '"label"\n"1"\t2\n"2"\t2\n"3"\t0\n',
        "   label\n0      2\n1      2\n2      0\n",
        "\t2\n\t2\n\t0\n",
        "label\tscore\n\t2\t1\n\t2\t1\n\t0\t1\n",
    ],
)
def test_an_index_column_is_not_taken_for_the_labels(tmp_path, text):
    (tmp_path / "labels").write_text(text)
    assert labels_in_order(tmp_path / "labels", 3, Classes({}, 3), TextReader()) == [2, 2, 0]


def test_an_index_column_does_not_stand_in_for_labels_that_are_missing(tmp_path):
    (tmp_path / "labels").write_text("\tlabel\n0\t\n1\t\n2\t\n")
    with pytest.raises(UsageError, match="line 2 has no label"):
        labels_in_order(tmp_path / "labels", 3, Classes({}, 3), TextReader())


def test_a_column_without_a_title_does_not_shift_the_labels(tmp_path):
    files, path = [tmp_path / "a.png", tmp_path / "b.png"], tmp_path / "labels"
    path.write_text("file,label\na.png,0,1\nb.png,1,0\n")
    assert [*labels_by_file(path, files, tmp_path, TextReader()).values()] == ["0", "1"]
    path.write_text("label,score\n1,0,1\n2,1,0\n")
    with pytest.raises(UsageError, match="a cell short"):
        labels_in_order(path, 2, Classes({}, 3), TextReader())
