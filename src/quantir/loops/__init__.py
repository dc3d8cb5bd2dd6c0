"""The loop IR, in which a back end fuses and schedules: each tensor is a formula for one element.

A linalg op, a view, a pad and a concatenation all become `tensor[i, j] = expression`. Fusing a producer into
its consumer is then substitution, and the index algebra cancels the reshapes between them. Nothing here is
changed once it is built, so each scheduling step returns a new `Graph`.
"""
