"""`lockstep report`, on the sample of format 1, whose backends have hostile names."""

from xml.etree import ElementTree

from stored_files import SAMPLE


def test_the_command_picks_the_format_and_spares_the_report(lockstep, tmp_path):
    (tmp_path / "report.json").write_bytes(SAMPLE.read_bytes())
    assert lockstep("report", ".", env={"LC_ALL": "C", "PYTHONUTF8": 0}).stdout.startswith(
        "## Lockstep: the outputs differ"
    )
    assert lockstep("report", "report.json", "--out", "new/r.xml").code == 0
    assert ElementTree.parse(tmp_path / "new/r.xml").getroot().tag == "testsuites"
    assert lockstep("report", ".", "--format", "csv", "--out", "report.json").code == 2
