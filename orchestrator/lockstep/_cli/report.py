"""Converts a stored report to another form."""

import json
import sys
from pathlib import Path

from lockstep._base.errors import OK, UsageError
from lockstep._output.folders import check_named_file, make_folder, publishing, replacing_file
from lockstep._output.recognising import has_signature
from lockstep._render.dashboards import to_bencher, to_github_action_benchmark
from lockstep._render.html import to_html
from lockstep._render.junit import to_junit
from lockstep._render.markdown import to_markdown
from lockstep._render.rows import to_csv
from lockstep._schema.files import read_report, report_path
from lockstep._schema.report import json_schema

_FORMATS = {
    "html": (".html", to_html),
    "markdown": (".md", to_markdown),
    "csv": (".csv", to_csv),
    "junit": (".xml", to_junit),
    "bencher": (".bencher.json", to_bencher),
    "github-action-benchmark": (".benchmark.json", to_github_action_benchmark),
}


def convert_report(source: Path | None, name: str | None, out: Path | None, schema: bool) -> int:
    if schema:
        print(json.dumps(json_schema(), indent=1))
        return OK
    if not source:
        raise UsageError("name a report.json, or the folder that holds one")
    report = read_report(source)
    is_folder = bool(out and (out.is_dir() or not out.suffix))
    if out and not is_folder and not name:
        name = next((known for known, (suffix, _) in _FORMATS.items() if out.name.lower().endswith(suffix)), None)
        if not name:
            raise UsageError(f"--out {out}: its name does not tell the format, so give --format")
    suffix, convert = _FORMATS[name or "markdown"]
    if not out:
        sys.stdout.buffer.write(convert(report).encode())
        return OK
    target = out / f"report{suffix}" if is_folder else out
    if target.resolve() == report_path(source).resolve():
        raise UsageError(f"--out {out} would overwrite the report itself")
    if is_folder:
        with publishing(make_folder(out, "--out")) as staging:
            staging.write(target.name, convert(report))
    else:
        check_named_file(target, lambda path: has_signature(path, f"report{suffix}"), "report of this form")
        with replacing_file(target) as partial:
            partial.write_bytes(convert(report).encode())
    return OK
