# ruff: noqa: F821  (lit defines `config`)
"""Run with `lit -v tests/lit`, with the commands and filecheck on the PATH."""

import os

import lit.formats

config.name = "irsched"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = os.path.dirname(__file__)
if "PYTHONPATH" in os.environ:
    config.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]

# The file, less its comments, is printed back letter for letter: from the custom syntax, from
# what that printed, and by way of the generic syntax.
config.substitutions.append(
    (
        "%roundtrip",
        "grep -vE '^ *(//|$)' %s > %t.want"
        " && irsched-opt %s -o %t.once && diff %t.want %t.once"
        " && irsched-opt %t.once | diff %t.want -"
        " && irsched-opt %s --emit generic | irsched-opt | diff %t.want -",
    )
)
