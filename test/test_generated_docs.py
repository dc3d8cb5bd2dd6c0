import pytest

from scripts import generate_dialect_docs, generate_format_docs


@pytest.mark.parametrize("script", [generate_dialect_docs, generate_format_docs], ids=["dialect", "formats"])
def test_a_generated_page_is_current(script):
    current = script.PAGE.read_text() == script.page()
    assert current, f"run `python -m {script.__name__}`"
