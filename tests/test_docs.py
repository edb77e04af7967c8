import re

import pytest

from .processes import ROOT

SAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
]


@pytest.mark.parametrize("code", SAMPLES)
def test_each_sample_runs(code):
    names = {}
    exec(code, names)
    assert "rd" in names, "a sample must stand alone"
