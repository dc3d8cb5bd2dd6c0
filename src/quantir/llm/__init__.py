"""Text generation with a compiled language model.

`step` turns a transformers model into a function of new tokens and past keys and values, `compiling` compiles
it, `decoder` runs it and keeps the cache, and `model` adds the tokenizer and the loop that chooses tokens.
"""
