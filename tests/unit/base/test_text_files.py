import pytest

from lockstep._base.errors import UsageError
from lockstep._base.text_files import TextReader
from lockstep._render.sentences import sentence


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café noir\nthe café is open\n", "utf-8"),
        ("café noir\n", "utf-8-sig"),
        ("x+AGEAYg-y ~{ab~}\n", "ascii"),
        ("café 猫\n", "utf-16"),
        ("\ufeffcafé 猫\n", "utf-16-be"),
    ],
)
def test_utf_8_and_marked_utf_16_need_no_flag(tmp_path, text, encoding):
    (tmp_path / "a").write_text(text, encoding=encoding, newline="\r\n")
    assert TextReader().read(tmp_path / "a", "it") == text.removeprefix("\ufeff")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("cat\ndog\nbird\n", "utf-16-le"),
        ("café\n", "utf-32"),
        ("café noir\nthe café is open\n", "cp1252"),
        ("chat\nchien\nélan\n", "cp1252"),
        ("niño\nniña\nperro\n", "cp1252"),
        ("5 °C\n", "cp1252"),
        ("猫\n狗\n鸟\n", "gbk"),
        ("file,label\na.png,猫\nb.png,狗\n", "gbk"),
        ("猫が好きです\n犬が好きです\n", "cp932"),
        ("кошка\nсобака\nптица\n", "cp1251"),
    ],
)
def test_any_other_encoding_needs_the_flag_and_the_message_names_it(tmp_path, text, encoding):
    (tmp_path / "a").write_text(text, encoding=encoding, newline="\r\n")
    with pytest.raises(UsageError, match="--encoding"):
        TextReader().read(tmp_path / "a", "it")
    assert TextReader(encoding).read(tmp_path / "a", "it") == text


@pytest.mark.parametrize("text", ["我喜欢猫\n", "café\n"])
def test_a_stray_byte_in_utf_8_is_named_and_garbles_nothing(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode() + b"it\x92s\n")
    with pytest.raises(UsageError, match="line 2: the byte 0x92 is not valid in the encoding UTF-8"):
        TextReader().read(tmp_path / "a", "it")


def test_a_log_may_hold_the_noise_of_a_serial_line(tmp_path):
    (tmp_path / "log").write_bytes("耗时".encode() + b"\xff\0\n")
    reader = TextReader()
    assert reader.read_console_log(tmp_path / "log", "it") == "耗时\\xff\n"
    assert ["--encoding" in sentence(note) for note in reader.notes] == [True]
