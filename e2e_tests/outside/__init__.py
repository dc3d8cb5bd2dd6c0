"""Test suites of other projects, read from their packages and run as configurations."""
