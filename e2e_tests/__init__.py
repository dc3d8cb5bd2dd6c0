"""The conformance suite: each case runs on every configuration and is compared with its own framework."""
