"""The cases, one op family a module. Every function marked `@case` in this package is found by itself."""
