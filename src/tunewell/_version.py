"""tunewell's version. It is kept in the source, so that an uninstalled checkout knows it too."""

VERSION = "0.2.0"
