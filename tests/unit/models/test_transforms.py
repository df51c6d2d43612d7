import shutil

import msgspec

from lockstep._engines.discovery import engine_named
from lockstep._models.transforms import service_sources


def test_a_change_to_any_of_an_engines_code_or_pins_changes_the_key_of_its_transforms(tmp_path):
    engine = engine_named("pytorch")
    copy = msgspec.structs.replace(engine, folder=shutil.copytree(engine.folder, tmp_path / "pytorch"))
    keys = {tuple(service_sources(copy))}
    for name in ("conversion.py", "replacements.py", "recording.py", "engine.toml"):
        (copy.folder / name).write_text("# mended")
        keys.add(tuple(service_sources(copy)))
    assert len(keys) == 5
