from scripts import generate_dialect_docs


def test_the_generated_page_is_current():
    current = generate_dialect_docs.PAGE.read_text() == generate_dialect_docs.page()
    assert current, "run `python scripts/generate_dialect_docs.py`"
