"""Registers the example transport in each daemon that has this folder on its PYTHONPATH."""

import sys

if "serve" in sys.orig_argv:
    from kvxferd._daemon.config.transports import TRANSPORTS

    TRANSPORTS["example"] = "example_transport:ExampleTransport"
