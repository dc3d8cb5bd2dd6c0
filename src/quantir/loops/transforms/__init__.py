"""The scheduling steps that do not depend on a target: fusion and layout."""
