"""The one place that holds it, so that a checkout that was never installed knows it too."""

VERSION = "0.1.0"
