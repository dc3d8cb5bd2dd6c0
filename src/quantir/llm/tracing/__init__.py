"""From a transformers model to the exported steps of a decoder.

`step` wraps the model, which reaches its cache through `past`, and its masks and attention through
`interfaces`. `repeats` finds the layers that do the same, and `rolling` makes a loop of them. `trial` checks
the result in eager mode, and `exporting` puts these in order.
"""
