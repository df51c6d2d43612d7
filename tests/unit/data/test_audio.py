import numpy as np
import pytest
import soundfile

from lockstep._base.errors import UsageError
from lockstep._data.audio import read_audio


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate) / 2


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 16000, 1, "PCM_16"),
        ("a.WAV", 44100, 2, "PCM_24"),
        ("a.wav", 48000, 1, "FLOAT"),
        ("a.wav", 8000, 1, "PCM_U8"),
        ("a.wav", 8000, 1, "ULAW"),
        ("a.flac", 96000, 6, "PCM_16"),
        ("a.aiff", 22050, 2, "PCM_16"),
        ("a.ogg", 44100, 1, "VORBIS"),
        ("a.mp3", 44100, 2, "MPEG_LAYER_III"),
    ],
)
def test_a_recording_reads_the_same_however_it_was_saved(tmp_path, name, rate, channels, subtype):
    soundfile.write(tmp_path / name, np.tile(tone(rate)[:, None], channels), rate, subtype)
    np.testing.assert_allclose(read_audio(tmp_path / name, 16000)[50:-50], tone(16000)[50:-50], atol=0.02)


@pytest.mark.parametrize("content", [b"", b"RIFF\0\0", b"no sound at all" * 9])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(UsageError, match=r"a\.wav is damaged, or is no WAV"):
        read_audio(tmp_path / "a.wav", 16000)


def test_a_file_without_samples_is_named(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(0), 16000)
    with pytest.raises(UsageError, match="holds no sound"):
        read_audio(tmp_path / "a.wav", 16000)
