import pytest

from lockstep._base.errors import UsageError
from lockstep._base.text_files import TextReader
from lockstep._render.sentences import sentence


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("café noir\nthe café is open\n", "utf-8", None),
        ("café noir\n", "utf-8-sig", None),
        ("x+AGEAYg-y ~{ab~}\n", "ascii", None),
        ("café noir\n", "utf-16", "UTF-16"),
        ("cat\ndog\nbird\n", "utf-16-le", "UTF-16-LE"),
        ("café noir\nthe café is open\n", "cp1252", "CP1252"),
        ("chat\nchien\nélan\n", "cp1252", "CP1252"),
        ("niño\nniña\nperro\n", "cp1252", "CP1252"),
        ("5 °C\n", "cp1252", "CP1252"),
        ("猫\n狗\n鸟\n", "gbk", "GB18030"),
        ("file,label\na.png,猫\nb.png,狗\n", "gbk", "GB18030"),
        ("猫が好きです\n犬が好きです\n", "cp932", "CP932"),
        ("кошка\nсобака\nптица\n", "cp1251", "CP1251"),
    ],
)
def test_an_encoding_other_than_utf_8_is_found_and_named(tmp_path, text, encoding, named):
    (tmp_path / "a").write_text(text, encoding=encoding, newline="\r\n")
    reader = TextReader()
    assert reader.read(tmp_path / "a", "it") == text
    assert [f"in the encoding {named};" in sentence(note) for note in reader.notes] == ([True] if named else [])


@pytest.mark.parametrize("text", ["我喜欢猫\n", "café\n"])
def test_a_stray_byte_in_utf_8_is_named_and_garbles_nothing(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode() + b"it\x92s\n")
    with pytest.raises(UsageError, match="line 2: the byte 0x92 is not valid in the encoding UTF-8"):
        TextReader().read(tmp_path / "a", "it")


def test_a_log_may_hold_the_noise_of_a_serial_line(tmp_path):
    (tmp_path / "log").write_bytes("耗时".encode() + b"\xff\0\n")
    assert TextReader().read(tmp_path / "log", "it", from_a_console=True) == "耗时\\xff\n"
