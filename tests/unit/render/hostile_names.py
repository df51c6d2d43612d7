"""Names that mean something in HTML, Markdown or a spreadsheet. The labels are those of the sample report."""

LABELS = ["onnxruntime", "<script>alert(1)</script>", "+1|[red]*a*`b`"]
NAMES = ["=1+1", "<img src=x>", "a|b\\", "[red](http://x)", "@team _a_ &amp; www.x.org"]
