"""Text generation with a compiled language model.

`tracing` turns a transformers model into steps over new tokens and a cache, and `compiling` compiles those or
finds them on disk. `decoder` runs them on a `cache`, `writing` chooses tokens, `generation` makes text of
those, and `model` holds it all. Only `tracing`, `loading` and `speech` import PyTorch or transformers.
"""
