"""The conformance suite: each case runs on every configuration and is compared with its own framework.

It is installed as `quantir.conformance`, which is a link to this folder. So its own imports are relative.
"""
